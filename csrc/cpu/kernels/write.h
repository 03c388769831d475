// Storing blocks.
#pragma once

#include "cpu/kernels/block.h"

namespace elemwise::ELEMWISE_TARGET {

// Most processors prefetch a stream of stores less eagerly than one of loads.
template <int kBytes>
ELEMWISE_INLINE void prefetch_output(const char* block) {
  if (!cpu::kFollowsStreams) prefetch_lines<kBytes, /*kForWriting=*/true>(block, 1024);
}

// Keeps the instruction scheduler from reordering stores, which are slower out of address order.
ELEMWISE_INLINE void store_in_order(char* to, U8 bytes) {
  typedef U8 Unaligned __attribute__((aligned(1)));
  *reinterpret_cast<volatile Unaligned*>(to) = bytes;
}

ELEMWISE_INLINE I16 to_bfloat16(F32 a, F32 b) {
  return narrow<int16_t>(I32(round_to_bfloat16(a)) >> 16, I32(round_to_bfloat16(b)) >> 16);
}

// Of four vectors whose lanes fit in int8, or else in uint8.
template <bool kSigned>
ELEMWISE_INLINE I8 to_bytes(const I32* x) {
  constexpr int16_t kBias = kSigned ? 0 : 128;
  const I16 low = narrow<int16_t>(x[0], x[1]), high = narrow<int16_t>(x[2], x[3]);
  return narrow<int8_t>(low - kBias, high - kBias) ^ int8_t(kBias);
}

struct EvenThenOddLane {
  static constexpr uint16_t source(size_t lane) { return lane + lane % 2 * kLanes<I16>; }
};

// The low half of each lane of one vector, with the high half of that lane of another.
ELEMWISE_INLINE I16 joined_halves(U32 low, U32 high) {
  if constexpr (kVectorBytes == 16) return I16((low & 0xffff) | (high & 0xffff0000));
  return shuffle<EvenThenOddLane>(I16(low), I16(high));
}

template <bool kIsExact>
ELEMWISE_INLINE I16 interleaved_bfloat16(F32 even, F32 odd) {
  const I16 high = joined_halves(U32(even) >> 16, U32(odd));
  if constexpr (kIsExact) return high;
  return round_halves_to_bfloat16(high, joined_halves(U32(even), U32(odd) << 16));
}

template <bool kIsExact>
ELEMWISE_INLINE void store_interleaved(char* to, const Block<F32>& block) {
  prefetch_output<sizeof block / 2>(to);
  store_in_order(to, U8(interleaved_bfloat16<kIsExact>(block.part[0], block.part[1])));
  store_in_order(to + kVectorBytes,
                 U8(interleaved_bfloat16<kIsExact>(block.part[2], block.part[3])));
}

// Likewise, of masks that become bools.
ELEMWISE_INLINE void store_interleaved(char* to, const Block<I32>& masks) {
  prefetch_output<Block<I32>::kElements>(to);
  const auto joined = [&](int i) ELEMWISE_LAMBDA {
    return joined_halves(U32(masks.part[i]), U32(masks.part[i + 1]));
  };
  store(to, narrow<int8_t>(joined(0), joined(2)) & 1);
}

template <DType kDType>
ELEMWISE_INLINE void store_halves(char* row, int64_t start, const Block<F32>& block) {
  uint16_t* const to = reinterpret_cast<uint16_t*>(row) + start;
  prefetch_output<sizeof block / 2>(reinterpret_cast<char*>(to));
  if constexpr (kDType == DType::kBFloat16) {
    store(to, to_bfloat16(block.part[0], block.part[1]));
    store(to + kLanes<I16>, to_bfloat16(block.part[2], block.part[3]));
  } else {
    ELEMWISE_UNROLL
    for (int i = 0; i < Block<F32>::kRegisters; ++i)
      store_float16(to + i * kLanes<F32>, block.part[i]);
  }
}

template <class T, class Assumed, class V>
ELEMWISE_INLINE void store_values(char* row, DType dtype, int64_t start, const Block<V>& block) {
  if constexpr (kIsSame<T, float> && !Assumed::kKnowsDTypes) {
    if (ELEMWISE_UNLIKELY(dtype != DType::kFloat32)) {
      return dtype == DType::kBFloat16 ? store_halves<DType::kBFloat16>(row, start, block)
                                       : store_halves<DType::kFloat16>(row, start, block);
    }
  }
  if constexpr (kIsSame<T, float> && is_half(Assumed::kOut)) {
    store_halves<Assumed::kOut>(row, start, block);
  } else {
    prefetch_output<sizeof block>(row + start * sizeof(T));
    ELEMWISE_UNROLL
    for (int i = 0; i < Block<V>::kRegisters; ++i) {
      V value = block.part[i];
      if constexpr (kIsSame<T, bool>) value = lesser(value, splat<V>(1));
      store_in_order(row + start * sizeof(T) + i * sizeof(V), U8(value));
    }
  }
}

// Stores masks as bools. All bytes of a mask's lane are equal, so narrowing 16-bit lanes halves
// lanes of any width.
template <class Mask>
ELEMWISE_INLINE void store_masks(char* to, const Block<Mask>& block) {
  prefetch_output<Block<Mask>::kElements>(to);
  I8 parts[Block<Mask>::kRegisters];
  int count = Block<Mask>::kRegisters;
  ELEMWISE_UNROLL
  for (int i = 0; i < count; ++i) parts[i] = I8(block.part[i]);
  ELEMWISE_UNROLL
  for (int width = sizeof(Lane<Mask>); width > 1; width /= 2) {
    const int second = count > 1;
    count = (count + 1) / 2;
    ELEMWISE_UNROLL
    for (int i = 0; i < count; ++i) {
      parts[i] = narrow<int8_t>(I16(parts[2 * i]), I16(parts[2 * i + second]));
    }
  }
  constexpr int kElements = Block<Mask>::kElements;
  constexpr int kBytes = kElements < kVectorBytes ? kElements : kVectorBytes;
  ELEMWISE_UNROLL
  for (int i = 0; i < count; ++i) {
    const I8 bools = parts[i] & 1;
    memcpy(to + i * kBytes, &bools, kBytes);
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
