// The steps of a program, each on whole runs.
#pragma once

#include "cuda/kernels/runs.h"
#include "math/formulas.h"

namespace elemwise::cuda {

// The elements that a step on these runs gives.
template <class... Runs>
constexpr int count_of() {
  int most = 1;
  ((most = Runs::kCount > most ? Runs::kCount : most), ...);
  return most;
}

template <class Formula, class Type, class Result, class... Runs>
ELEMWISE_INLINE auto step(const Runs&... runs) {
  constexpr int kCount = count_of<Runs...>();
  using Wide = Conditional<kIsHalf<Result>, float, Result>;
  Values<Wide, kCount> result;
  ELEMWISE_UNROLLED
  for (int i = 0; i < kCount; ++i) {
    result.at[i] =
        converted<Wide>(Formula::apply(computed(converted<Type>(element<kCount>(runs, i)))...));
  }
  return converted_run<Result>(result);
}

// The formula of a bitcast.
template <class To>
struct BitsAs {
  template <class From>
  static ELEMWISE_INLINE To apply(From x) {
    return bit_cast<To>(x);
  }
};

ELEMWISE_OUTLINE float rare_quotient(float x, float y) { return x / y; }

// Divides a run by one float32, with the bits of a division for each element.
template <class Result, class Dividends, class Divisor>
ELEMWISE_INLINE auto divide_run(const Dividends& dividends, const Divisor& divisor) {
  const auto x = converted_run<float>(dividends);
  const float y = converted<float>(divisor[0]), inverse = inverse_for_division(y);
  Values<float, Dividends::kCount> result;
  bool is_rare = false;
  ELEMWISE_UNROLLED
  for (int i = 0; i < Dividends::kCount; ++i) {
    result.at[i] = quotient_by_inverse(x[i], y, inverse);
    is_rare |= is_tiny_dividend(x[i]) | (result[i] != result[i]);
  }
  if (ELEMWISE_UNLIKELY(is_rare)) {
    ELEMWISE_UNROLLED
    for (int i = 0; i < Dividends::kCount; ++i) result.at[i] = rare_quotient(x[i], y);
  }
  return converted_run<Result>(result);
}

// Whether a check holds at the positions that exist. Threads compute the others too.
template <int kRun, class Site, class Run>
ELEMWISE_INLINE bool holds(Site site, const Run& run) {
  bool is_sound = true;
  ELEMWISE_UNROLLED
  for (int i = 0; i < Run::kCount; ++i) is_sound &= run[i] | !site.has(i * kRun / Run::kCount);
  return is_sound;
}

// Whether a value may be among those of a run, which ascend.
template <class Run, class One>
ELEMWISE_INLINE bool may_be_among(const Run& run, const One& one) {
  return run[0] <= one[0] && one[0] <= run[Run::kCount - 1];
}

// A `where` whose test is that ascending positions equal one value. Few runs hold that position,
// and the others need neither the test nor what it would choose.
template <class Type, class Result, class Positions, class One, class Test, class Chosen,
          class Other>
ELEMWISE_INLINE auto pick(const Positions& positions, const One& wanted, const Test& test,
                          const Chosen& chosen, const Other& other) {
  const auto where = [&](const auto& is_chosen) {
    return step<formula::where_op, Type, Result>(is_chosen, chosen, other);
  };
  auto result = where(Values<bool, Test::kCount>{});
  if (ELEMWISE_UNLIKELY(may_be_among(positions, wanted))) {
    keep_branch();
    result = where(test);
  }
  return result;
}

// Gives, for each byte of a run, the entry of a table.
template <class T, class Run>
ELEMWISE_INLINE Values<T, Run::kCount> look_up(const T* table, const Run& run) {
  Values<T, Run::kCount> result;
  ELEMWISE_UNROLLED
  for (int i = 0; i < Run::kCount; ++i) result.at[i] = table[uint8_t(run[i])];
  return result;
}

}  // namespace elemwise::cuda
