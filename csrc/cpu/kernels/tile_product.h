// The kernel of a product with few rows whose weights lie in tiles; see Tile in product_kernels.h.
#pragma once

#include "cpu/kernels/weights.h"

namespace elemwise::ELEMWISE_TARGET::products {

// Gives the level of the lowest 4 bits of each lane.
ELEMWISE_INLINE F32 tile_levels(I32 codes) {
#if ELEMWISE_VECTOR_BYTES == 64
  return permute(to_floats(lane_numbers<I32>() - 8), codes);
#else
  return to_floats((codes & 15) - 8);
#endif
}

// Adds one group's terms to the sums of `kParts` of the two runs of bytes that a row has. Each run
// gives a vector of the first half of the columns, and one of the second.
template <int kRows, int kParts>
ELEMWISE_INLINE void add_group(const cpu::Tile& tile, int64_t first_row, int first_part,
                               const float* parameters) {
  const auto column = [&](int i)
                          ELEMWISE_LAMBDA { return (first_part + i / 2 + i % 2 * 2) * kWidth; };
  F32 scales[2 * kParts], offsets[2 * kParts], sums[2 * kParts][kRows] = {};
  ELEMWISE_UNROLL
  for (int i = 0; i < 2 * kParts; ++i) {
    const float* const pairs = parameters + 2 * column(i);
    scales[i] = shuffle<EverySecond<0>>(load<F32>(pairs), load<F32>(pairs + kWidth));
    offsets[i] = shuffle<EverySecond<1>>(load<F32>(pairs), load<F32>(pairs + kWidth));
  }
  const uint8_t* bytes = tile.data + (2 * first_row + first_part) * kWidth;
  const float* x = tile.x + first_row * kRows;
  for (int64_t left = tile.group_rows; left > 0; --left, bytes += 2 * kWidth, x += kRows) {
    __builtin_prefetch(bytes + 2048);
    ELEMWISE_UNROLL
    for (int i = 0; i < 2 * kParts; ++i) {
      const I32 codes = load_widened(bytes + i / 2 * kWidth) >> i % 2 * 4;
      const F32 weights = mul_add(tile_levels(codes), scales[i], offsets[i]);
      ELEMWISE_UNROLL
      for (int m = 0; m < kRows; ++m) sums[i][m] = mul_add(weights, splat<F32>(x[m]), sums[i][m]);
    }
  }
  ELEMWISE_UNROLL
  for (int i = 0; i < 2 * kParts; ++i) {
    ELEMWISE_UNROLL
    for (int m = 0; m < kRows; ++m) {
      float* const to = tile.sums + m * tile.sums_stride + column(i);
      store(to, load<F32>(to) + sums[i][m]);
    }
  }
}

template <int kRows>
void down_tile(const cpu::Tile& tile) {
  constexpr int kParts = 4 * kRows <= kRegisters / 2 - 4 ? 2 : 1;
  constexpr int kCount = 2 * cpu::kVectorsInATile * kWidth;
  const int size = size_of(tile.dtype);
  const char* stored = tile.parameters;
  for (int64_t row = 0; row < tile.rows; row += tile.group_rows, stored += tile.group_stride) {
    float parameters[kCount + cpu::kLongestStep];
    widen(stored, tile.dtype, size, kCount, 1, parameters);
    // Those of the next tile follow.
    for (int i = 0; i < kCount * size; i += 64)
      __builtin_prefetch(stored + kCount * size + i, 0, 2);
    for (int part = 0; part < 2; part += kParts)
      add_group<kRows, kParts>(tile, row, part, parameters);
  }
}

}  // namespace elemwise::ELEMWISE_TARGET::products
