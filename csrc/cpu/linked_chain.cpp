// Covers a tile with blocks. The two halves of a block may lie anywhere, so a short row shares one
// with the next row, and a ragged row can end with halves that overlap. That is safe in place too,
// since a block reads an input before it replaces it.
#include "cpu/linked_chain.h"

#include <cstring>

namespace elemwise::cpu {

void LinkedChain::run(const View* views, int64_t rows, int64_t cols, Planes planes) {
  // From this length on, a second visit to each row would cost more than half a block.
  constexpr int64_t kLongRow = 512;
  const int64_t half = chain_.stages->half, block = 2 * half, rest = cols & (block - 1);
  if (cols < half) return run_padded(views, rows, cols);
  if (rest == 0 || (is_repeatable_ && cols > block && (rest != half || cols >= kLongRow)))
    return sweep(views, planes, {{0, 0}, rows, 1, cols, {0, half}});

  // A row is whole blocks, then perhaps a lone half, and then perhaps halves that overlap.
  const int64_t shift = rest & (half - 1), ragged = shift == 0 ? cols : cols - half - shift;
  const int64_t whole = ragged & -block;
  if (whole != 0) sweep(views, planes, {{0, 0}, rows, 1, whole, {0, half}});
  if (whole != ragged) {
    if (rows > 1) sweep(views, planes, {{0, whole}, rows / 2, 2, block, {1, 0}});
    if (rows % 2 != 0) sweep(views, planes, {{rows - 1, whole}, 1, 1, block, {0, 0}});
  }
  if (shift != 0) sweep(views, planes, {{0, ragged}, rows, 1, block, {0, shift}});
}

void LinkedChain::sweep(const View* views, Planes planes, const Sweep& area) {
  const int count = chain_.input_count + chain_.result_count;
  StageOperand operands[kMaxChainViews], streams[kMaxChainViews + 1];
  for (int i = 0; i < count; ++i) {
    const View& view = views[i];
    const int64_t size = view.repeated ? 0 : size_of(view.dtype);
    const auto offset = [&](Position at) { return at.row * view.row_stride + at.col * size; };
    operands[i] = {view.data + offset(area.start), view.row_stride * area.row_step, size,
                   offset(area.second)};
  }
  for (const Binding& binding : bindings_) operand_of(binding) = operands[binding.view];
  for (int64_t plane = 1;; ++plane) {
    if (area.second.row == 0 && area.second.col == 0) divert_second_sums(views);
    StageOperand* stream = streams;
    for (uint64_t rest = streamed_; rest != 0; rest &= rest - 1) {
      const int view = __builtin_ctzll(rest);
      if (operands[view].row_stride == 0 && area.rows > 1) continue;
      *stream = operands[view];
      stream->data +=
          prefetch_distance(area.rows, area.cols * stream->col_stride, stream->row_stride);
      if (plane > 1) stream->data += (plane - 1) * planes.strides[view];
      ++stream;
    }
    stream->data = nullptr;
    chain_.stages->run(stages_.begin(), streams, area.rows, area.cols);
    if (plane == planes.count) return;
    for (const Binding& binding : bindings_)
      operand_of(binding).data += planes.strides[binding.view];
  }
}

// Where both halves of a block are the same elements, only one may be added to the sums.
void LinkedChain::divert_second_sums(const View* views) {
  for (const Binding& binding : bindings_) {
    if (views[binding.view].dtype != DType::kFloat64) continue;
    const void* const unused = std::memset(scratch_.pads[0], 0, Scratch::kPadBytes);
    StageOperand& sums = operand_of(binding);
    sums.second = reinterpret_cast<intptr_t>(unused) - reinterpret_cast<intptr_t>(sums.data);
  }
}

void LinkedChain::run_padded(const View* views, int64_t rows, int64_t cols) {
  static_assert(kMaxChainViews <= Scratch::kPads);
  const int half = chain_.stages->half, count = chain_.input_count + chain_.result_count;
  View padded[kMaxChainViews];
  for (int64_t row = 0; row < rows; ++row) {
    for (int i = 0; i < count; ++i) {
      padded[i] = i < chain_.input_count ? scratch_.padded(i, views[i], row, cols, half)
                                         : View{scratch_.pads[i], 0, views[i].dtype, false};
    }
    sweep(padded, {1, nullptr}, {{0, 0}, 1, 1, 2 * half, {0, 0}});
    for (int i = chain_.input_count; i < count; ++i) scratch_.unpad(i, views[i], row, cols);
  }
}

}  // namespace elemwise::cpu
