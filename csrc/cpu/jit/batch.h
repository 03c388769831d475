// Chooses the *batch* of a loop: the box that one thread takes at a time, and that stays in the
// cache.
#pragma once

#include <optional>

#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu::jit {

inline constexpr int kMostBatchRank = 6;

// A bit for each dimension of a batch.
using Dims = uint32_t;

struct Batch {
  // It has the whole of the dimensions before `dim`, and `extent` of that one. The last batch along
  // it has `last_extent`.
  int dim;
  int64_t extent, last_extent;
  int64_t sizes[kMostBatchRank];
  Dims dims = 0;  // those longer than 1
  // Where the rows lie side by side in memory, vectors run across them, along these dimensions.
  Dims across = 0;
  SmallVector<int, kMostBatchRank> order;  // of `dims`, from the one along which vectors run

  // The next batch lies along the dimensions after `dim`, and so shares an input with this one.
  bool goes_outwards = false;

  int64_t count(Dims some) const;
};

// Gives nothing for a loop that does not suit sweeps.
std::optional<Batch> choose_batch(const Program& program, const Loop& loop, int threads);

}  // namespace elemwise::cpu::jit
