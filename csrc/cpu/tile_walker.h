// One thread's walk over consecutive tiles.
#pragma once

#include <algorithm>
#include <tuple>

#include "cpu/invoke.h"
#include "cpu/schedule.h"

namespace elemwise::cpu {

class TileWalker {
 public:
  TileWalker(const Lowered& lowered, const Schedule& schedule, const Loop& loop,
             const KernelSet& kernels, int64_t first_tile)
      : loop_(loop),
        kernels_(kernels),
        tiling_(schedule.tiling),
        instructions_(lowered.instructions),
        places_(schedule.placements),
        generated_(schedule.generated),
        order_(schedule.order),
        scratch_(Scratch::of_this_thread()),
        whole_cols_(tiling_.whole_cols(loop_)),
        values_(instructions_.size()) {
    for (int turn = 0; turn < loop_.rank; ++turn) {
      const int dim = order_[turn];
      extents_[dim] = tiling_.extent(loop_, dim);
      origin_[dim] = 0;
      if (first_tile == 0) continue;
      const int64_t count = ceil_div(loop_.sizes[dim], extents_[dim]);
      origin_[dim] = first_tile % count * extents_[dim];
      first_tile /= count;
    }
    for (size_t i = 0; i < values_.size(); ++i) {
      const Placement& place = places_[i];
      char* const data = place.buffered ? scratch_.tiles + place.buffer
                                        : reinterpret_cast<char*>(&values_[i].element);
      const bool is_sums = instructions_[i].is_summed && !place.buffered;
      values_[i].view = {data, place.row_stride, is_sums ? DType::kFloat64 : instructions_[i].dtype,
                         !place.varies_by_col};
      values_[i].element = instructions_[i].element;
      if (place.buffered && instructions_[i].is_output() && place.partner != Placement::kZipped)
        buffered_outputs_.push_back(i);
    }
  }

  // It keeps no value from an earlier call. After the last tile comes the first.
  bool run_tiles(int64_t count) {
    rows_ = cols_ = 0;
    bool ok = true;
    for (; count != 0; --count, next_tile()) ok &= run_tile();
    return ok;
  }

 private:
  bool run_tile() {
    const int64_t cols = whole_cols_ * remaining(tiling_.col_dims - 1);
    const int64_t rows = tiling_.row_dim < 0 ? 1 : remaining(tiling_.row_dim);
    const bool grown = cols > cols_ || rows > rows_;
    cols_ = cols;
    rows_ = rows;

    bool ok = true;
    for (size_t i = 0; i < values_.size(); ++i) {
      const Instruction& instruction = instructions_[i];
      const Placement& place = places_[i];
      Value& value = values_[i];
      const size_t first = i - instruction.nth_result;
      value.changed = grown || !place.is_cached || (first != i && values_[first].changed);
      if (instruction.operand >= 0) {
        char* const in_tensor = locate(loop_.operands[instruction.operand]);
        value.changed |= in_tensor != value.in_tensor;
        value.in_tensor = in_tensor;
        if (!place.buffered) value.view.data = in_tensor;
      }
      for (int arg = 0; arg < instruction.arity; ++arg) {
        value.changed |= values_[instruction.args[arg]].changed;
      }
      if (!value.changed) continue;
      if (!instruction.is_step()) {
        if (place.buffered) transfer(i);
      } else if (!instructions_[first].is_generated) {
        ok &= run_kernel(i);
      } else if (i + 1 == values_.size()) {
        ok &= run_generated(first);  // all of its results have now been located
      }
    }
    // Last, since an output may replace an input.
    for (int output : buffered_outputs_) transfer(output);
    return ok;
  }

  void next_tile() {
    for (int turn = 0; turn < loop_.rank; ++turn) {
      const int dim = order_[turn];
      origin_[dim] += extents_[dim];
      if (origin_[dim] < loop_.sizes[dim]) return;
      origin_[dim] = 0;
    }
  }

  struct Value {
    View view;
    uint64_t element;  // of a constant
    char* in_tensor;   // the operand's first element in this tile
    bool changed;      // since the previous tile
  };

  int64_t remaining(int dim) const {
    return std::min(extents_[dim], loop_.sizes[dim] - origin_[dim]);
  }

  char* locate(const Strided& operand) const {
    char* data = operand.data;
    for (int dim = tiling_.col_dims - 1; dim < loop_.rank; ++dim) {
      data += origin_[dim] * operand.strides[dim];
    }
    return data;
  }

  // A step with one value for each row runs down the rows instead of along them.
  std::pair<int64_t, int64_t> rows_and_cols(const Placement& step) const {
    const int64_t rows = step.varies_by_row ? rows_ : 1;
    return {step.varies_by_col ? rows : 1, step.varies_by_col ? cols_ : rows};
  }

  void set_view(View& view, int value, const Placement& step, bool is_result) const {
    view = values_[value].view;
    if (!step.varies_by_col) view.repeated = !is_result && view.row_stride == 0;
  }

