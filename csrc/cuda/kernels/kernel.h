// The one kernel template. A Body says what is computed:
//   kOperands           the outputs, which come first, and the inputs
//   kElements, kUnroll  the length of a chunk, and the chunks that a thread has in flight
//   kTableBytes         shared memory that prepare(operands, thread, table) fills, or 0
//   kStagedSize         the element size of an input that may be staged, or kAnySize
//   fetch(site, operands)                   starts a chunk's loads, giving a Fetch
//   finish(site, operands, fetched, table)  computes and stores the chunk
#pragma once

#include "cuda/kernels/format.h"

namespace elemwise::cuda {

// Copies 16 bytes of elements into a column of a tile. Those past `count` do not exist, and are
// zero. A kernel for any size has a copy of this for each, and so does not unroll the rare case.
template <int kSize, bool kUnrolled>
ELEMWISE_INLINE void stage_run(const char* from, int count, char* to, int pitch) {
  constexpr int kRun = 16 / kSize;
  const auto target = [&](int i) -> auto& {
    return *reinterpret_cast<Raw<kSize>*>(to + i * pitch);
  };
  Chunk<kSize, kRun> chunk{};
  if (count >= kRun && reinterpret_cast<uintptr_t>(from) % 16 == 0) {
    chunk = chunk.from_aligned(from);
  } else if constexpr (kUnrolled) {
    ELEMWISE_UNROLLED
    for (int i = 0; i < kRun; ++i) chunk.set(i, i < count ? load_raw<kSize>(from + i * kSize) : 0);
  } else {
    ELEMWISE_ROLLED
    for (int i = 0; i < kRun; ++i) target(i) = i < count ? load_raw<kSize>(from + i * kSize) : 0;
    return;
  }
  ELEMWISE_UNROLLED
  for (int i = 0; i < kRun; ++i) target(i) = chunk.get(i);
}

// Copies a tile of a transposed operand, which is contiguous along dimension 1, into rows. Two
// neighbouring threads read one 32-byte sector, and the next pairs take the next columns, which
// spreads a warp's writes over the banks.
template <int kSize, class Index>
ELEMWISE_INLINE void stage_tile(const Shape<Index>& shape, const GridOperand<Index>& operand,
                                Index block, int thread, char* shared) {
  const int bytes = kSize == kAnySize ? size_of(operand.dtype) : kSize;
  const int length =
      with_size<kSize>(operand.dtype, [](auto size) { return 16 / decltype(size)::value; });
  const Tile<Index> tile(shape, block);
  const char* const corner =
      operand.data + shape.row_offset(operand, tile.row) + tile.col * operand.strides[0];
  ELEMWISE_ROLLED
  for (int run = thread; run * length < shape.tile_cols * shape.tile_rows; run += kThreads) {
    const int col = run / 2 & (shape.tile_cols - 1),
              row = ((run / 2 >> shape.tile_cols_log2) * 2 + run % 2) * length;
    if (row >= tile.rows) continue;
    // A row's last chunk is read whole, so columns that do not exist are written too.
    const int count = col < tile.cols ? tile.rows - row : 0;
    const char* const from = corner + col * operand.strides[0] + row * bytes;
    char* const to = shared + row * shape.tile_pitch + col * bytes;
    with_size<kSize>(operand.dtype, [&](auto size) {
      stage_run<decltype(size)::value, kSize != kAnySize>(from, count, to, shape.tile_pitch);
    });
  }
}

template <class Body, class Index>
struct Kernel {
  Grid<Index, Body::kOperands> grid;
  Body body;

  ELEMWISE_INLINE void fill_shared(Index block, int thread, char* shared) const {
    if constexpr (Body::kTableBytes != 0) body.prepare(grid.operands, thread, shared);
    if (!grid.shape.tiled) return;
    stage_tile<Body::kStagedSize>(grid.shape, grid.operands[grid.staged], block, thread,
                                  shared + Body::kTableBytes);
  }

  ELEMWISE_INLINE void compute(Index block, int thread, const char* shared) const {
    constexpr int kUnroll = Body::kUnroll;
    const auto site = [&](int turn) {
      return locate<Body::kElements, kUnroll * kThreads>(
          grid.shape, block, turn * kThreads + thread, shared + Body::kTableBytes);
    };
    typename Body::Fetch fetched[kUnroll];
    ELEMWISE_UNROLLED
    for (int turn = 0; turn < kUnroll; ++turn)
      fetched[turn] = body.fetch(site(turn), grid.operands);
    // The chunks file past one copy of the arithmetic.
    ELEMWISE_ROLLED
    for (int turn = 0; turn < kUnroll; ++turn) {
      const Site<Index> here = site(turn);
      if (here.count != 0) body.finish(here, grid.operands, fetched[0], shared);
      ELEMWISE_UNROLLED
      for (int i = 1; i < kUnroll; ++i) fetched[i - 1] = fetched[i];
    }
  }

#ifdef __CUDACC__
  __device__ __forceinline__ void run_thread() const {
    extern __shared__ __align__(16) char shared[];
    if (Body::kTableBytes != 0 || grid.shape.tiled) {
      fill_shared(blockIdx.x, threadIdx.x, shared);
      __syncthreads();
    }
    compute(blockIdx.x, threadIdx.x, shared);
  }
#endif
};

// Defines the function that a GPU launches. __grid_constant__ lets threads index the parameters
// without copying them to local memory. With no minimum of blocks, ptxas spills registers for the
// sake of occupancy.
#define ELEMWISE_ENTRY(name, ...)                                  \
  __global__ void __launch_bounds__(::elemwise::cuda::kThreads, 2) \
      name(const __grid_constant__ __VA_ARGS__ kernel) {           \
    kernel.run_thread();                                           \
  }

}  // namespace elemwise::cuda
