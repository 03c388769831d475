// Reductions. A sum is always pairwise: it adds neighbouring positions, then neighbouring pairs,
// and so on, with zeros past the row's end. Each aligned stretch whose length is a power of two is
// then a subtree, so the bits do not depend on how a row is divided among threads, blocks and
// launches.
#pragma once

#include "cuda/kernels/runs.h"
#include "cuda/kernels/tiling.h"
#include "math/formulas.h"

namespace elemwise::cuda {

namespace reducer {

struct sum_op : formula::add_op {
  template <class T>
  static ELEMWISE_INLINE T neutral() {
    return 0;
  }
};

template <bool kIsLeast>
struct Extreme {
  template <class T>
  static ELEMWISE_INLINE T apply(T a, T b) {
#if __CUDA_ARCH__ >= 800
    if constexpr (kIsFloat32<T>) {
      if constexpr (kIsLeast) asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      if constexpr (!kIsLeast) asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
      return a;
    }
#endif
    return kIsLeast ? minimum(a, b) : maximum(a, b);
  }

  // Gives the extreme of some halves, which it takes two at a time.
  template <class Half, int kCount>
  static ELEMWISE_INLINE float of_halves(const Packed<Half, kCount>& run) {
    Packed<Half, 2> best{run.words[0]};
    ELEMWISE_UNROLLED
    for (int i = 1; i < kCount / 2; ++i) {
      uint32_t &a = best.words[0], b = run.words[i];
      if constexpr (kIsSame<Half, Float16>) {
        if constexpr (kIsLeast) asm("min.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        if constexpr (!kIsLeast) asm("max.NaN.f16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      } else {
        if constexpr (kIsLeast) asm("min.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
        if constexpr (!kIsLeast) asm("max.NaN.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
      }
    }
    return apply(computed(best[0]), computed(best[1]));
  }

  template <class T>
  static ELEMWISE_INLINE T neutral() {
    if constexpr (kIsFloat<T>) {
      return kIsLeast ? infinity<T>() : -infinity<T>();
    } else {
      return T((uint64_t{1} << 63) - kIsLeast);
    }
  }
};

using amax_op = Extreme<false>;
using amin_op = Extreme<true>;

struct pack_op {
  static ELEMWISE_INLINE uint8_t apply(uint8_t a, uint8_t b) { return (a & 15) | b << 4; }
};

}  // namespace reducer

template <class Reducer, int kCount, class T>
ELEMWISE_INLINE T pairwise(const T* terms) {
  if constexpr (kCount == 1) {
    return terms[0];
  } else {
    constexpr int kFirst = power_of_two_from(kCount) / 2;
    return Reducer::apply(pairwise<Reducer, kFirst>(terms),
                          pairwise<Reducer, kCount - kFirst>(terms + kFirst));
  }
}

// Every lane gets the same bits, since each step is commutative. A whole warp must call it.
template <class Reducer, int kLanes, class T>
ELEMWISE_INLINE T across_lanes(T x, int first_distance = 1) {
  ELEMWISE_UNROLLED
  for (int distance = first_distance; distance < kLanes; distance *= 2)
    x = Reducer::apply(x, T(__shfl_xor_sync(~0u, x, distance)));
  return x;
}

// A sum of -0 alone would otherwise be 0 only if some thread had met the row's end.
template <class Reducer, class T>
ELEMWISE_INLINE T finished(T total) {
  return kIsSame<Reducer, reducer::sum_op> ? total + 0 : total;
}

// Gives the result of each span of `kSpan` positions.
template <class Reducer, class T, int kRun, int kSpan, class Run>
ELEMWISE_INLINE auto reduce_spans(const Run& run) {
  constexpr int kOwn = kSpan < kRun ? kSpan : kRun;
  T terms[kRun];
  ELEMWISE_UNROLLED
  for (int i = 0; i < kRun; ++i) terms[i] = converted<T>(element<kRun>(run, i));
  Values<T, kRun / kOwn> result;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kRun / kOwn; ++i) {
    const T own = pairwise<Reducer, kOwn>(terms + i * kOwn);
    result.at[i] = finished<Reducer>(across_lanes<Reducer, kSpan / kRun>(own));
  }
  return result;
}

// One reduction over a whole row.
template <class Reducer, class T, class Thread>
class Total {
  static constexpr Tiling kTiling = Thread::kTiling;
  static constexpr int kRun = kTiling.run, kRuns = kTiling.runs, kLanes = kTiling.lanes,
                       kSlots = kTiling.slots, kNeighbours = kWarp / kLanes;
  static constexpr bool kSums = kIsSame<Reducer, reducer::sum_op>;

