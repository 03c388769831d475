// Scans. The positions before one are cut into stretches, one for each bit that is set in their
// number, with the longest first. Each stretch is reduced pairwise, and their totals are joined
// from the left into the position's *prefix*. Its result is its prefix joined with its own term.
// Each aligned stretch whose length is a power of two is then a subtree, as in reduce.h, so the
// bits do not depend on how a row is divided among threads and blocks.
//
// A block holds one part of each of its rows, which have a *slot* each.
#pragma once

#include "cuda/kernels/memory.h"
#include "cuda/kernels/scan_ops.h"

namespace elemwise::cuda {

// Gives the prefixes of some neighbouring stretches from their totals, and from the first prefix.
template <class Op, int kCount, class State>
ELEMWISE_INLINE void find_prefixes(const State* totals, State first, State* prefixes) {
  if constexpr (kCount == 1) {
    prefixes[0] = first;
  } else {
    constexpr int kFirst = power_of_two_from(kCount) / 2;
    find_prefixes<Op, kFirst>(totals, first, prefixes);
    find_prefixes<Op, kCount - kFirst>(
        totals + kFirst, Op::apply(first, pairwise<Op, kFirst>(totals)), prefixes + kFirst);
  }
}

// Divides some items among the threads of a block. An item always goes to the same thread.
template <int kItems, int kThreads, class Visit>
ELEMWISE_INLINE void for_each_item(Visit visit) {
  ELEMWISE_UNROLLED
  for (unsigned first = 0; first < kItems; first += kThreads) {
    if (first + kThreads <= kItems || first + threadIdx.x < kItems) visit(first + threadIdx.x);
  }
}

// Shared memory in which the totals of `kCount` stretches of each slot become their prefixes.
template <class Op, int kSlots, int kCount, int kThreads>
struct Tree {
  using State = typename Op::State;
  static constexpr int kRadix = kCount < 8 ? kCount : 8, kUpper = (kCount + kRadix - 1) / kRadix;

  State nodes[kUpper * kSlots][kRadix | 1];  // an odd length keeps threads in different banks
  Tree<Op, kSlots, kUpper, kThreads> upper;

  ELEMWISE_INLINE State& at(unsigned slot, unsigned index) {
    return nodes[index / kRadix * kSlots + slot][index % kRadix];
  }

  // `finish` must replace the total of each slot's whole part by its prefix.
  template <class Finish>
  ELEMWISE_INLINE void scan(Finish finish) {
    State totals[kRadix];
    __syncthreads();
    for_each_item<kUpper * kSlots, kThreads>([&](unsigned item) {
      read(item, totals);
      upper.at(item % kSlots, item / kSlots) = pairwise<Op, kRadix>(totals);
    });
    upper.scan(finish);
    for_each_item<kUpper * kSlots, kThreads>([&](unsigned item) {
      read(item, totals);
      find_prefixes<Op, kRadix>(totals, upper.at(item % kSlots, item / kSlots), nodes[item]);
    });
    __syncthreads();
  }

  ELEMWISE_INLINE void read(unsigned item, State* totals) const {
    ELEMWISE_UNROLLED
    for (int i = 0; i < kRadix; ++i) {
      const bool exists = kCount % kRadix == 0 || item / kSlots * kRadix + i < kCount;
      totals[i] = exists ? nodes[item][i] : Op::neutral();
    }
  }
};

template <class Op, int kSlots, int kThreads>
struct Tree<Op, kSlots, 1, kThreads> {
  typename Op::State nodes[kSlots];

  ELEMWISE_INLINE typename Op::State& at(unsigned slot, unsigned) { return nodes[slot]; }

