// Quantizing and dequantizing. `Exact` is the type in which any zero point meets the values with no
// rounding. Where that is float64, which is slow, a run with small zero points takes float32.
#pragma once

#include "cuda/kernels/steps.h"
#include "cuda/kernels/tiling.h"

namespace elemwise::cuda {

template <class Run>
ELEMWISE_INLINE bool are_small(const Run& zero_points) {
  uint64_t all = 0;
  ELEMWISE_UNROLLED
  for (int i = 0; i < Run::kCount; ++i) all |= uint64_t(zero_points[i]) + kSmallZeroPoint;
  return all < 2 * kSmallZeroPoint;
}

template <class Exact, class T>
ELEMWISE_INLINE Exact zero_point_as(T zero_point) {
  return kIsFloat32<Exact> ? Exact(int32_t(zero_point)) : Exact(zero_point);
}

template <class Exact, class Result, int64_t kMin, int64_t kMax, bool kTiesAway, class Reals,
          class Inverses, class ZeroPoints>
ELEMWISE_INLINE auto quantize(const Reals& reals, const Inverses& inverses,
                              const ZeroPoints& zero_points) {
  if constexpr (!kIsFloat32<Exact> && kMin >= -32768 && kMax <= 32767) {
    if (!ELEMWISE_UNLIKELY(!are_small(zero_points)))
      return quantize<float, Result, kMin, kMax, kTiesAway>(reals, inverses, zero_points);
  }
  constexpr int kCount = count_of<Reals, Inverses, ZeroPoints>();
  Values<Result, kCount> result;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    float scaled = nan_to_zero(converted<float>(element<kCount>(reals, i)) *
                               converted<float>(element<kCount>(inverses, i)));
    if constexpr (kTiesAway) scaled = round_away(scaled);
    const Exact zero_point = zero_point_as<Exact>(element<kCount>(zero_points, i));
    if constexpr (kIsFloat32<Exact>) {
      // The low bits of a sum give the integer, which spares the slow conversion unit.
      const float shift = rounding_shift<float>();
      const float bounded = fminf(fmaxf(scaled, kMin - zero_point), kMax - zero_point);
      result.at[i] = Result(int32_t(to_bits(bounded + shift + zero_point) - to_bits(shift)));
    } else {
      result.at[i] = Result(int32_t(limit<double>(round_even(scaled) + zero_point, kMin, kMax)));
    }
  }
  return result;
}

ELEMWISE_OUTLINE float exact_level(double code, int64_t zero_point) { return code - zero_point; }

template <class Result, class Codes, class Scales, class ZeroPoints>
ELEMWISE_INLINE auto dequantize(const Codes& codes, const Scales& scales,
                                const ZeroPoints& zero_points) {
  constexpr int kCount = count_of<Codes, Scales, ZeroPoints>();
  Values<float, kCount> result;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    const auto code = element<kCount>(codes, i);
    const auto zero_point = element<kCount>(zero_points, i);
    result.at[i] = sizeof code <= 2 ? converted<float>(code) - zero_point_as<float>(zero_point)
                                    : float(converted<double>(code) - zero_point);
  }
  if (sizeof(typename Codes::Element) <= 2 && ELEMWISE_UNLIKELY(!are_small(zero_points))) {
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i)
      result.at[i] = exact_level(converted<double>(element<kCount>(codes, i)),
                                 element<kCount>(zero_points, i));
  }
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) result.at[i] *= converted<float>(element<kCount>(scales, i));
  return converted_run<Result>(result);
}

}  // namespace elemwise::cuda
