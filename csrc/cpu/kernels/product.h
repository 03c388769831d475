// The kernels of a product with few rows; see cpu/product_kernels.h.
#pragma once

#include "cpu/kernels/convolution.h"
#include "cpu/kernels/tile_product.h"
#include "cpu/kernels/weights.h"

namespace elemwise::ELEMWISE_TARGET::products {

using cpu::BlockHas;
using cpu::Panel;

// One step of one row of weights.
template <class Levels, BlockHas kHas>
class Step {
 public:
  static constexpr int kCount = Levels::kCount;
  // All vectors of the step then have the same scales, which differ between lanes.
  static constexpr bool kIsInLaneOrder = kIsSame<Levels, Nibbles>;
  static constexpr bool kHasZeroPoints = kHas == BlockHas::kBoth;
  // Any bytes give finite levels, so those past the end of a row add nothing to a sum.
  static constexpr bool kTakesAnyBytes =
      kIsInLaneOrder || kIsSame<Levels, Whole<int8_t>> || kIsSame<Levels, Whole<uint8_t>>;

  ELEMWISE_INLINE void start_panel(const Panel& panel) {
    if constexpr (kIsInLaneOrder) levels_.set_levels(panel.levels);
  }

  ELEMWISE_INLINE void start_row(const Panel& panel, int stream, int64_t row) {
    if constexpr (kHas == BlockHas::kNothing) return;
    const int64_t first = row * panel.blocks_in_a_row - panel.first_block;
    values_ = reinterpret_cast<uintptr_t>(panel.buffers) + first * sizeof(float);
    blocks_ = panel.blocks, stream_ = stream;
  }

  // `offset` is that of the bytes within the row.
  ELEMWISE_INLINE void start(const char* bytes, int64_t offset) {
    levels_.start(bytes);
    step_ = uint64_t(offset) / kVectorBytes;
    if constexpr (kIsInLaneOrder) {
      const int32_t* const own = blocks_ + step_ * kWidth;
      const I32 lanes = load<I32>(own) - *own;
      scale_ = permute(load<F32>(of_block(*own).scales), lanes);
      if constexpr (kHas == BlockHas::kBoth)
        zero_point_ = permute(load<F32>(of_block(*own).zero_points), lanes);
    }
  }

  ELEMWISE_INLINE F32 level(int i) const {
    if constexpr (kHas == BlockHas::kBoth)
      return levels_[i] - (kIsInLaneOrder ? zero_point_ : splat<F32>(*of_vector(i).zero_points));
    return levels_[i];
  }

  ELEMWISE_INLINE F32 scale(int i) const {
    return kIsInLaneOrder ? scale_ : splat<F32>(*of_vector(i).scales);
  }

  ELEMWISE_INLINE F32 weight(int i) const {
    if constexpr (kHas == BlockHas::kNothing) return level(i);
    return level(i) * scale(i);
  }

 private:
  struct Values {
    const float *scales, *zero_points;
  };

  // All streams share one address here, and differ by a constant. That spares their registers.
  ELEMWISE_INLINE Values of_block(int64_t block) const {
    const auto* const first = reinterpret_cast<const float*>(values_ + block * sizeof(float));
    const float* const own = first + stream_ * (sizeof(cpu::StreamBuffers) / sizeof(float));
    return {own, own + cpu::StreamBuffers::kBlocks};
  }

  ELEMWISE_INLINE Values of_vector(int i) const { return of_block(blocks_[step_ * kCount + i]); }

  Levels levels_{};
  F32 scale_{}, zero_point_{};  // in lane order
  uintptr_t values_ = 0;        // the address of the first stream's scale for block 0 of the row
  const int32_t* blocks_ = nullptr;
  int64_t step_ = 0, stream_ = 0;
};

// Gives the place to prefetch, which near the end of a row lies in the next one.
class Ahead {
 public:
  ELEMWISE_INLINE Ahead(const Panel& panel, int64_t distance)
      : distance_(distance),
        turn_(panel.row_stride == panel.bytes ? INT64_MAX : panel.bytes - distance),
        after_turn_(turn_ < 0 ? 2 * panel.row_stride : distance + panel.row_stride - panel.bytes) {}