  bool run_kernel(int index) {
    const Instruction& step = instructions_[index];
    const Placement& place = places_[index];
    KernelArgs args;
    std::tie(args.rows, args.cols) = rows_and_cols(place);
    args.immediate = step.immediate;
    set_view(args.out, index, place, true);
    for (int i = 0; i < step.arity; ++i) set_view(args.in[i], step.args[i], place, false);
    return invoke(step.kernel, step.arity, args, scratch_);
  }

  // Its results are the last instructions.
  bool run_generated(int index) const {
    const Instruction& step = instructions_[index];
    const int results = values_.size() - index;
    char* data[jit::kMostOperands];
    int64_t row_strides[jit::kMostOperands];
    for (int i = 0; i < results + step.arity; ++i) {
      const View& view = values_[i < results ? index + i : step.args[i - results]].view;
      data[i] = view.data;
      row_strides[i] = view.row_stride;
    }
    return generated_(data, row_strides, rows_, cols_);
  }

  // Gathers an input into its buffer, or scatters an output from it.
  void transfer(size_t index) {
    const Instruction& instruction = instructions_[index];
    const Placement& place = places_[index];
    const Value& value = values_[index];
    const Strided& operand = loop_.operands[instruction.operand];
    int64_t sizes[kMaxRank], in_tensor[kMaxRank], in_buffer[kMaxRank];
    int rank = 0;
    int64_t stride = size_of(instruction.dtype);
    for (int dim = 0; dim < tiling_.col_dims; stride *= remaining(dim++)) {
      // Dimensions that only other operands keep apart are one here.
      if (rank != 0 && operand.strides[dim] == in_tensor[rank - 1] * sizes[rank - 1]) {
        sizes[rank - 1] *= remaining(dim);
        continue;
      }
      sizes[rank] = remaining(dim);
      in_tensor[rank] = operand.strides[dim];
      in_buffer[rank++] = stride;
    }
    if (instruction.is_iota && !place.varies_by_col) {
      rank = 1;
      sizes[0] = 1;
    }
    if (place.varies_by_row) {
      sizes[rank] = rows_;
      in_tensor[rank] = operand.strides[tiling_.row_dim];
      in_buffer[rank++] = place.row_stride;
    }
    char* const buffer = value.view.data;
    const CopyKernel copy =
        instruction.is_summed ? kernels_.sum : copy_kernel(kernels_, instruction.dtype);
    if (place.partner >= 0) {
      const int64_t second = values_[place.partner].view.data - buffer;
      const auto zip = [&](Matrix to, Matrix from, int64_t rows, int64_t cols) {
        zip_kernel(kernels_, instruction.dtype)(to, from, second, rows, cols);
      };
      copy_box(zip, instruction.dtype, rank, sizes, value.in_tensor, in_tensor, buffer, in_buffer);
    } else if (instruction.is_output()) {
      copy_box(copy, instruction.dtype, rank, sizes, value.in_tensor, in_tensor, buffer, in_buffer);
    } else if (instruction.is_iota) {
      fill_with_iota(instruction.dtype, rank, sizes, buffer, in_buffer, value.in_tensor, in_tensor);
    } else {
      copy_box(copy, instruction.dtype, rank, sizes, buffer, in_buffer, value.in_tensor, in_tensor);
    }
  }

  // A few positions that repeat are counted once, since the copying kernels spread them faster.
  void fill_with_iota(DType dtype, int rank, const int64_t* sizes, char* to,
                      const int64_t* to_strides, char* from, const int64_t* from_strides) const {
    const CopyKernel count_up = kernels_.iota[int(dtype)];
    const int64_t size = size_of(dtype);
    int64_t bytes = size, before = 0;  // from the least position to the largest, and to the first
    for (int dim = 0; dim < rank; ++dim) {
      bytes += (sizes[dim] - 1) * std::abs(from_strides[dim]);
      before -= (sizes[dim] - 1) * std::min<int64_t>(from_strides[dim], 0);
    }
    alignas(64) char few[1024];
    if (bytes > int64_t{sizeof few})
      return copy_box(count_up, dtype, rank, sizes, to, to_strides, from, from_strides);
    count_up({few, 0, size}, {from - before, 0, size}, 1, bytes / size);
    copy_box(copy_kernel(kernels_, dtype), dtype, rank, sizes, to, to_strides, few + before,
             from_strides);
  }

  const Loop& loop_;
  const KernelSet& kernels_;
  const Tiling& tiling_;
  const SmallVector<Instruction>& instructions_;
  const SmallVector<Placement>& places_;
  const jit::Bound& generated_;
  const uint8_t* order_;
  Scratch& scratch_;
  const int64_t whole_cols_;
  SmallVector<Value> values_;
  SmallVector<int> buffered_outputs_;
  int64_t extents_[kMaxRank], origin_[kMaxRank];
  int64_t rows_ = 0, cols_ = 0;
};

}  // namespace elemwise::cpu
