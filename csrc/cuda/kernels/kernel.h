// The one kernel template. A Body says what is computed:
//   kOperands           the output, which comes first, and the inputs
//   kElements, kUnroll  the length of a chunk, and the chunks that a thread has in flight
//   kTableBytes         shared memory that prepare(operands, thread, table) fills, or 0
//   kStagedSize         the element size of an input that may be staged, or kAnySize
//   fetch(site, operands)                   starts a chunk's loads, giving a Fetch
//   finish(site, operands, fetched, table)  computes and stores the chunk
#pragma once

#include "cuda/kernels/format.h"

namespace elemwise::cuda {

// Copies a tile of a transposed operand, which is contiguous along dimension 1, into rows. Two
// neighbouring threads read one 32-byte sector, and the next pairs take the next columns, which
// spreads a warp's writes over the banks.
template <int kSize, class Index>
ELEMWISE_INLINE void stage_tile(const Shape<Index>& shape, const GridOperand<Index>& operand,
                                Index block, int thread, char* shared) {
  constexpr int kRun = 16 / kSize;
  const Tile<Index> tile(shape, block);
  const char* const corner =
      operand.data + shape.row_offset(operand, tile.row) + tile.col * operand.strides[0];
  for (int run = thread; run < shape.tile_cols * shape.tile_rows / kRun; run += kThreads) {
    const int col = run / 2 & (shape.tile_cols - 1),
              row = ((run / 2 >> shape.tile_cols_log2) * 2 + run % 2) * kRun;
    if (col >= tile.cols || row >= tile.rows) continue;
    const char* const from = corner + col * operand.strides[0] + row * kSize;
    Chunk<kSize, kRun> chunk{};
    if (row + kRun <= tile.rows && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
      chunk = chunk.from_aligned(from);
    } else {
      ELEMWISE_UNROLLED
      for (int i = 0; i < kRun; ++i)
        chunk.set(i, row + i < tile.rows ? load_raw<kSize>(from + i * kSize) : 0);
    }
    ELEMWISE_UNROLLED
    for (int i = 0; i < kRun; ++i) {
      *reinterpret_cast<Raw<kSize>*>(shared + (row + i) * shape.tile_pitch + col * kSize) =
          chunk.get(i);
    }
  }
}

template <class Body, class Index>
struct Kernel {
  Body body;
  Shape<Index> shape;
  int staged;  // the operand that is staged, in a tiled shape
  GridOperand<Index> operands[Body::kOperands];

  ELEMWISE_INLINE bool has_barrier() const { return Body::kTableBytes != 0 || shape.tiled; }

  ELEMWISE_INLINE void before_barrier(Index block, int thread, char* shared) const {
    if constexpr (Body::kTableBytes != 0) body.prepare(operands, thread, shared);
    if (!shape.tiled) return;
    with_size<Body::kStagedSize>(operands[staged].dtype, [&](auto size) {
      stage_tile<decltype(size)::value>(shape, operands[staged], block, thread,
                                        shared + Body::kTableBytes);
    });
  }

  ELEMWISE_INLINE void after_barrier(Index block, int thread, const char* shared) const {
    constexpr int kUnroll = Body::kUnroll;
    const auto site = [&](int turn) {
      return locate<Body::kElements, kUnroll * kThreads>(shape, block, turn * kThreads + thread,
                                                         shared + Body::kTableBytes);
    };
    typename Body::Fetch fetched[kUnroll];
    ELEMWISE_UNROLLED
    for (int turn = 0; turn < kUnroll; ++turn) fetched[turn] = body.fetch(site(turn), operands);
    // The chunks file past one copy of the arithmetic.
    ELEMWISE_ROLLED
    for (int turn = 0; turn < kUnroll; ++turn) {
      const Site<Index> here = site(turn);
      if (here.count != 0) body.finish(here, operands, fetched[0], shared);
      ELEMWISE_UNROLLED
      for (int i = 1; i < kUnroll; ++i) fetched[i - 1] = fetched[i];
    }
  }
};

}  // namespace elemwise::cuda
