// Where each instruction's value lives while a tile is computed.
#pragma once

#include "cpu/jit/kernel_cache.h"
#include "cpu/lower.h"
#include "cpu/tiling.h"

namespace elemwise::cpu {

struct Placement {
  // A value that is constant along the rows or the columns of a tile is computed once for them.
  bool varies_by_col = false, varies_by_row = false;
  // It is constant along some dimension, so it may serve the next tile too; no other value ever
  // takes its buffer.
  bool is_cached = false;
  bool buffered = false;
  int64_t buffer = 0;      // offset into the scratch memory
  int64_t row_stride = 0;  // in bytes
  int last_use = 0;
  // Two outputs whose elements alternate are stored together. The first has the other's instruction
  // here, and the second has kZipped.
  static constexpr int kAlone = -1, kZipped = -2;
  int partner = kAlone;
};

struct Schedule {
  Tiling tiling;
  SmallVector<Placement> placements;  // one for each instruction
  jit::Bound generated;               // the kernel of the generated instruction, if there is one
  uint8_t order[kMaxRank];  // of the dimensions, from the one along which tiles follow each other

  Schedule(const Tiling& tiling, size_t count) : tiling(tiling), placements(count) {}
};

// `max_tile` bounds a tile's elements, so that there are tiles enough for all threads.
Schedule make_schedule(const Lowered& lowered, const Loop& loop, int64_t max_tile);

// Describes the kernel that the generated instruction needs for the schedule's tiles.
jit::KernelSpec spec_for_tiles(const Lowered& lowered, const Loop& loop, const Schedule& schedule,
                               const KernelSet& kernels);

}  // namespace elemwise::cpu
