// The ops of ir/scan.h, for values of the compute type `T`. Each has a `State`, which stands for
// some consecutive positions: `of` gives that of one, and `apply` joins two, with the earlier one
// first.
#pragma once

#include "cuda/kernels/reduce.h"

namespace elemwise::cuda::scans {

template <class Reducer, class T>
struct Reducing : Reducer {
  using State = T;

  static ELEMWISE_INLINE T neutral() { return Reducer::template neutral<T>(); }
  static ELEMWISE_INLINE T of(T term) { return term; }
  static ELEMWISE_INLINE T value(T state) { return state; }
};

template <class T>
using Sum = Reducing<reducer::sum_op, T>;
template <class T>
using Maximum = Reducing<reducer::amax_op, T>;
template <class T>
using Minimum = Reducing<reducer::amin_op, T>;

// Floats are multiplied in float64, as PyTorch does on the CPU. In float32, a stretch of a row
// could overflow where no product from the row's start does.
template <class T>
struct Product : formula::mul_op {
  using State = Conditional<kIsFloat<T>, double, T>;

  static ELEMWISE_INLINE State neutral() { return 1; }
  static ELEMWISE_INLINE State of(T term) { return term; }
  static ELEMWISE_INLINE T value(State state) { return T(state); }
};

template <class T>
struct LogSumExp {
  // The greatest term, and the sum of e to the power of each term less that one.
  struct State {
    T high, sum;
  };

  static ELEMWISE_INLINE State neutral() { return {-infinity<T>(), 0}; }
  static ELEMWISE_INLINE State of(T term) { return {term, 1}; }

  static ELEMWISE_INLINE State apply(State a, State b) {
    // Equal infinities have no difference.
    const T scale = exp_up_to_zero(a.high == b.high ? T(0) : -::fabs(a.high - b.high));
    const bool rises = a.high < b.high;
    return {reducer::amax_op::apply(a.high, b.high),
            mul_add(rises ? a.sum : b.sum, scale, rises ? b.sum : a.sum)};
  }

  // The sum is at least 1, unless `high` is NaN.
  static ELEMWISE_INLINE T value(State state) {
    return state.high + LogReduction<T>(state.sum).log();
  }
};

template <class T>
struct Recurrence {
  // The function from h to term + factor * h.
  struct State {
    T factor, term;
  };

  static ELEMWISE_INLINE State neutral() { return {0, 0}; }
  static ELEMWISE_INLINE State of(T term, T factor) { return {factor, term}; }

  static ELEMWISE_INLINE State apply(State a, State b) {
    return {a.factor == 0 || b.factor == 0 ? 0 : a.factor * b.factor,
            b.factor == 0 ? b.term : mul_add(b.factor, a.term, b.term)};
  }

  static ELEMWISE_INLINE T value(State state) { return state.term; }
};

}  // namespace elemwise::cuda::scans
