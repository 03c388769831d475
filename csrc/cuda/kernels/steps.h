// What the generated steps of a fused program are written in: one element's values, each in the
// C++ type of its dtype.
#pragma once

#include "cuda/kernels/format.h"
#include "cuda/kernels/quantize_one.h"
#include "ir/iota.h"
#include "math/formulas.h"

namespace elemwise::cuda {

struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

// A value in the type that formulas take it in.
template <class T>
ELEMWISE_INLINE Computed<T> computed(T x) {
  return x;
}
ELEMWISE_INLINE float computed(Float16 x) { return widen_float16(x.bits); }
ELEMWISE_INLINE float computed(BFloat16 x) { return widen_bfloat16(x.bits); }

// As on the CPU, conversions to and from the halves go through float32.
template <class To, class From>
ELEMWISE_INLINE To converted(From x) {
  if constexpr (kIsSame<To, From>) {
    return x;
  } else if constexpr (kIsSame<To, Float16>) {
    return {narrow_float16(converted<float>(x))};
  } else if constexpr (kIsSame<To, BFloat16>) {
    return {narrow_bfloat16(converted<float>(x))};
  } else {
    return convert<To>(computed(x));
  }
}

template <class T>
ELEMWISE_INLINE T from_raw(uint64_t bits) {
  if constexpr (kIsSame<T, bool>) {
    return uint8_t(bits) != 0;
  } else {
    return bit_cast<T>(Raw<sizeof(T)>(bits));
  }
}

template <class T>
ELEMWISE_INLINE uint64_t to_raw(T x) {
  return bit_cast<Raw<sizeof(T)>>(x);
}

template <class T>
ELEMWISE_INLINE T iota_at(const void* address) {
  return converted<T>(int64_t((reinterpret_cast<uintptr_t>(address) - kIotaOrigin) / sizeof(T)));
}

// A constant takes one word, or two if it has 8 bytes.
template <class T>
ELEMWISE_INLINE T constant_at(const uint32_t* words) {
  return from_raw<T>(sizeof(T) == 8 ? words[0] | uint64_t{words[1]} << 32 : words[0]);
}

// Long programs add this to `constants` every so often. NVRTC otherwise hoists all that depends on
// constants alone, only to spill it, and takes time that is quadratic in their number.
ELEMWISE_INLINE int opaque_zero() {
  int zero = 0;
#ifdef __CUDA_ARCH__
  asm volatile("" : "+r"(zero));
#endif
  return zero;
}

template <class Formula, class Type, class Result, class... Args>
ELEMWISE_INLINE Result step(Args... args) {
  return converted<Result>(Formula::apply(computed(converted<Type>(args))...));
}

// `range` has the least result in its low half, and the greatest in its high half.
template <class Exact, class Result, class ZeroPoint>
ELEMWISE_INLINE Result quantize_step(float scaled, ZeroPoint zero_point, int64_t range) {
  return Result(quantize_one(scaled, converted<Exact>(zero_point),
                             {int32_t(range), int32_t(range >> 32), false}));
}

}  // namespace elemwise::cuda
