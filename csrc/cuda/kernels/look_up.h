// Gathers and scatter-adds; see ir/look_up.h. All positions lie in one row, and an index is the
// number of a row of the table.
#pragma once

#include "cuda/kernels/memory.h"

namespace elemwise::cuda {

// The indices of a thread's runs.
template <class Kernel, class Integer>
class Indices {
  using Own = Thread<Kernel>;
  using Site = typename Own::Site;
  using Run = decltype(load<2, Integer>(*static_cast<const Own*>(nullptr), Site{}));

 public:
  static constexpr int kRun = Own::kRun, kRuns = Own::kTiling.runs;
  // Whether all positions of a run have one index.
  static constexpr bool kIsShared = Run::kCount == 1;

  ELEMWISE_INLINE explicit Indices(const Own& thread) : thread_(thread) {
    ELEMWISE_UNROLLED
    for (int k = 0; k < kRuns; ++k) runs_[k] = load<2, Integer>(thread, thread.site(0, k));
  }

  ELEMWISE_INLINE bool are_in_range() const {
    bool are = true;
    ELEMWISE_UNROLLED
    for (int k = 0; k < kRuns; ++k) {
      ELEMWISE_UNROLLED
      for (int i = 0; i < Run::kCount; ++i) {
        are &= (uint64_t(runs_[k][i]) < uint64_t(thread_.given.choices)) |
               !thread_.site(0, k).has(i * kRun / Run::kCount);
      }
    }
    return are;
  }

  // Gives the table's elements for run `k`, in the row that the index at its position `i` chooses.
  template <int kTable, class T>
  ELEMWISE_INLINE Elements<kTable, T, Own> chosen(int k, int i) const {
    Site site = thread_.site(0, k);
    site.row = element<kRun>(runs_[k], i);
    return {thread_, site};
  }

  template <int kTable, class T>
  ELEMWISE_INLINE Raw<T>* address(int k, int i) const {
    return chosen<kTable, T>(k, i).address(i / Kernel::kForms[kTable].unit);
  }

 private:
  const Own& thread_;
  Run runs_[kRuns];
};

// These two give false, and touch nothing, if one of the thread's indices is out of range.
template <class Kernel, class T, class, class Integer>
ELEMWISE_INLINE bool gather(const Parameters<Kernel>& given) {
  using Given = Indices<Kernel, Integer>;
  constexpr int kRun = Given::kRun, kRuns = Given::kRuns;
  const Thread<Kernel> t(given, blockIdx.x);
  const Given indices(t);
  if (!indices.are_in_range()) return false;
  const auto look_up = [&](int k) {
    if constexpr (Given::kIsShared) {
      return load<1, T>(t, indices.template chosen<1, T>(k, 0).site);
    } else {
      Loaded<T, kRun> run;
      ELEMWISE_UNROLLED
      for (int i = 0; i < kRun; ++i)
        run.at[i] = t.site(0, k).has(i) ? *indices.template address<1, T>(k, i) : 0;
      return run;
    }
  };
  decltype(look_up(0)) runs[kRuns];
  ELEMWISE_UNROLLED
  for (int k = 0; k < kRuns; ++k) runs[k] = look_up(k);
  ELEMWISE_UNROLLED
  for (int k = 0; k < kRuns; ++k) store<0>(t, t.site(0, k), runs[k]);
  return true;
}

ELEMWISE_INLINE void add_atomically(void* to, float x) {
  asm volatile("red.global.add.f32 [%0], %1;" ::"l"(to), "f"(x) : "memory");
}

ELEMWISE_INLINE void add_atomically(void* to, double x) {
  asm volatile("red.global.add.f64 [%0], %1;" ::"l"(to), "d"(x) : "memory");
}

template <class Kernel, class T, class Term, class Integer>
ELEMWISE_INLINE bool scatter_add(const Parameters<Kernel>& given) {
  using Given = Indices<Kernel, Integer>;
  constexpr int kRun = Given::kRun, kRuns = Given::kRuns;
  constexpr Form kTable = Kernel::kForms[0];
  constexpr bool kAddsPackets = __CUDA_ARCH__ >= 900 && Given::kIsShared && kRun == 4 &&
                                kTable.packet == 4 && !kTable.is_reversed();
  const Thread<Kernel> t(given, blockIdx.x);
  const Given indices(t);
  decltype(load<1, Term>(t, t.site(0, 0))) terms[kRuns];
  ELEMWISE_UNROLLED
  for (int k = 0; k < kRuns; ++k) terms[k] = load<1, Term>(t, t.site(0, k));
  if (!indices.are_in_range()) return false;
  ELEMWISE_UNROLLED
  for (int k = 0; k < kRuns; ++k) {
    const auto term = [&](int i) { return converted<T>(element<kRun>(terms[k], i)); };
    ELEMWISE_UNROLLED
    for (int i = 0; i < (kAddsPackets ? 1 : kRun); ++i) {
      if (!t.site(0, k).has(i)) continue;
      void* const to = indices.template address<0, T>(k, i);
      if constexpr (kAddsPackets) {
        asm volatile("red.global.add.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(to), "f"(term(0)),
                     "f"(term(1)), "f"(term(2)), "f"(term(3))
                     : "memory");
      } else {
        add_atomically(to, term(i));
      }
    }
  }
  return true;
}

}  // namespace elemwise::cuda
