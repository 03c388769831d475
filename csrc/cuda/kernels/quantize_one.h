// The last part of quantizing, for single ops and fused programs alike.
#pragma once

#include "cuda/kernels/grid.h"
#include "ir/quant_range.h"
#include "math/quantization.h"

namespace elemwise::cuda {

// Up to this magnitude a zero point can be added to 16-bit values, or subtracted, in float32.
inline constexpr int64_t kSmallZeroPoint = 1 << 21;

// `scaled` is the real value times the inverse scale. In float32 the zero point and the range must
// be small; the low bits of a sum then give the integer, sparing the slow conversion unit.
template <class Exact>
ELEMWISE_INLINE int32_t quantize_one(float scaled, Exact zero_point, QuantRange range) {
  scaled = nan_to_zero(scaled);
  if constexpr (kIsFloat32<Exact>) {
    const float shift = rounding_shift<float>();
    const float bounded = limit(scaled, range.min - zero_point, range.max - zero_point);
    return int32_t(to_bits(bounded + shift + zero_point) - to_bits(shift));
  } else {
    return int32_t(limit<double>(round_even(scaled) + zero_point, range.min, range.max));
  }
}

}  // namespace elemwise::cuda
