// Plans and launches a fused program.
#include <memory>
#include <stdexcept>
#include <vector>

#include "cuda/fused/loader.h"
#include "ir/ceil_div.h"
#include "passes/rounds.h"

namespace elemwise::cuda {
namespace {

// The limit since CUDA 12.1.
constexpr size_t kMaxParameterBytes = 32764;

void check_room(size_t bytes) {
  if (bytes <= kMaxParameterBytes) return;
  throw std::length_error("elemwise.fused: the program's constants and operands take " +
                          std::to_string(bytes) + " bytes, but a CUDA kernel has room for " +
                          std::to_string(kMaxParameterBytes) + "; split it in two");
}

// The threads that share a row. It depends on the length alone, since it sets the order of a sum.
uint32_t group_for(int64_t length) {
  if (length > 64) return length <= 1024 ? 32 : kThreads;
  return length > 32 ? 8 : length > 16 ? 4 : length > 8 ? 2 : 1;
}

// A thread that packed a single pair would load too little at a time. So pairs become the spans of
// a longer row, for which the next dimension is cut in two.
void join_pairs(Program& program, Loop& loop) {
  for (Node& node : program.nodes) node.span = node.is_reduction() ? 2 : 0;
  const int64_t size = loop.sizes[1], inner = std::min<int64_t>(size & -size, kLongestSpan / 2);
  const auto insert = [&](int64_t* values, int64_t outer) {
    std::copy_backward(values + 2, values + loop.rank, values + loop.rank + 1);
    values[2] = outer;
  };
  insert(loop.sizes, size / inner);
  loop.sizes[1] = inner;
  for (int i = 0; i < loop.operand_count; ++i) {
    int64_t* const strides = loop.operands[i].strides;
    if (size == 1) strides[1] = 1;  // or else an output would pass for one of the whole row
    insert(strides, strides[1] * inner);
  }
  ++loop.rank;
  ++loop.row_rank;
}

// Notes how an operand goes along a row, and gives the step of one that is linear.
int64_t describe_operand(const Loop& loop, int operand, Recipe::Rows& rows) {
  const int64_t* const strides = loop.operands[operand].strides;
  const int first = loop.first_varying_dim(operand);
  const int64_t unit = loop.count_before(first);
  const bool varies = first < loop.row_rank,
             has_unit = varies && unit <= kLongestSpan && (unit & (unit - 1)) == 0;
  bool is_linear = has_unit;
  for (int dim = first + 1; dim < loop.row_rank; ++dim)
    is_linear &= strides[dim] == strides[dim - 1] * loop.sizes[dim - 1];
  rows.varying |= uint32_t{varies} << operand;
  rows.linear |= uint32_t{is_linear} << operand;
  rows.units[operand] = has_unit ? unit : 1;
  return strides[is_linear ? first : 0];
}

// Gives the number of a row's positions after which an operand only repeats itself.
int64_t distinct_positions(const Loop& loop, int operand) {
  int end = loop.row_rank;
  while (end != 0 && loop.operands[operand].strides[end - 1] == 0) --end;
  return loop.count_before(end);
}

template <class Index>
void submit_with(const Recipe& recipe, const Request& request) {
  constexpr bool kWide = sizeof(Index) == 8;
  const size_t bytes = recipe.parameter_bytes(kWide),
               grid_bytes = bytes - recipe.constants.size() * sizeof(uint32_t);
  check_room(bytes);
  SmallVector<uint64_t, 256> parameters(bytes / sizeof(uint64_t));
  std::memcpy(&parameters[grid_bytes / sizeof(uint64_t)], recipe.constants.begin(),
              bytes - grid_bytes);
  for (int64_t outer = 0; outer < outer_count(request.loop); ++outer) {
    Grid<Index, kMaxOperands> grid;
    const GridSize size =
        plan_grid(request, recipe.body_shape(), outer, grid.shape, grid.operands, grid.staged);
    std::memcpy(parameters.begin(), &grid, grid_bytes);
    launch_fused(recipe, kWide, parameters.begin(), size.blocks,
                 recipe.table_bytes() + size.tile_bytes, request.context.stream);
  }
}

}  // namespace

void run_rows(const Program& program, const Loop& loop, const Context& context) {
  const auto packs_row = [](const Node& node) { return node.op == Op::pack && node.span == 0; };
  if (std::any_of(program.nodes.begin(), program.nodes.end(), packs_row)) {
    Program joined = program;
    const auto longer = std::make_unique<Loop>(loop);
    join_pairs(joined, *longer);
    return run_rows(joined, *longer, context);
  }
  Recipe recipe(program, loop.operand_count);
  const int64_t length = loop.row_length(), count = loop.element_count() / length;
  recipe.rows = {uint32_t(loop.rank), uint32_t(loop.row_rank), group_for(length), 0, 0, {}};
  // The fields of a RowKernel.
  std::vector<int64_t> parameters{count, length};
  parameters.insert(parameters.end(), loop.sizes, loop.sizes + loop.rank);
  for (int i = 0; i < loop.operand_count; ++i) {
    const Strided& operand = loop.operands[i];
    parameters.push_back(reinterpret_cast<intptr_t>(operand.data));
    parameters.push_back(distinct_positions(loop, i));
    parameters.push_back(describe_operand(loop, i, recipe.rows));
    parameters.insert(parameters.end(), operand.strides + 1, operand.strides + loop.rank);
  }
  for (size_t i = 0; i < recipe.constants.size(); i += 2)
    parameters.push_back(recipe.constants[i] | uint64_t{recipe.constants[i + 1]} << 32);
  check_room(parameters.size() * sizeof(int64_t));
  const int64_t blocks = ceil_div(count, kThreads / recipe.rows.group);
  if (blocks > INT32_MAX)
    throw std::length_error("elemwise.fused: there are too many rows for CUDA");
  if (context.plan) *context.plan << "kernel from NVRTC\n" << generate_source(recipe, true);
  launch_fused(recipe, true, parameters.data(), blocks, kThreads / 32 * sizeof(double),
               context.stream);
}

void run_fused(const Program& program, const Loop& loop, const Context& context) {
  const Recipe recipe(program, loop.operand_count);
  Request request{loop, context, {}, false, int(recipe.outputs.size())};
  const Strided* operand = loop.operands;
  for (const auto* values : {&recipe.outputs, &recipe.inputs}) {
    for (const Recipe::Value& value : *values)
      request.arguments.push_back({operand++, value.dtype, 0, recipe.is_iota(value)});
  }
  if (context.plan)
    *context.plan << "kernel from NVRTC\n" << generate_source(recipe, !has_narrow_indices(request));
  has_narrow_indices(request) ? submit_with<uint32_t>(recipe, request)
                              : submit_with<uint64_t>(recipe, request);
}

}  // namespace elemwise::cuda