  ELEMWISE_INLINE int64_t of(int64_t offset) const {
    return offset + (offset < turn_ ? distance_ : after_turn_);
  }

 private:
  int64_t distance_, turn_, after_turn_;
};

// Brings `steps` to each step of a row of every stream, and calls `visit` with the number of
// vectors of weights before it.
template <class S, int kStreams, class Visit>
ELEMWISE_INLINE void walk(const Panel& panel, int64_t row, S (&steps)[kStreams], Visit visit) {
  const Ahead ahead(panel, kStreams < 8 ? 1024 : 512);
  const int64_t bytes = panel.bytes, stride = panel.row_stride;
  uintptr_t starts[kStreams];
  ELEMWISE_UNROLL
  for (int s = 0; s < kStreams; ++s) {
    starts[s] = reinterpret_cast<uintptr_t>(panel.streams[s].data + row * stride);
    steps[s].start_row(panel, s, row);
  }
  const auto at = [&](int s, int64_t offset)
                      ELEMWISE_LAMBDA { return reinterpret_cast<const char*>(starts[s] + offset); };
  const bool has_room = row < panel.rows_with_room;
  int64_t end = S::kTakesAnyBytes && has_room ? bytes : bytes & -kVectorBytes;
  U8 tails[kStreams];
  // This may call a function, which within the loop below would keep the sums out of registers.
  for (int s = 0; ELEMWISE_UNLIKELY(!has_room) && end < bytes && s < kStreams; ++s)
    tails[s] = load_first(panel.streams[s].data + row * stride + end, bytes - end, U8{});
  // A short last step runs the same code, on a copy that ends in zeros.
  for (int64_t offset = 0;; end = bytes) {
    for (; offset < end; offset += kVectorBytes) {
      ELEMWISE_UNROLL
      for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(at(s, ahead.of(offset)));
        steps[s].start(at(s, offset), offset);
      }
      visit(uint64_t(offset) / kVectorBytes * S::kCount);
    }
    if (offset >= bytes) return;
    ELEMWISE_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      if (!S::kTakesAnyBytes && has_room) {
        __builtin_prefetch(at(s, ahead.of(offset)));
        const auto is_inside = lane_numbers<I8>() < int8_t(bytes - offset);
        tails[s] = U8(load<I8>(at(s, offset)) & is_inside);
      }
      starts[s] = reinterpret_cast<uintptr_t>(tails + s) - offset;
    }
  }
}

inline void spread(const float* from, bool in_lane_order, float* to, int64_t stride) {
  constexpr int kCount = cpu::kNibblesInALane;
  for (int first = 0; first < cpu::kLongestStep / kWidth; first += kCount) {
    F32 vectors[kCount];
    memcpy(vectors, from + first * kWidth, sizeof vectors);
    // Each round moves the even elements to the front.
    for (int round = 1; in_lane_order && round < kCount; round *= 2) {
      F32 old[kCount];
      memcpy(old, vectors, sizeof old);
      ELEMWISE_UNROLL
      for (int i = 0; i < kCount / 2; ++i) {
        vectors[i] = shuffle<EverySecond<0>>(old[2 * i], old[2 * i + 1]);
        vectors[i + kCount / 2] = shuffle<EverySecond<1>>(old[2 * i], old[2 * i + 1]);
      }
    }
    ELEMWISE_UNROLL
    for (int i = 0; i < kCount; ++i) store(to + (first + i) * stride, vectors[i]);
  }
}

// Leaves the sum of each vector's lanes in the first `kCount` floats. Each is added up alike.
template <int kCount, int kLanesOfEach = kWidth>
ELEMWISE_INLINE void add_lanes(F32* vectors) {
  if constexpr (kLanesOfEach > 1) {
    ELEMWISE_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const F32 a = vectors[i], b = vectors[i + (i + 1 < kCount)];
      vectors[i / 2] = shuffle<EverySecond<0>>(a, b) + shuffle<EverySecond<1>>(a, b);
    }
    add_lanes<(kCount + 1) / 2, kLanesOfEach / 2>(vectors);
  }
}

