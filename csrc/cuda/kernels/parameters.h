// Loading scales, as float32, and zero points, as int64, in either of two ways.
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
ELEMWISE_INLINE T load_parameter(const GridOperand<Index>& operand, Index offset) {
  if constexpr (kIsFloat<T>) {
    return load_one<T>(operand.data + offset, operand.dtype);
  } else {
    return load_integer(operand.data + offset, operand.dtype);
  }
}

// Every parameter is a constant or repeated.
template <int kCount>
struct RowParameters {
  template <class T, class Index>
  static ELEMWISE_INLINE RowValues<T> load(const Site<Index>& site,
                                           const GridOperand<Index>& operand) {
    RowValues<T> values{constant_of<T>(operand), constant_of<T>(operand),
                        site.in_first_row(kCount)};
    if (operand.access == Access::kConstant) return values;
    ELEMWISE_ROLLED
    for (int row = 0; row <= (values.split < site.count); ++row) {
      values.last = load_parameter<T>(operand, site.shape.row_offset(operand, site.row + row));
      if (row == 0) values.first = values.last;
    }
    return values;
  }

  template <class To, class T, class Function>
  static ELEMWISE_INLINE RowValues<To> map(const RowValues<T>& x, Function function) {
    return {function(x.first), function(x.last), x.split};
  }

  template <class T, class Test>
  static ELEMWISE_INLINE bool all(const RowValues<T>& x, Test test) {
    return test(x.first) & test(x.last);
  }
};

template <int kCount>
struct ElementParameters {
  template <class T, class Index>
  static ELEMWISE_INLINE Values<T, kCount> load(const Site<Index>& site,
                                                const GridOperand<Index>& operand) {
    if (operand.access == Access::kConstant)
      return Values<T, kCount>::of([&](int) { return constant_of<T>(operand); });
    const Chunk<8, kCount> held = load_any_chunk(site, operand);
    return with_size<kAnySize>(operand.dtype, [&](auto size) {
      constexpr int kSize = decltype(size)::value;
      const auto chunk = Chunk<kSize, kCount>::from_words(held);
      if constexpr (kIsFloat<T>) {
        return decode<T, kCount>(chunk, operand.dtype);
      } else {
        return Values<T, kCount>::of(
            [&](int i) { return integer_of<kSize>(chunk.get(i), operand.dtype); });
      }
    });
  }

  template <class To, class T, class Function>
  static ELEMWISE_INLINE Values<To, kCount> map(const Values<T, kCount>& x, Function function) {
    return Values<To, kCount>::of([&](int i) { return function(x[i]); });
  }

  template <class T, class Test>
  static ELEMWISE_INLINE bool all(const Values<T, kCount>& x, Test test) {
    bool result = true;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) result &= test(x[i]);
    return result;
  }
};

}  // namespace elemwise::cuda
