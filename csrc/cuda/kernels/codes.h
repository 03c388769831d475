// Converts between floats and the bytes that hold their codes in math/minifloats.h. From compute
// capability 8.9 on, the hardware converts two 8-bit floats at a time.
#pragma once

#include "cuda/kernels/runs.h"
#include "math/minifloats.h"

namespace elemwise::cuda {

inline constexpr bool kHasFloat8 = __CUDA_ARCH__ >= 890;

// The hardware saturates, where E5M2 goes on to infinity, and it drops the sign of NaN.
template <class Format>
ELEMWISE_INLINE uint32_t encode_pair(float low, float high) {
  uint16_t both;
  if constexpr (kIsSame<Format, E4M3>) {
    asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(both) : "f"(high), "f"(low));
    constexpr float kLastTie = 61440;
    both += (magnitude(low) >= kLastTie) + (magnitude(high) >= kLastTie) * 256;
  }
  return both | (__byte_perm(to_bits(low), to_bits(high), 0x73) & 0x8080);
}

template <class Format, class Run>
ELEMWISE_INLINE auto encode(const Run& run) {
  constexpr int kCount = Run::kCount;
  const auto x = converted_run<float>(run);
  if constexpr (kHasFloat8 && !kIsSame<Format, E2M1>) {
    Packed<uint8_t, kCount> codes{};
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; i += 2)
      codes.words[i / 4] |= encode_pair<Format>(x[i], x[(i + 1) % kCount]) << i % 4 * 8;
    return codes;
  } else {
    Values<uint8_t, kCount> codes;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) codes.at[i] = code_of<Format>(x[i]);
    return codes;
  }
}

template <class Format, class Result, class Run>
ELEMWISE_INLINE auto decode(const Run& codes) {
  constexpr int kCount = Run::kCount;
  Values<float, kCount> x;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    if constexpr (kIsSame<Format, E5M2>) {
      x.at[i] = computed(Float16{uint16_t(codes[i] << 8)});
    } else if constexpr (kIsSame<Format, E2M1>) {
      // Its fields become the lowest of a float32's, whose subnormals cost a GPU nothing more.
      x.at[i] = bit_cast<float>(int32_t(uint32_t{codes[i]} << 28) >> 6 & 0x81c00000) * 0x1p126f;
    } else if constexpr (kHasFloat8) {
      const uint16_t pair = codes[i / 2 * 2] | codes[(i | 1) % kCount] << 8;
      uint32_t halves;
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
      x.at[i] = computed(Float16{uint16_t(halves >> i % 2 * 16)});
    } else {
      x.at[i] = value_of_code<Format, float>(codes[i]);
    }
  }
  return converted_run<Result>(x);
}

}  // namespace elemwise::cuda
