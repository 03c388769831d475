#include "cpu/triangle_job.h"

#include <algorithm>

#include "cpu/invoke.h"

namespace elemwise::cpu {
namespace {

constexpr int64_t kGrainBytes = 1 << 17;
// The block in which strided matrices pass through scratch memory.
constexpr int64_t kBlockRows = 32, kBlockRowBytes = 1024;

uint64_t repeat_element(uint64_t element, int size) {
  for (; size < 8; size *= 2) element |= element << (8 * size);
  return element;
}

TriangleArgs rows_of(TriangleArgs args, int64_t first, int64_t count) {
  args.out += first * args.out_row_stride;
  args.in += first * args.in_row_stride;
  args.first_cut += first * args.element_size;
  args.rows = count;
  return args;
}

}  // namespace

TriangleJob::TriangleJob(const Triangle& triangle, const KernelSet& kernels)
    : triangle_(triangle), kernels_(kernels) {
  if (triangle.cols * size_of(triangle.dtype) < kShortRow &&
      triangle.rows * triangle.cols <= kSmallMatrix) {
    plan_as_selection();
  }
}

void TriangleJob::plan_as_selection() {
  const Triangle& t = triangle_;
  for (int64_t row = 0; row < t.rows; ++row) {
    for (int64_t col = 0; col < t.cols; ++col) offsets_[row * t.cols + col] = col - row;
  }
  constexpr int kOffsets = Triangle::kDiagonal + 1;
  t.as_loop(loop_);
  loop_.operands[loop_.operand_count++] = {reinterpret_cast<char*>(offsets_), {8, 8 * t.cols}};
  loop_.simplify();

  const DType raw = raw_type(t.dtype);
  Program program;
  const NodeId keep = program.step(t.upper ? Op::ge : Op::le, DType::kInt64, DType::kBool,
                                   {program.input(kOffsets, DType::kInt64),
                                    program.input(Triangle::kDiagonal, t.diagonal_dtype)});
  const NodeId in = program.input(Triangle::kIn, raw);
  const NodeId fill = program.constant(Number::load(&t.fill, raw), raw);
  program.outputs = {program.step(Op::where, raw, raw, {keep, in, fill})};
  selection_.emplace(program, loop_, kernels_);
}

bool TriangleJob::has_contiguous_rows() const {
  const int size = size_of(triangle_.dtype);
  return (triangle_.out.col == size && triangle_.in.col == size) || triangle_.cols == 1;
}

void TriangleJob::print(std::ostream& out) const {
  if (selection_) return selection_->print(out);
  out << "kernels for " << kernels_.name << "\n  triangle of "
      << (has_contiguous_rows() ? "whole rows\n" : "blocks, through a buffer\n");
}

// Otherwise a task is a row.
int64_t TriangleJob::task_count() const {
  return selection_ ? selection_->task_count() : triangle_.batch.element_count() * triangle_.rows;
}

int64_t TriangleJob::grain() const {
  if (selection_) return selection_->grain();
  return ceil_div(kGrainBytes, triangle_.cols * size_of(triangle_.dtype));
}

bool TriangleJob::run(int64_t begin, int64_t end) const {
  if (selection_) return selection_->run(begin, end);
  while (begin < end) {
    const int64_t first_row = begin % triangle_.rows;
    const int64_t rows = std::min(triangle_.rows - first_row, end - begin);
    run_rows(begin / triangle_.rows, first_row, rows);
    begin += rows;
  }
  return true;
}

void TriangleJob::run_rows(int64_t matrix, int64_t first_row, int64_t rows) const {
  const Triangle& t = triangle_;
  char* data[3];
  for (int role = 0; role < 3; ++role) data[role] = t.batch.operands[role].data;
  for (int dim = 0; matrix != 0; matrix /= t.batch.sizes[dim++]) {
    const int64_t index = matrix % t.batch.sizes[dim];
    for (int role = 0; role < 3; ++role) data[role] += index * t.batch.operands[role].strides[dim];
  }
  // Diagonals beyond the matrix are all alike, and these cannot overflow.
  const int64_t diagonal = std::clamp(
      Number::load(data[Triangle::kDiagonal], t.diagonal_dtype).to_int64(), -t.rows, t.cols);
  const int size = size_of(t.dtype);
  const TriangleArgs whole{data[Triangle::kOut],
                           data[Triangle::kIn],
                           t.out.row,
                           t.in.row,
                           t.rows,
                           t.cols * size,
                           (diagonal + !t.upper) * size,
                           size,
                           repeat_element(t.fill, size),
                           t.upper};
  const TriangleArgs args = rows_of(whole, first_row, rows);
  has_contiguous_rows() ? run_contiguous(args) : run_strided(args);
}

void TriangleJob::run_contiguous(TriangleArgs args) const {
  const bool gapless =
      args.out_row_stride == args.row_bytes && args.in_row_stride == args.row_bytes;
  if (!gapless || args.row_bytes >= kShortRow) return kernels_.triangle(args);

  // In a tall, narrow matrix the rows that the diagonal misses are handled as two long ones.
  const auto rows_cut_before = [&](int64_t byte) {
    return std::clamp<int64_t>((byte - args.first_cut) / args.element_size, 0, args.rows);
  };
  const int64_t top = rows_cut_before(0), bottom = rows_cut_before(args.row_bytes);
  const auto as_one_row = [&](TriangleArgs part, bool cut_at_end) {
    part.row_bytes *= part.rows;
    part.rows = 1;
    part.first_cut = cut_at_end ? part.row_bytes : 0;
    kernels_.triangle(part);
  };
  as_one_row(rows_of(args, 0, top), false);
  kernels_.triangle(rows_of(args, top, bottom - top));
  if (bottom < args.rows) as_one_row(rows_of(args, bottom, args.rows - bottom), true);
}

void TriangleJob::run_strided(const TriangleArgs& args) const {
  const Triangle& t = triangle_;
  const CopyKernel copy = copy_kernel(kernels_, t.dtype);
  const int64_t size = args.element_size;
  const Matrix buffer{Scratch::of_this_thread().tiles, kBlockRowBytes, size};

  for (int64_t row = 0; row < args.rows; row += kBlockRows) {
    const TriangleArgs band = rows_of(args, row, std::min(kBlockRows, args.rows - row));
    for (int64_t col = 0; col < t.cols; col += kBlockRowBytes / size) {
      const int64_t cols = std::min(kBlockRowBytes / size, t.cols - col);
      TriangleArgs block = band;
      block.row_bytes = cols * size;
      block.first_cut -= col * size;
      const bool all_filled = block.fill_left ? block.first_cut >= block.row_bytes
                                              : block.first_cut + (block.rows - 1) * size <= 0;
      const Matrix in{const_cast<char*>(band.in) + col * t.in.col, t.in.row, t.in.col};
      const Matrix out{band.out + col * t.out.col, t.out.row, t.out.col};
      const Matrix target = t.out.col == size ? out : buffer;
      if (!all_filled) copy(buffer, in, block.rows, cols);
      block.in = buffer.data;
      block.in_row_stride = buffer.row_stride;
      block.out = target.data;
      block.out_row_stride = target.row_stride;
      kernels_.triangle(block);
      if (target.data == buffer.data) copy(out, buffer, block.rows, cols);
    }
  }
}

}  // namespace elemwise::cpu
