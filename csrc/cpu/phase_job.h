// Runs a phase of a RowPlan on a part of the loop.
#pragma once

#include "cpu/program_job.h"
#include "cpu/row_plan.h"
#include "cpu/tile_walker.h"

namespace elemwise::cpu {

// Part of the loop.
struct Box {
  int64_t origin[kMaxRank], sizes[kMaxRank];

  explicit Box(const Loop& loop) {
    std::fill_n(origin, loop.rank, 0);
    std::copy_n(loop.sizes, loop.rank, sizes);
  }

  // Along the dimensions from `first` on, it becomes the `index`-th of their positions.
  void move_to(const Loop& loop, int first, int64_t index) {
    for (int dim = first; dim < loop.rank; index /= loop.sizes[dim++]) {
      origin[dim] = index % loop.sizes[dim];
      sizes[dim] = 1;
    }
  }
};

// Where the values lie that are not operands. Each buffer is dense over the box that is worked on.
struct Memory {
  char *buffers, *totals;
  int64_t buffer_bytes, totals_bytes;  // of each

  char* locate(const Holder& holder, const Loop& loop, const Box& box) const {
    if (holder.kind == Holder::Kind::kBuffer) return buffers + holder.index * buffer_bytes;
    if (holder.kind == Holder::Kind::kTotals) return totals + holder.index * totals_bytes;
    const Strided& operand = loop.operands[holder.index];
    char* data = operand.data;
    for (int dim = 0; dim < loop.rank; ++dim) data += box.origin[dim] * operand.strides[dim];
    return data;
  }
};

// A phase on boxes of one size, wherever they lie.
class PhaseJob {
 public:
  PhaseJob(const Phase& phase, const Loop& whole, const Box& box, LoweringCache* cache = nullptr)
      : phase_(phase), whole_(whole), cache_(cache) {
    const int first_dim = phase.first_dim();
    loop_.rank = whole.rank - first_dim;
    std::copy_n(box.sizes + first_dim, loop_.rank, loop_.sizes);
    for (const Holder& holder : phase.operands) {
      int64_t *const strides = loop_.operands[loop_.operand_count++].strides,
                     dense = size_of(holder.dtype);
      for (int dim = 0; dim < whole.rank; ++dim) {
        const bool is_held = dim >= holder.first_dim;
        const int64_t stride = holder.kind == Holder::Kind::kOperand
                                   ? whole.operands[holder.index].strides[dim]
                                   : dense * is_held;
        if (dim >= first_dim) strides[dim - first_dim] = stride;
        if (is_held) dense *= box.sizes[dim];
      }
    }
    // Where a row is cut in parts after its reductions, each output is only one part long.
    for (int dim = 0; dim < loop_.rank && phase.program.summed == 0; ++dim) {
      const auto varies = [&](const Strided& operand) { return operand.strides[dim] != 0; };
      if (std::none_of(loop_.operands, loop_.operands + loop_.operand_count, varies))
        loop_.sizes[dim] = 1;
    }
    // Sums are laid out for the loop's own order.
    loop_.simplify(phase.program.summed != 0 ? Loop::kNoLeader : 0);
  }

  // In each buffer, the box begins after `skipped` elements.
  const ProgramJob& at(const Box& box, const Memory& memory, const Engine& engine,
                       int64_t skipped = 0, int threads = 1) {
    for (int i = 0; i < loop_.operand_count; ++i) {
      const Holder& holder = phase_.operands[i];
      loop_.operands[i].data =
          memory.locate(holder, whole_, box) +
          (holder.kind == Holder::Kind::kBuffer ? skipped * size_of(holder.dtype) : 0);
    }
    if (!job_ || job_->depends_on_values()) {
      walker_.reset();
      job_.emplace(phase_.program, loop_, engine, threads, cache_);
    }
    return *job_;
  }

  bool run(const Box& box, const Memory& memory, const Engine& engine, int64_t skipped = 0) {
    return at(box, memory, engine, skipped).run_again(walker_);
  }

 private:
  const Phase& phase_;
  const Loop& whole_;
  LoweringCache* const cache_;
  Loop loop_;
  std::optional<ProgramJob> job_;
  std::unique_ptr<TileWalker> walker_;
};

}  // namespace elemwise::cpu
