// How a scan combines an element with what came before it.
#pragma once

#include "math/arithmetic.h"

namespace elemwise::ELEMWISE_TARGET {

// T is double or int64_t.
template <Scan::Op kOp, class T>
struct ScanStep {
  using Lanes = Vec<T>;
  // Any order gives the same result.
  static constexpr bool kIsExact =
      !kIsFloat<T> || kOp == Scan::Op::kMaximum || kOp == Scan::Op::kMinimum;

  static ELEMWISE_INLINE T neutral() {
    using Limits = std::numeric_limits<T>;
    constexpr T kHighest = kIsFloat<T> ? Limits::infinity() : Limits::max(),
                kLowest = kIsFloat<T> ? -kHighest : Limits::min();
    return kOp == Scan::Op::kMaximum   ? kLowest
           : kOp == Scan::Op::kMinimum ? kHighest
                                       : T(kOp == Scan::Op::kProduct);
  }

  template <class V>
  static ELEMWISE_INLINE V apply(V before, V x, const double* factors = nullptr) {
    if constexpr (kOp == Scan::Op::kSum) {
      return add(before, x);
    } else if constexpr (kOp == Scan::Op::kProduct) {
      return mul(before, x);
    } else if constexpr (kOp == Scan::Op::kMaximum) {
      return maximum(before, x);
    } else if constexpr (kOp == Scan::Op::kMinimum) {
      return minimum(before, x);
    } else {
      const V factor = load<V>(factors);
      return select(factor == 0, x, fma(factor, before, x));
    }
  }
};

}  // namespace elemwise::ELEMWISE_TARGET
