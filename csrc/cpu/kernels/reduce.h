// Reduces short rows. The element at position i goes to partial result i % 32, and these are then
// folded in halves. That order is the same for every width of register.
#pragma once

#include "cpu/kernels/read.h"
#include "math/arithmetic.h"

namespace elemwise::ELEMWISE_TARGET {

template <cpu::Reducer kReducer, DType kDType, class T>
struct RowReducer {
  using V = Vec<T>;
  static constexpr int kPartials = 32, kRegisters = kPartials / kLanes<V>, kSize = size_of(kDType);
  static constexpr bool kSums = kReducer <= cpu::kSumOfSquares;

  template <class X>
  static ELEMWISE_INLINE X combined(X a, X b) {
    if constexpr (kSums) {
      return add(a, b);
    } else {
      return kReducer == cpu::kLeast ? lesser(a, b) : greater(a, b);
    }
  }

  static ELEMWISE_INLINE V term(const char* from, int part, V offset) {
    V x;
    if constexpr (kIsFloat32<V>) {
      x = load_as_float32<kDType>(from, part);
    } else {
      x = load<V>(from + part * sizeof(V));
    }
    if constexpr (kSums) x = sub(x, offset);
    return kReducer == cpu::kSumOfSquares       ? mul(x, x)
           : kReducer == cpu::kLargestMagnitude ? abs(x)
                                                : x;
  }

  static ELEMWISE_INLINE const char* copy_of(const char* from, int64_t count, char* to) {
    return static_cast<const char*>(memcpy(to, from, count * kSize));
  }

  template <int kDistance>
  struct Across {
    static constexpr int source(size_t lane) { return lane ^ kDistance; }
  };

  template <int kDistance = kLanes<V> / 2>
  static ELEMWISE_INLINE T folded(V x) {
    if constexpr (kDistance == 0) {
      return x[0];
    } else {
      return folded<kDistance / 2>(combined(x, shuffle<Across<kDistance>>(x, x)));
    }
  }

  static void run(char* totals, View in, View offsets, int64_t rows, int64_t cols) {
    const int64_t whole = cols / kPartials * kPartials;
    char tail[kPartials * kSize] = {};
    T positions[kPartials];
    for (int i = 0; i < kPartials; ++i) positions[i] = T(i);
    for (int64_t row = 0; row < rows; ++row, in.data += in.row_stride, totals += sizeof(T)) {
      const V offset =
          splat<V>(offsets.data ? load<T>(offsets.data + row * offsets.row_stride) : 0);
      // Zeros leave a sum as it is, and repeats of an element an extreme.
      const V neutral =
          kSums ? V{} : splat<V>(term(whole ? in.data : copy_of(in.data, 1, tail), 0, offset)[0]);
      V partials[kRegisters];
      decltype(V{} == 0) has_nan{};
      const auto take = [&](int i, V x) ELEMWISE_LAMBDA {
        if constexpr (!kSums && kIsFloat<V>) has_nan |= x != x;
        partials[i] = combined(partials[i], x);
      };
      ELEMWISE_UNROLL
      for (int i = 0; i < kRegisters; ++i) partials[i] = neutral;
      for (int64_t col = 0; col < whole; col += kPartials) {
        ELEMWISE_UNROLL
        for (int i = 0; i < kRegisters; ++i) take(i, term(in.data + col * kSize, i, offset));
      }
      if (whole != cols) {
        copy_of(in.data + whole * kSize, cols - whole, tail);
        ELEMWISE_UNROLL
        for (int i = 0; i < kRegisters; ++i)
          take(i, load<V>(positions + i * kLanes<V>) < T(cols - whole) ? term(tail, i, offset)
                                                                       : neutral);
      }
      ELEMWISE_UNROLL
      for (int distance = kRegisters / 2; distance != 0; distance /= 2) {
        ELEMWISE_UNROLL
        for (int i = 0; i < distance; ++i)
          partials[i] = combined(partials[i], partials[i + distance]);
      }
      T total = folded(partials[0]);
      if constexpr (!kSums && kIsFloat<V>) total = any(has_nan) ? not_a_number<T>() : total;
      store(totals, total);
    }
  }
};

template <cpu::Reducer kReducer>
constexpr void add_reduce_kernels(cpu::KernelSet& set) {
  cpu::ReduceKernel* const kernels = set.reduce[kReducer];
  kernels[int(DType::kFloat16)] = RowReducer<kReducer, DType::kFloat16, float>::run;
  kernels[int(DType::kBFloat16)] = RowReducer<kReducer, DType::kBFloat16, float>::run;
  kernels[int(DType::kFloat32)] = RowReducer<kReducer, DType::kFloat32, float>::run;
  kernels[int(DType::kFloat64)] = RowReducer<kReducer, DType::kFloat64, double>::run;
  kernels[int(DType::kInt64)] = RowReducer<kReducer, DType::kInt64, int64_t>::run;
}

}  // namespace elemwise::ELEMWISE_TARGET