template <class S, int kRows, int kStreams>
void along_rows(const Panel& panel) {
  // Scaling a step's sums spares a multiplication for each vector, but takes more registers.
  constexpr bool kScalesSums = S::kIsInLaneOrder && kRows <= kRegisters / 16;
  constexpr int kSums = kRows * kStreams;
  const float* const x = panel.x;
  S steps[kStreams];
  ELEMWISE_UNROLL
  for (S& step : steps) step.start_panel(panel);
  for (int64_t row = 0; row < panel.rows; ++row) {
    F32 sums[kSums] = {};
    walk(panel, row, steps, [&](int64_t before) ELEMWISE_LAMBDA {
      const float* const own = x + before * kRows * kWidth;
      F32 of_step[kSums] = {};
      ELEMWISE_UNROLL
      for (int i = 0; i < S::kCount; ++i) {
        ELEMWISE_UNROLL
        for (int m = 0; m < kRows; ++m) {
          const F32 factor = in_register(load<F32>(own + (i * kRows + m) * kWidth));
          ELEMWISE_UNROLL
          for (int s = 0, n = m * kStreams; s < kStreams; ++s, ++n) {
            if constexpr (kScalesSums) {
              of_step[n] = mul_add(steps[s].level(i), factor, of_step[n]);
              if (i == S::kCount - 1) sums[n] = mul_add(of_step[n], steps[s].scale(i), sums[n]);
            } else {
              sums[n] = mul_add(steps[s].weight(i), factor, sums[n]);
            }
          }
        }
      }
    });
    add_lanes<kSums>(sums);
    float totals[kSums];
    memcpy(totals, sums, sizeof totals);
    ELEMWISE_UNROLL
    for (int s = 0; s < kStreams; ++s) {
      if (row < panel.streams[s].repeated) continue;
      ELEMWISE_UNROLL
      for (int m = 0; m < kRows; ++m)
        panel.streams[s].sums[m * panel.sums_stride + row] += totals[m * kStreams + s];
    }
  }
}

// Adds the terms of every stream to the sums of `kCount` vectors, which start at `kFirst` among
// those of the steps at `offset`. It goes on with the next, until `kAll` are done.
template <class S, int kRows, int kAll, int kCount, int kFirst = 0>
ELEMWISE_INLINE void add_columns(const Panel& panel, S& step, int64_t row, const uintptr_t* starts,
                                 int64_t offset, int64_t ahead) {
  // Scaling x once for a step spares a multiplication for each vector.
  constexpr bool kScalesX = S::kIsInLaneOrder && kRows == 1;
  F32 sums[kCount][kRows] = {};
  for (int s = 0; s < panel.stream_count; ++s) {
    const float* const x = panel.streams[s].x + row * kRows;
    F32 weights[kCount];
    step.start_row(panel, s, row);
    ELEMWISE_UNROLL
    for (int i = 0, vector = kFirst; i < kCount; ++i, ++vector) {
      const int64_t later = vector / S::kCount * kVectorBytes;
      if (vector % S::kCount == 0)
        __builtin_prefetch(reinterpret_cast<const char*>(starts[s] + ahead + later));
      step.start(reinterpret_cast<const char*>(starts[s] + offset + later), offset + later);
      weights[i] = kScalesX ? step.level(vector % S::kCount) : step.weight(vector % S::kCount);
    }
    ELEMWISE_UNROLL
    for (int m = 0; m < kRows; ++m) {
      const F32 factor = kScalesX ? step.scale(0) * x[m] : in_register(splat<F32>(x[m]));
      ELEMWISE_UNROLL
      for (int i = 0; i < kCount; ++i) sums[i][m] = mul_add(weights[i], factor, sums[i][m]);
    }
  }
  float* to = panel.sums + (uint64_t(offset) / kVectorBytes * S::kCount + kFirst) * kWidth;
  const int64_t stride = panel.sums_stride;
  ELEMWISE_UNROLL
  for (int m = 0; m < kRows; ++m, to += stride) {
    ELEMWISE_UNROLL
    for (int i = 0; i < kCount; ++i)
      store(to + i * kWidth, load<F32>(to + i * kWidth) + sums[i][m]);
  }
  if constexpr (kFirst + kCount < kAll)
    add_columns<S, kRows, kAll, kCount, kFirst + kCount>(panel, step, row, starts, offset, ahead);
}