  template <class Finish>
  ELEMWISE_INLINE void scan(Finish finish) {
    finish(nodes);
  }
};

// Passes totals from block to block through global memory. The number of a part is read as
// `kDigits` digits of `kBits` bits. A *unit* of digit `i` stands for an aligned stretch of parts.
// Each block publishes the total of the longest such stretch that ends with its own part, and finds
// its prefix from one total for each unit of its digits. It waits only for blocks with lower
// numbers, which start no later. Wider digits mean more loads, and shorter chains of waiting
// blocks.
template <class Op, int kSlots, int kDigits, int kBits, int kThreads>
class LookBack {
  using State = typename Op::State;
  static constexpr unsigned kBase = 1 << kBits;
  // A word holds 32 bits of a state and, above them, a 1. So no fence is needed.
  static constexpr int kWords = sizeof(State) / 4;
  struct Pieces {
    uint32_t at[kWords];
  };

 public:
  using Earlier = State[kDigits][kSlots][kBase - 1];

  // `words` must start as zeros. The blocks of neighbouring parts are `distance` apart.
  ELEMWISE_INLINE LookBack(char* words, unsigned part, unsigned distance, Earlier& earlier)
      : words_(words), part_(part), distance_(distance), earlier_(earlier) {}

  ELEMWISE_INLINE void operator()(State* totals) const {
    // Publishing waits only for the lowest digits that are full, or else all blocks would make a
    // chain.
    int full = 0;
    while (digit(full) == kBase - 1) ++full;
    if (full != 0) fetch(0, full);
    for_each_item<kSlots, kThreads>([&](unsigned slot) {
      State total = totals[slot];
      ELEMWISE_ROLLED
      for (int i = 0; i < full; ++i) total = after<kBase / 2>(earlier_[i][slot], total);
      publish(slot, total);
    });
    fetch(full, kDigits);
    for_each_item<kSlots, kThreads>([&](unsigned slot) {
      State prefix = Op::neutral();
      ELEMWISE_ROLLED
      for (int i = kDigits - 1; i >= 0; --i)
        prefix = joined<kBase / 2>(prefix, earlier_[i][slot], digit(i));
      totals[slot] = prefix;
    });
  }

 private:
  ELEMWISE_INLINE unsigned digit(int i) const { return (uint64_t{part_} >> i * kBits) % kBase; }

  // Gives the pairwise total of `2 * kHalf` units, of which `last` is the last.
  template <int kHalf>
  static ELEMWISE_INLINE State after(const State* units, State last) {
    if constexpr (kHalf > 1) last = after<kHalf / 2>(units + kHalf, last);
    return Op::apply(pairwise<Op, kHalf>(units), last);
  }

  // Joins to a prefix the first `count` units, which are fewer than `2 * kHalf`.
  template <int kHalf>
  static ELEMWISE_INLINE State joined(State prefix, const State* units, unsigned count) {
    if (count & kHalf) prefix = Op::apply(prefix, pairwise<Op, kHalf>(units));
    if constexpr (kHalf > 1) prefix = joined<kHalf / 2>(prefix, units + (count & kHalf), count);
    return prefix;
  }

  ELEMWISE_INLINE char* word(unsigned block, unsigned slot, int i) const {
    return words_ + 8 * ((uint64_t{block} * kWords + i) * kSlots + slot);
  }

  ELEMWISE_INLINE void publish(unsigned slot, State total) const {
    const Pieces pieces = bit_cast<Pieces>(total);
    ELEMWISE_UNROLLED
    for (int i = 0; i < kWords; ++i) {
      asm volatile("st.volatile.global.u64 [%0], %1;" ::"l"(word(blockIdx.x, slot, i)),
                   "l"(uint64_t{1} << 32 | pieces.at[i]));
    }
  }

