// Loading scales and zero points, in either of two ways. Their constants are doubles.
#pragma once

#include "cuda/kernels/format.h"

namespace elemwise::cuda {

// The one or two values that a parameter has in a chunk, if it has one for each row.
template <class T>
struct RowValues {
  T first, last;
  int split;

  ELEMWISE_INLINE T operator[](int i) const { return i < split ? first : last; }
};

template <class T, class Index>
ELEMWISE_INLINE T constant_of(const GridOperand<Index>& operand) {
  return T(bit_cast<double>(operand.constant));
}

// Every parameter is a constant or repeated.
template <int kCount>
struct RowParameters {
  template <class T, class Index>
  static ELEMWISE_INLINE RowValues<T> load(const Site<Index>& site,
                                           const GridOperand<Index>& operand) {
    const int split = site.in_first_row(kCount);
    const auto in_row = [&](Index row) {
      return load_one<T>(operand.data + site.shape.row_offset(operand, row), operand.dtype);
    };
    const T first =
        operand.access == Access::kConstant ? constant_of<T>(operand) : in_row(site.row);
    return {
        first,
        operand.access != Access::kConstant && split < site.count ? in_row(site.row + 1) : first,
        split};
  }

  static ELEMWISE_INLINE RowValues<float> inverse(RowValues<float> x) {
    return {1 / x.first, 1 / x.last, x.split};
  }

  static ELEMWISE_INLINE float largest(RowValues<float> x) {
    return greater(magnitude(x.first), magnitude(x.last));
  }
};

template <int kCount>
struct ElementParameters {
  template <class T, class Index>
  static ELEMWISE_INLINE Values<T, kCount> load(const Site<Index>& site,
                                                const GridOperand<Index>& operand) {
    if (operand.access != Access::kConstant)
      return Fetched<kAnySize, kCount>::at(site, operand).template values<T>(operand);
    return Values<T, kCount>::of([&](int) { return constant_of<T>(operand); });
  }

  static ELEMWISE_INLINE Values<float, kCount> inverse(const Values<float, kCount>& x) {
    return Values<float, kCount>::of([&](int i) { return 1 / x[i]; });
  }

  static ELEMWISE_INLINE float largest(const Values<float, kCount>& x) {
    float result = 0;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) result = greater(result, magnitude(x[i]));
    return result;
  }
};

}  // namespace elemwise::cuda