// Whatever lies past the end of a row only reaches the padding of the sums.
template <class S, int kRows>
void down_columns(const Panel& panel) {
  constexpr int kAll = std::max(S::kCount, cpu::kFewestColumnVectors);
  constexpr int kBytes = kAll / S::kCount * kVectorBytes;
  constexpr int kAtOnce = std::min(kAll, kRegisters / 2 / (kRows == 6 ? 8 : kRows));
  const Ahead ahead(panel, 512);
  S step;
  step.start_panel(panel);
  for (int64_t row = 0; row < panel.rows; ++row) {
    uintptr_t starts[cpu::kMostStreams];
    char tails[cpu::kMostStreams][kBytes];
    for (int s = 0; s < panel.stream_count; ++s)
      starts[s] = reinterpret_cast<uintptr_t>(panel.streams[s].data + row * panel.row_stride);
    for (int64_t offset = 0; offset < panel.bytes; offset += kBytes) {
      const int64_t left = panel.bytes - offset;
      for (int s = 0; left < kBytes && row >= panel.rows_with_room && s < panel.stream_count; ++s) {
        memset(tails[s], 0, kBytes);
        memcpy(tails[s], reinterpret_cast<const char*>(starts[s] + offset), left);
        starts[s] = reinterpret_cast<uintptr_t>(tails[s]) - offset;
      }
      add_columns<S, kRows, kAll, kAtOnce>(panel, step, row, starts, offset, ahead.of(offset));
    }
  }
}

// A kernel has as many streams as its registers allow, and as were measured to gain.
template <class S, int kIndex = 0>
constexpr void add_kernels(cpu::ProductKernels& kernels, cpu::Reading reading) {
  constexpr int kRows = cpu::kKernelRows[kIndex];
  constexpr int kMost = kRegisters / (S::kIsInLaneOrder || kRows > 2 ? 8 : 4);
  constexpr int kForAddresses = S::kHasZeroPoints ? 6 : kMost;
  constexpr int kForSums = kRegisters - kRegisters / (S::kIsInLaneOrder ? 3 : 4);
  constexpr bool kIsLight = kVectorBytes == 64 && S::kCount <= 2;
  constexpr int kStreams = kIsLight && kRows == 1
                               ? cpu::kMostStreams
                               : std::min({kMost, kForAddresses, kForSums / kRows});
  kernels.along_rows[int(reading)][kIndex] = {along_rows<S, kRows, kStreams>, kStreams};
  kernels.down_columns[int(reading)][kIndex] = {down_columns<S, kRows>,
                                                kIsLight ? cpu::kMostStreams : 8};
  kernels.down_tile[kIndex] = down_tile<kRows>;
  if constexpr (kIndex + 1 < cpu::kKernelCount) add_kernels<S, kIndex + 1>(kernels, reading);
}

constexpr cpu::ProductKernels make_kernels() {
  cpu::ProductKernels kernels{
      kWidth, {}, {}, {}, widen, scale_blocks, spread, narrow, {pointwise, windowed}};
#define X(name, Levels, has) add_kernels<Step<Levels, BlockHas::has>>(kernels, cpu::Reading::name);
  ELEMWISE_READINGS(X)
#undef X
  return kernels;
}

}  // namespace elemwise::ELEMWISE_TARGET::products
