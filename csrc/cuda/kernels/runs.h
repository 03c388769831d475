// The values of a run in registers, and conversions between dtypes. Registers cannot be indexed at
// run time, so every subscript here is constant once loops are unrolled.
#pragma once

#include "math/conversion.h"

#define ELEMWISE_UNROLLED _Pragma("unroll")
#define ELEMWISE_ROLLED _Pragma("unroll 1")

namespace elemwise::cuda {

using namespace elemwise::ELEMWISE_TARGET;

// Stops the compiler from replacing a rare branch with selections that every run would pay for.
ELEMWISE_INLINE void keep_branch() { asm volatile(""); }

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <class T>
inline constexpr bool kIsHalf = kIsSame<T, Float16> || kIsSame<T, BFloat16>;

template <class T>
using Raw = typename Integers<sizeof(T)>::Unsigned;

template <class T>
ELEMWISE_INLINE T from_raw(Raw<T> bits) {
  if constexpr (kIsSame<T, bool>) {
    return bits != 0;
  } else {
    return bit_cast<T>(bits);
  }
}

// Each kind of run has the type `Element`, the number `kCount` of them, and a subscript. Positions
// that have the same value share an element.
template <class T, int kLength>
struct Values {
  using Element = T;
  static constexpr int kCount = kLength;

  T at[kCount];

  ELEMWISE_INLINE T operator[](int i) const { return at[i]; }
};

// Elements that were loaded one at a time. Nothing waits for them until they are used.
template <class T, int kLength>
struct Loaded {
  using Element = T;
  static constexpr int kCount = kLength;

  Raw<T> at[kCount];

  ELEMWISE_INLINE T operator[](int i) const { return from_raw<T>(at[i]); }
};

// Elements as they lie in memory.
template <class T, int kLength>
struct Packed {
  using Element = T;
  static constexpr int kCount = kLength, kSize = sizeof(T), kWords = (kCount * kSize + 3) / 4;

  uint32_t words[kWords];

  ELEMWISE_INLINE T operator[](int i) const {
    if constexpr (kSize == 8) {
      return from_raw<T>(words[2 * i] | uint64_t{words[2 * i + 1]} << 32);
    } else {
      return from_raw<T>(words[i * kSize / 4] >> (i * kSize % 4 * 8));
    }
  }

  // The element must still be zero.
  ELEMWISE_INLINE void set(int i, Raw<T> bits) {
    words[i * kSize / 4] |= uint32_t(bits) << (i * kSize % 4 * 8);
    if constexpr (kSize == 8) words[2 * i + 1] = uint32_t(bits >> 32);
  }
};

// Gives element `i` of a run, as if that had `kCount` of them.
template <int kCount, class Run>
ELEMWISE_INLINE auto element(const Run& run, int i) {
  return run[i * Run::kCount / kCount];
}

template <class T, int kCount, class Run>
ELEMWISE_INLINE Packed<T, kCount> packed(const Run& run) {
  if constexpr (kIsSame<Run, Packed<T, kCount>> && !kIsSame<T, bool>) {
    return run;
  } else {
    Packed<T, kCount> result{};
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) result.set(i, bit_cast<Raw<T>>(element<kCount>(run, i)));
    return result;
  }
}

template <class T, int kCount>
ELEMWISE_INLINE Packed<T, kCount> reversed(const Packed<T, kCount>& run) {
  constexpr int kWords = Packed<T, kCount>::kWords;
  // These choose the bytes of a word, of which two bytes fill only half.
  constexpr uint32_t kBytes = sizeof(T) == 2 ? 0x1032 : kCount == 2 ? 0x4401 : 0x0123;
  Packed<T, kCount> result;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kWords; ++i) {
    const uint32_t word = run.words[(kWords - 1 - i) ^ (sizeof(T) == 8)];
    result.words[i] = sizeof(T) < 4 ? __byte_perm(word, 0, kBytes) : word;
  }
  return result;
}

// Gives a value in the type that formulas take it in.
template <class T>
ELEMWISE_INLINE T computed(T x) {
  return x;
}
ELEMWISE_INLINE uint8_t computed(bool x) { return x; }
ELEMWISE_INLINE float computed(BFloat16 x) { return bit_cast<float>(uint32_t{x.bits} << 16); }
ELEMWISE_INLINE float computed(Float16 x) {
  float wide;
  asm("cvt.f32.f16 %0, %1;" : "=f"(wide) : "h"(x.bits));
  return wide;
}

// Rounds two floats to the halves of a word.
template <class Half>
ELEMWISE_INLINE uint32_t narrowed(float low, float high) {
  uint32_t both;
#if __CUDA_ARCH__ >= 800
  if constexpr (kIsSame<Half, Float16>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(both) : "f"(high), "f"(low));
  }
#else
  if constexpr (kIsSame<Half, Float16>) {
    uint16_t first, second;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(first) : "f"(low));
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(second) : "f"(high));
    both = first | uint32_t{second} << 16;
  } else {
    both = round_to_bfloat16(low) >> 16 | (round_to_bfloat16(high) & 0xffff0000);
  }
#endif
  return both;
}

// As on the CPU, conversions to and from the halves go through float32.
template <class To, class From>
ELEMWISE_INLINE To converted(From x) {
  if constexpr (kIsSame<To, From>) {
    return x;
  } else if constexpr (kIsHalf<To>) {
    return {uint16_t(narrowed<To>(converted<float>(x), 0))};
  } else if constexpr (kIsSame<To, float> && (kIsSame<From, int8_t> || kIsSame<From, uint8_t>)) {
    // The unit that converts bytes has an eighth of the adder's rate.
    constexpr uint32_t kOffset = kIsSigned<From> ? 128 : 0;
    return bit_cast<float>(uint8_t(x) ^ kOffset ^ 0x4b000000) - (0x1p23f + kOffset);
  } else {
    return convert<To>(computed(x));
  }
}

template <class To, class Run>
ELEMWISE_INLINE auto converted_run(const Run& run) {
  constexpr int kCount = Run::kCount;
  if constexpr (kIsSame<To, typename Run::Element>) {
    return run;
  } else if constexpr (kIsHalf<To> && kCount > 1) {
    Packed<To, kCount> result;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; i += 2)
      result.words[i / 2] = narrowed<To>(converted<float>(run[i]), converted<float>(run[i + 1]));
    return result;
  } else {
    Values<To, kCount> result;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) result.at[i] = converted<To>(run[i]);
    return result;
  }
}

}  // namespace elemwise::cuda
