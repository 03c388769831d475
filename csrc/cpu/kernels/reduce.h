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
  static constexpr bool kSums = cpu::adds_up(kReducer),
                        kMultiplies = kReducer == cpu::kSumOfProducts;
  static constexpr int kResults = 1 + (kReducer == cpu::kMoments);
  // The bits of magnitudes are in their order, with NaN last.
  static constexpr bool kComparesBits = kReducer == cpu::kLargestMagnitude && kIsFloat<V>;
  static constexpr bool kMayLoseNaN = !kSums && !kComparesBits && kIsFloat<V>;

  using Limits = std::numeric_limits<T>;
  static constexpr T kBeyondAll = kReducer == cpu::kLeast
                                      ? (kIsFloat<V> ? Limits::infinity() : Limits::max())
                                      : (kIsFloat<V> ? -Limits::infinity() : Limits::min());

  static ELEMWISE_INLINE V combined(V a, V b) {
    if constexpr (kSums) {
      return add(a, b);
    } else if constexpr (kComparesBits) {
      return V(greater(Signed<V>(a), Signed<V>(b)));
    } else {
      return kReducer == cpu::kLeast ? lesser(a, b) : greater(a, b);
    }
  }

  // Some elements of a row, and what they are combined with.
  struct Stretch {
    const char *terms, *factors;
    V offset;

    ELEMWISE_INLINE Stretch from(int64_t col) const {
      return {terms + col * kSize, kMultiplies ? factors + col * sizeof(T) : nullptr, offset};
    }

    ELEMWISE_INLINE V term(int part, int result = 0) const {
      V x;
      if constexpr (kIsFloat32<V>) {
        x = load_as_float32<kDType>(terms, part);
      } else {
        x = load<V>(terms + part * sizeof(V));
      }
      if constexpr (kMultiplies) return mul(x, load<V>(factors + part * sizeof(V)));
      if constexpr (kSums) x = sub(x, offset);
      return kReducer == cpu::kSumOfSquares || result == 1 ? mul(x, x)
             : kReducer == cpu::kLargestMagnitude          ? abs(x)
                                                           : x;
    }
  };

  // Room for the end of a row that does not fill its last register.
  struct Tail {
    char terms[kPartials * kSize] = {}, factors[kMultiplies ? kPartials * sizeof(T) : 1] = {};

    ELEMWISE_INLINE Stretch copy_of(const Stretch& end, int64_t count) {
      memcpy(terms, end.terms, count * kSize);
      if constexpr (kMultiplies) memcpy(factors, end.factors, count * sizeof(T));
      return {terms, factors, end.offset};
    }
  };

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

  // The partial results of a row, folded down to one register for each result.
  static ELEMWISE_INLINE void fold_row(const Stretch& row, int64_t cols, Tail& tail,
                                       V (*folds)[kLanes<V>], int64_t position) {
    if (kComparesBits && cols <= kPartials && cols % kLanes<V> == 0) {  // a block of a format
      V largest = row.term(0);
      ELEMWISE_UNROLL
      for (int i = 1; i < kRegisters; ++i)
        if (i * kLanes<V> < cols) largest = combined(largest, row.term(i));
      folds[0][position] = largest;
      return;
    }
    const int64_t whole = cols / kPartials * kPartials, rest = cols - whole;
    const Stretch last =
        rest % kLanes<V> == 0 ? row.from(whole) : tail.copy_of(row.from(whole), rest);
    const V neutral = kSums || kComparesBits ? V{} : splat<V>(kBeyondAll);
    V partials[kResults][kRegisters];
    decltype(V{} == 0) has_nan{};
    const auto take = [&](auto term) ELEMWISE_LAMBDA {
      ELEMWISE_UNROLL
      for (int k = 0; k < kRegisters * kResults; ++k) {
        const int i = k / kResults, result = k % kResults;
        const V x = term(i, result);
        if constexpr (kMayLoseNaN) has_nan |= x != x;
        partials[result][i] = combined(partials[result][i], x);
      }
    };
    ELEMWISE_UNROLL
    for (int k = 0; k < kRegisters * kResults; ++k) partials[k % kResults][k / kResults] = neutral;
    for (int64_t col = 0; col < whole; col += kPartials)
      take([&](int i, int result) ELEMWISE_LAMBDA { return row.from(col).term(i, result); });
    if (rest != 0) {
      take([&](int i, int result) ELEMWISE_LAMBDA {
        const int64_t left = rest - i * kLanes<V>;
        if (left <= 0) return neutral;
        const V x = last.term(i, result);
        return left >= kLanes<V> ? x : (lane_numbers<V>() < T(left) ? x : neutral);
      });
    }
    ELEMWISE_UNROLL
    for (int result = 0; result < kResults; ++result) {
      V* const own = partials[result];
      ELEMWISE_UNROLL
      for (int distance = kRegisters / 2; distance != 0; distance /= 2) {
        ELEMWISE_UNROLL
        for (int i = 0; i < distance; ++i) own[i] = combined(own[i], own[i + distance]);
      }
      folds[result][position] = V(Signed<V>(own[0]) | has_nan);
    }
  }

  static void run(const cpu::ReduceArgs& args) {
    // Copies, since a store through char* could change `args` for all the compiler knows.
    const View terms = args.terms, others = args.others;
    const int64_t rows = args.rows, cols = args.cols;
    Tail tail;
    V folds[kResults][kLanes<V>] = {};
    for (int64_t first = 0; first < rows; first += kLanes<V>) {
      const int64_t count = std::min<int64_t>(rows - first, kLanes<V>);
      ELEMWISE_PRAGMA(GCC unroll 1)
      for (int64_t row = first; row < first + count; ++row) {
        const char* const other = others.data ? others.data + row * others.row_stride : nullptr;
        const T offset = kSums && !kMultiplies && other ? load<T>(other) : 0;
        fold_row({terms.data + row * terms.row_stride, other, splat<V>(offset)}, cols, tail, folds,
                 row - first);
      }
      for (int result = 0; result < kResults; ++result) {
        V totals = folded(folds[result]);
        if constexpr (!kSums && kIsFloat<V>) totals = totals == totals ? totals : not_a_number<V>();
        char* const to = args.totals[result] + first * sizeof(T);
        count == kLanes<V> ? store(to, totals) : void(memcpy(to, &totals, count * sizeof(T)));
      }
    }
  }
};

// Makes one byte of the low 4 bits of each two.
inline void pack_kernel(const cpu::ReduceArgs& args) {
  char* const totals = args.totals[0];
  const int64_t rows = args.rows;
  View in = args.terms;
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
