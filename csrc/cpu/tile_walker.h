// One thread's walk over consecutive tiles.
#pragma once

#include <algorithm>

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
      values_[i].view = {data, place.row_stride, instructions_[i].dtype, !place.varies_by_col};
      values_[i].element = instructions_[i].element;
    }
  }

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
      value.changed = grown || !place.kept;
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
      if (instruction.is_step()) ok &= compute(instruction, place, value);
      if (instruction.kind == Node::Kind::kInput && place.buffered)
        transfer(instruction, place, value);
    }
    // Last, since an output may replace an input.
    for (size_t i = 0; i < values_.size(); ++i) {
      if (places_[i].buffered && instructions_[i].is_output())
        transfer(instructions_[i], places_[i], values_[i]);
    }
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

 private:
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

  bool compute(const Instruction& step, const Placement& place, const Value& value) {
    KernelArgs args;
    args.rows = place.varies_by_row ? rows_ : 1;
    args.cols = cols_;
    args.immediate = step.immediate;
    args.out = value.view;
    for (int i = 0; i < step.arity; ++i) args.in[i] = values_[step.args[i]].view;
    if (!place.varies_by_col) {
      // One value per row: the kernel runs down the rows instead.
      args.cols = args.rows;
      args.rows = 1;
      args.out.repeated = false;
      for (int i = 0; i < step.arity; ++i) args.in[i].repeated = args.in[i].row_stride == 0;
    }
    return invoke(step.kernel, step.arity, args, scratch_);
  }

  // Gathers an input into its buffer, or scatters an output from it.
  void transfer(const Instruction& instruction, const Placement& place, const Value& value) {
    const Strided& operand = loop_.operands[instruction.operand];
    int64_t sizes[kMaxRank], in_tensor[kMaxRank], in_buffer[kMaxRank];
    int rank = 0;
    for (int64_t stride = size_of(instruction.dtype); rank < tiling_.col_dims; ++rank) {
      sizes[rank] = remaining(rank);
      in_tensor[rank] = operand.strides[rank];
      in_buffer[rank] = stride;
      stride *= sizes[rank];
    }
    if (place.varies_by_row) {
      sizes[rank] = rows_;
      in_tensor[rank] = operand.strides[tiling_.row_dim];
      in_buffer[rank++] = place.row_stride;
    }
    char* const buffer = value.view.data;
    const CopyKernel copy =
        instruction.is_summed ? kernels_.sum : copy_kernel(kernels_, instruction.dtype);
    if (instruction.is_output()) {
      copy_box(copy, instruction.dtype, rank, sizes, value.in_tensor, in_tensor, buffer, in_buffer);
    } else {
      copy_box(copy, instruction.dtype, rank, sizes, buffer, in_buffer, value.in_tensor, in_tensor);
    }
  }

  const Loop& loop_;
  const KernelSet& kernels_;
  const Tiling& tiling_;
  const SmallVector<Instruction>& instructions_;
  const SmallVector<Placement>& places_;
  const uint8_t* order_;
  Scratch& scratch_;
  const int64_t whole_cols_;
  SmallVector<Value> values_;
  int64_t extents_[kMaxRank], origin_[kMaxRank];
  int64_t rows_ = 0, cols_ = 0;
};

}  // namespace elemwise::cpu
