// Runs trilu as a program that compares each element's column with its row.
#include "cuda/launch.h"
#include "cuda/task.h"
#include "ir/iota.h"

namespace elemwise::cuda {
namespace {

// Appends an operand that holds the position along one dimension.
NodeId add_iota(Program& program, Loop& loop, int dim, DType dtype) {
  Strided& operand = loop.operands[loop.operand_count];
  operand.data = reinterpret_cast<char*>(kIotaOrigin);
  std::fill_n(operand.strides, loop.rank, 0);
  operand.strides[dim] = size_of(dtype);
  const NodeId id = program.input(loop.operand_count++, dtype);
  program.nodes[id].is_iota = true;
  return id;
}

// It is limited to the matrix, so that adding a row's number cannot overflow.
NodeId add_diagonal(Program& program, const Triangle& triangle, DType dtype) {
  constexpr DType kInt64 = DType::kInt64;
  const int64_t least = -triangle.rows, most = triangle.cols;
  if (triangle.diagonal)
    return program.constant(Number(std::clamp(*triangle.diagonal, least, most)), dtype);
  const NodeId given = program.input(Triangle::kDiagonal, triangle.diagonal_dtype);
  return program.step(
      Op::clamp, kInt64, dtype,
      {given, program.constant(Number(least), kInt64), program.constant(Number(most), kInt64)});
}

}  // namespace

void run(const Triangle& triangle, const Context& context) {
  Loop loop;
  triangle.as_loop(loop);
  if (triangle.diagonal) --loop.operand_count;
  const DType index = triangle.rows + triangle.cols < INT32_MAX ? DType::kInt32 : DType::kInt64;
  const DType raw = raw_bits(triangle.dtype);
  Program program;
  const NodeId x = program.input(Triangle::kIn, raw), column = add_iota(program, loop, 0, index),
               row = add_iota(program, loop, 1, index),
               cut = program.step(Op::add, index, index,
                                  {row, add_diagonal(program, triangle, index)}),
               is_kept = program.step(triangle.upper ? Op::ge : Op::le, index, DType::kBool,
                                      {column, cut}),
               fill = program.constant(Number::load(&triangle.fill, raw), raw);
  program.outputs.push_back(program.step(Op::where, raw, raw, {is_kept, x, fill}));
  loop.simplify();
  run(program, loop, context, /*is_guarded=*/true);
}

}  // namespace elemwise::cuda
