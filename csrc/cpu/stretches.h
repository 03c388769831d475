// The part of a reduction's order that precompiled and generated kernels leave to their callers. A
// row is reduced in stretches of kReducedStretch, whose results are added up pairwise in float64.
#pragma once

#include <cmath>
#include <type_traits>

#include "ir/number.h"
#include "ir/op.h"

namespace elemwise::cpu {

// Gives the element with which the partial results of a reduction start.
inline uint64_t neutral_element(Op op, DType type) {
  return Number(op == Op::sum ? 0 : op == Op::amax ? -HUGE_VAL : HUGE_VAL).to_element(type);
}

template <class T, class Wide>
Wide combined_pairwise(Op op, const T* parts, int64_t count) {
  if (count == 1) return *parts;
  const Wide a = combined_pairwise<T, Wide>(op, parts, count / 2),
             b = combined_pairwise<T, Wide>(op, parts + count / 2, count - count / 2);
  if (op != Op::sum) return a != a || (op == Op::amin ? a < b : a > b) ? a : b;
  if constexpr (std::is_integral_v<T>) return Wide(uint64_t(a) + uint64_t(b));
  return a + b;
}

// Makes a row's total from the results of its stretches.
inline void combine_stretches(Op op, DType type, const char* parts, int64_t count, char* total) {
  const auto in = [&](auto zero, auto wide) {
    using T = decltype(zero);
    *reinterpret_cast<T*>(total) =
        T(combined_pairwise<T, decltype(wide)>(op, reinterpret_cast<const T*>(parts), count));
  };
  type == DType::kFloat32   ? in(0.0f, 0.0)
  : type == DType::kFloat64 ? in(0.0, 0.0)
                            : in(int64_t{}, int64_t{});
}

}  // namespace elemwise::cpu
