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
  // The bits of magnitudes are in their order, with NaN last.
  static constexpr bool kComparesBits = kReducer == cpu::kLargestMagnitude && kIsFloat<V>;
  static constexpr bool kMayLoseNaN = !kSums && !kComparesBits && kIsFloat<V>;

  static ELEMWISE_INLINE V combined(V a, V b) {
    if constexpr (kSums) {
      return add(a, b);
    } else if constexpr (kComparesBits) {
      return V(greater(Signed<V>(a), Signed<V>(b)));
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

  // Of each two lanes that lie `kDistance` apart, the lower or the upper: from the first vector in
  // the lower's place, and from the second in the upper's.
  template <int kDistance, bool kUpper>
  struct Paired {
    static constexpr int source(size_t lane) {
      return (lane & kDistance ? kLanes<V> : 0) + (kUpper ? lane | kDistance : lane & ~kDistance);
    }
  };

  // Folds the lanes of as many registers as one has lanes. Lane i gets the result of register i.
  template <int kDistance = 1>
  static ELEMWISE_INLINE V folded(const V* rows) {
    if constexpr (kDistance == kLanes<V>) {
      return *rows;
    } else {
      const V a = folded<2 * kDistance>(rows), b = folded<2 * kDistance>(rows + kDistance);
      const V lower = shuffle<Paired<kDistance, false>>(a, b),
              result = combined(lower, shuffle<Paired<kDistance, true>>(a, b));
      return kMayLoseNaN ? V(Signed<V>(result) | (lower != lower)) : result;
    }
  }

  // The partial results of a row, folded down to one register.
  static ELEMWISE_INLINE V partials_of(const char* row, V offset, int64_t cols, char* tail) {
    if (kComparesBits && cols <= kPartials && cols % kLanes<V> == 0) {  // a block of a format
      V largest = term(row, 0, offset);
      ELEMWISE_UNROLL
      for (int i = 1; i < kRegisters; ++i)
        if (i * kLanes<V> < cols) largest = combined(largest, term(row, i, offset));
      return largest;
    }
    const int64_t whole = cols / kPartials * kPartials, rest = cols - whole;
    const char* const last =
        rest % kLanes<V> == 0 ? row + whole * kSize : copy_of(row + whole * kSize, rest, tail);
    // Zeros leave a sum as it is, and repeats of an element an extreme.
    const V neutral =
        kSums || kComparesBits ? V{} : splat<V>(term(whole ? row : last, 0, offset)[0]);
    V partials[kRegisters];
    decltype(V{} == 0) has_nan{};
    const auto take = [&](int i, V x) ELEMWISE_LAMBDA {
      if constexpr (kMayLoseNaN) has_nan |= x != x;
      partials[i] = combined(partials[i], x);
    };
    ELEMWISE_UNROLL
    for (int i = 0; i < kRegisters; ++i) partials[i] = neutral;
    for (int64_t col = 0; col < whole; col += kPartials) {
      ELEMWISE_UNROLL
      for (int i = 0; i < kRegisters; ++i) take(i, term(row + col * kSize, i, offset));
    }
    if (rest != 0) {
      ELEMWISE_UNROLL
      for (int i = 0; i < kRegisters; ++i) {
        const int64_t left = rest - i * kLanes<V>;
        take(i, left >= kLanes<V> ? term(last, i, offset)
                : left <= 0 ? neutral
                            : (lane_numbers<V>() < T(left) ? term(last, i, offset) : neutral));
      }
    }
    ELEMWISE_UNROLL
    for (int distance = kRegisters / 2; distance != 0; distance /= 2) {
      ELEMWISE_UNROLL
      for (int i = 0; i < distance; ++i)
        partials[i] = combined(partials[i], partials[i + distance]);
    }
    return V(Signed<V>(partials[0]) | has_nan);
  }

  static void run(char* totals, View in, View offsets, int64_t rows, int64_t cols) {
    char tail[kPartials * kSize] = {};
    V partials[kLanes<V>] = {};
    for (int64_t first = 0; first < rows; first += kLanes<V>, totals += sizeof(V)) {
      const int64_t count = std::min<int64_t>(rows - first, kLanes<V>);
      ELEMWISE_PRAGMA(GCC unroll 1)
      for (int64_t row = first; row < first + count; ++row) {
        const T offset =
            kSums && offsets.data ? load<T>(offsets.data + row * offsets.row_stride) : 0;
        partials[row - first] =
            partials_of(in.data + row * in.row_stride, splat<V>(offset), cols, tail);
      }
      V results = folded(partials);
      if constexpr (!kSums && kIsFloat<V>)
        results = results == results ? results : not_a_number<V>();
      count == kLanes<V> ? store(totals, results)
                         : void(memcpy(totals, &results, count * sizeof(T)));
    }
  }
};

// Makes one byte of the low 4 bits of each two.
inline void pack_kernel(char* totals, View in, View, int64_t rows, int64_t) {
  if (in.row_stride != 2 || rows < kVectorBytes) {
    for (int64_t row = 0; row < rows; ++row, in.data += in.row_stride)
      totals[row] = char((in.data[0] & 15) | (in.data[1] & 15) << 4);
    return;
  }
  for_each_block(rows, kVectorBytes, [&](int64_t start) ELEMWISE_LAMBDA {
    const auto packed = [&](int half) ELEMWISE_LAMBDA {
      const auto pairs = load<Vec<uint16_t>>(in.data + 2 * start + half * kVectorBytes);
      return I16((pairs & 0xf) << 8 | (pairs & 0xf00) << 4) >> 8;
    };
    store(totals + start, narrow<int8_t>(packed(0), packed(1)));
  });
}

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