  // Waits for the totals that the units of some digits stand for.
  ELEMWISE_INLINE void fetch(int first_digit, int end_digit) const {
    constexpr unsigned kEach = kSlots * (kBase - 1);
    ELEMWISE_ROLLED
    for (unsigned item = first_digit * kEach + threadIdx.x; item < end_digit * kEach;
         item += kThreads) {
      const unsigned i = item / kEach, unit = item % kEach / kSlots, slot = item % kSlots;
      if (unit >= digit(i)) continue;
      const unsigned shift = i * kBits,
                     last = (((part_ >> shift) - digit(i) + unit + 1) << shift) - 1,
                     block = blockIdx.x - (part_ - last) * distance_;
      Pieces pieces;
      for (bool is_ready = false; !is_ready;) {
        is_ready = true;
        ELEMWISE_UNROLLED
        for (int j = 0; j < kWords; ++j) {
          uint64_t found;
          asm volatile("ld.volatile.global.u64 %0, [%1];"
                       : "=l"(found)
                       : "l"(word(block, slot, j)));
          pieces.at[j] = found;
          is_ready &= found >> 32 != 0;
        }
      }
      earlier_[i][slot][unit] = bit_cast<State>(pieces);
    }
    __syncthreads();
  }

  char* const words_;
  const unsigned part_, distance_;
  Earlier& earlier_;
};

// Gives all runs that a thread holds of an input, row by row.
template <int kOperand, class T, class Thread>
ELEMWISE_INLINE auto load_all(const Thread& thread) {
  constexpr int kRows = Thread::kTiling.rows, kRuns = Thread::kTiling.runs;
  if constexpr (Thread::template kForm<kOperand>.role == Role::kTransposed) {
    const auto columns = load_columns<kOperand, T>(thread);
    Values<Values<T, Thread::kRun>, kRows> all;
    ELEMWISE_UNROLLED
    for (int r = 0; r < kRows; ++r) all.at[r] = row_of(columns, r);
    return all;
  } else {
    Values<decltype(load<kOperand, T>(thread, thread.site(0, 0))), kRows * kRuns> all;
    ELEMWISE_UNROLLED
    for (int j = 0; j < kRows * kRuns; ++j)
      all.at[j] = load<kOperand, T>(thread, thread.site(j / kRuns, j % kRuns));
    return all;
  }
}

// Starts to move what a thread will load of an input into the cache that all blocks share.
template <int kOperand, class T, class Thread>
ELEMWISE_INLINE void prefetch_all(const Thread& thread) {
  constexpr bool kIsTransposed = Thread::template kForm<kOperand>.role == Role::kTransposed;
  ELEMWISE_UNROLLED
  for (int j = 0; j < (kIsTransposed ? Thread::kRun : Thread::kTiling.runs); ++j) {
    const Elements<kOperand, T, Thread> own{thread, thread.site(0, kIsTransposed ? 0 : j)};
    const int i = kIsTransposed ? j : 0;
    if (own.has(i)) asm volatile("prefetch.global.L2 [%0];" ::"l"(own.address(i)));
  }
}

// The last operand is LookBack's memory, if rows have parts. Only a recurrence has a `Factor`.
template <class Kernel, template <class> class Family, class Result, class Term,
          class Factor = void>
ELEMWISE_INLINE void scan(const Parameters<Kernel>& given) {
  using T = Conditional<kIsHalf<Result>, float, Result>;
  using Op = Family<T>;
  using State = typename Op::State;
  constexpr Tiling kTiling = Kernel::kTiling;
  constexpr int kRun = kTiling.run, kRuns = kTiling.runs, kRows = kTiling.rows,
                kLanes = kTiling.lanes, kGroups = kTiling.stack, kThreads = kTiling.threads,
                kSlots = kGroups * kRows;
  constexpr bool kHasFactors = !kIsSame<Factor, void>, kIsAcross = kTiling.order == Rows::kAdjacent;

  // Neighbouring threads take what lies side by side in memory.
  const unsigned group = kIsAcross ? threadIdx.x % kGroups : threadIdx.x / kLanes,
                 lane = kIsAcross ? threadIdx.x / kGroups : threadIdx.x % kLanes,
                 part = kTiling.has_parts ? given.slices.divide(blockIdx.x) : 0;
  const Thread<Kernel> t(given, (blockIdx.x - part * given.slices.value) * kGroups + group, part,
                         lane);
  const auto terms = load_all<1, Term>(t);
  const auto factors = [&] {
    if constexpr (kHasFactors)
      return load_all<2, Factor>(t);
    else
      return 0;
  }();
  if (kTiling.has_parts && given.depth != 0) {
    const Thread<Kernel> later(given, t.band, part + given.depth, lane);
    prefetch_all<1, Term>(later);
    if constexpr (kHasFactors) prefetch_all<2, Factor>(later);
  }
  // Gives the states of the positions of run `k` in row `r`.
  const auto states_of = [&](int r, int k) {
    Values<State, kRun> states;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kRun; ++i) {
      const T term = converted<T>(element<kRun>(terms.at[r * kRuns + k], i));
      if constexpr (kHasFactors) {
        const bool is_first = k + i == 0 && t.site(r, k).position == 0;
        const T factor = converted<T>(element<kRun>(factors.at[r * kRuns + k], i));
        states.at[i] = Op::of(term, is_first ? 0 : factor);
      } else {
        states.at[i] = Op::of(term);
      }
    }
    return states;
  };