 public:
  // Shared memory for the results of the warps.
  using Slots = T[kSlots][kNeighbours];

  // Takes the terms of the thread's run `k`.
  template <class Run>
  ELEMWISE_INLINE void take(int k, typename Thread::Site site, const Run& run) {
    using Term = typename Run::Element;
    T own;
    if constexpr (__CUDA_ARCH__ >= 800 && !kSums && kIsFloat32<T> && kIsHalf<Term> &&
                  kIsSame<Run, Packed<Term, kRun>> && !kTiling.is_ragged) {
      own = Reducer::of_halves(run);
    } else {
      T terms[kRun];
      ELEMWISE_UNROLLED
      for (int i = 0; i < kRun; ++i) terms[i] = converted<T>(element<kRun>(run, i));
      if (kTiling.is_ragged && ELEMWISE_UNLIKELY(site.count < kRun)) {
        keep_branch();
        ELEMWISE_UNROLLED
        for (int i = 0; i < kRun; ++i) terms[i] = site.has(i) ? terms[i] : neutral();
      }
      own = pairwise<Reducer, kRun>(terms);
    }
    of_runs_[k] = site.has(0) ? own : neutral();
  }

  // Gives the result of the runs that the group's lanes in this warp have taken.
  ELEMWISE_INLINE Values<T, 1> of_warp(const Thread& thread) const {
    if constexpr (!kSums || !kIsFloat<T>) {  // any order will do
      return {across_lanes<Reducer, kLanes>(pairwise<Reducer, kRuns>(of_runs_))};
    } else {
      // The runs of one number lie side by side in the lanes, and must be added first. Two lanes
      // divide that work: one adds their even runs, and the other their odd ones.
      constexpr int kPadded = power_of_two_from(kRuns),
                    kShared = kPadded < kLanes ? kPadded : kLanes;
      T sums[kPadded];
      ELEMWISE_UNROLLED
      for (int k = 0; k < kPadded; ++k) sums[k] = k < kRuns ? of_runs_[k] : 0;
      ELEMWISE_UNROLLED
      for (int distance = 1; distance < kShared; distance *= 2) {
        const bool is_odd = thread.lane & distance;
        ELEMWISE_UNROLLED
        for (int k = 0; k < kPadded / 2; ++k) {
          if (k >= kPadded / distance / 2) continue;
          const T even = sums[2 * k], odd = sums[2 * k + 1];
          sums[k] = (is_odd ? odd : even) + __shfl_xor_sync(~0u, is_odd ? even : odd, distance);
        }
      }
      // The low bits of a lane's number are now those of its run's.
      ELEMWISE_UNROLLED
      for (int k = 0; k < kPadded / kShared; ++k)
        sums[k] = across_lanes<Reducer, kShared>(across_lanes<Reducer, kLanes>(sums[k], kShared));
      return {finished<Reducer>(pairwise<Reducer, kPadded / kShared>(sums))};
    }
  }

  static ELEMWISE_INLINE void share(const Thread& thread, Values<T, 1> of_warp, Slots& slots) {
    if (thread.lane == 0) slots[thread.slot][thread.neighbour] = of_warp[0];
  }

  // Gives the result of all that was shared before the last barrier.
  static ELEMWISE_INLINE Values<T, 1> of_block(const Thread& thread, const Slots& slots) {
    constexpr int kReaders = kSlots < kLanes ? kSlots : kLanes, kEach = kSlots / kReaders;
    T terms[kEach];
    ELEMWISE_UNROLLED
    for (int i = 0; i < kEach; ++i) {
      const int slot = thread.lane % kReaders * kEach + i;
      // Reading some slot in any case needs no branch, so that reductions can overlap.
      const bool is_filled = slot < thread.given.filled_slots;
      const T shared = slots[is_filled ? slot : 0][thread.neighbour];
      terms[i] = is_filled ? shared : neutral();
    }
    return {across_lanes<Reducer, kReaders>(pairwise<Reducer, kEach>(terms))};
  }

 private:
  static ELEMWISE_INLINE T neutral() { return Reducer::template neutral<T>(); }

  T of_runs_[kRuns];
};

// Adds a run to the sums of its columns.
template <class T, int kRun, class Site, class Run>
ELEMWISE_INLINE void add_to_columns(Values<T, kRun>& sums, Site site, const Run& run) {
  ELEMWISE_UNROLLED
  for (int i = 0; i < kRun; ++i) {
    if (site.count != 0) sums.at[i] = add(sums[i], converted<T>(element<kRun>(run, i)));
  }
}

}  // namespace elemwise::cuda
