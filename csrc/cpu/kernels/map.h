// The kernel that applies a formula, and the one that converts between dtypes.
#pragma once

#include "cpu/kernels/block.h"
#include "math/formulas.h"

namespace elemwise::ELEMWISE_TARGET {

template <Op kOp, class Formula, class T, size_t... kInput>
ELEMWISE_INLINE bool map_rows(const KernelArgs& args, std::index_sequence<kInput...>) {
  using V = Register<T>;
  constexpr bool kChecksDivisor = divides_integers(kOp) && !kIsFloat<V>;
  // Copies, since a store through char* could change `args` for all the compiler knows.
  const int64_t rows = args.rows, cols = args.cols;
  const View out = args.out;
  decltype(V{} == 0) zero_divisor{};

  for (int64_t row = 0; row < rows; ++row) {
    const Reader<T> readers[] = {{args.in[kInput], row}...};
    char* const to = out.data + row * out.row_stride;
    for_each_block(cols, Block<V>::kElements, [&](int64_t start) ELEMWISE_LAMBDA {
      const Block<V> in[] = {readers[kInput](start)...};
      const auto apply = [&](int i) ELEMWISE_LAMBDA {
        if constexpr (kChecksDivisor) zero_divisor |= in[1].part[i] == 0;
        return Formula::apply(in[kInput].part[i]...);
      };
      const auto result = Block<decltype(apply(0))>::of(apply);
      if constexpr (gives_bool(kOp)) {
        store_masks(to + start, result);
      } else {
        store_values<T>(to, out.dtype, start, result);
      }
    });
  }
  return !any(zero_divisor);
}

template <Op kOp, class Formula, class T>
bool map_kernel(const KernelArgs& args) {
  return map_rows<kOp, Formula, T>(args, std::make_index_sequence<info(kOp).arity>());
}

inline constexpr int kConvertBlock = kVectorBytes;

// The compiler vectorizes the loop over a block, widening or narrowing as each pair needs.
template <class From, class To>
bool convert_kernel(const KernelArgs& args) {
  const int64_t rows = args.rows, cols = args.cols;
  const View in = args.in[0], out = args.out;
  using Stored = Lane<Register<From>>;
  const auto one = [](Stored x) ELEMWISE_LAMBDA {
    if constexpr (kIsSame<From, bool>) x = x != 0;
    return Lane<Register<To>>(convert<To>(x));
  };
  for (int64_t row = 0; row < rows; ++row) {
    const char* const from = in.data + row * in.row_stride;
    char* const to = out.data + row * out.row_stride;
    if (in.repeated) {
      const auto value = splat<Register<To>>(one(load<Stored>(from)));
      for_each_block(cols * sizeof(To), kVectorBytes,
                     [&](int64_t at) ELEMWISE_LAMBDA { store(to + at, value); });
      continue;
    }
    for_each_block(cols, kConvertBlock, [&](int64_t start) ELEMWISE_LAMBDA {
      ELEMWISE_INDEPENDENT
      for (int64_t i = 0; i < kConvertBlock; ++i) {
        store(to + (start + i) * sizeof(To), one(load<Stored>(from + (start + i) * sizeof(From))));
      }
    });
  }
  return true;
}

}  // namespace elemwise::ELEMWISE_TARGET