  constexpr bool kHasTree = kRuns * kLanes > 1;
  __shared__ Tree<Op, kHasTree ? kSlots : 1, kRuns * kLanes, kThreads> tree;
  const auto node = [&](int r, int k) -> State& {
    return tree.at(r * kGroups + group, k * kLanes + lane);
  };
  if constexpr (kHasTree) {
    ELEMWISE_UNROLLED
    for (int j = 0; j < kRows * kRuns; ++j)
      node(j / kRuns, j % kRuns) = pairwise<Op, kRun>(states_of(j / kRuns, j % kRuns).at);
    if constexpr (kTiling.has_parts) {
      using Between = LookBack<Op, kSlots, kTiling.digits, kTiling.digit_bits, kThreads>;
      __shared__ typename Between::Earlier earlier;
      tree.scan(Between(given.data[2 + kHasFactors], part, given.slices.value, earlier));
    } else {
      tree.scan([](State* totals) {
        for_each_item<kSlots, kThreads>([&](unsigned slot) { totals[slot] = Op::neutral(); });
      });
    }
  }

  const auto results_of = [&](int r, int k) {
    const Values<State, kRun> states = states_of(r, k);
    State prefixes[kRun];
    find_prefixes<Op, kRun>(states.at, kHasTree ? node(r, k) : Op::neutral(), prefixes);
    Values<T, kRun> results;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kRun; ++i) results.at[i] = Op::value(Op::apply(prefixes[i], states[i]));
    return results;
  };
  if constexpr (Kernel::kForms[0].role == Role::kTransposed) {
    Values<T, kRun> rows[kRows];
    ELEMWISE_UNROLLED
    for (int r = 0; r < kRows; ++r) rows[r] = results_of(r, 0);
    store_columns<0, Result>(t, rows);
  } else {
    ELEMWISE_UNROLLED
    for (int j = 0; j < kRows * kRuns; ++j) {
      const int r = j / kRuns, k = j % kRuns;
      auto site = t.site(r, k);
      if constexpr (Kernel::kForms[0].zero & 1) {  // only the row's last result is stored
        if (site.count == 0 || site.position + kRun < given.length) continue;
        const Values<T, kRun> results = results_of(r, k);
        Values<T, 1> last{results[0]};
        ELEMWISE_UNROLLED
        for (int i = 1; i < kRun; ++i) last.at[0] = site.has(i) ? results[i] : last[0];
        store<0>(t, t.start(r), converted_run<Result>(last));
      } else {
        store<0>(t, site, converted_run<Result>(results_of(r, k)));
      }
    }
  }
}

}  // namespace elemwise::cuda
