// The kernel that applies a formula.
#pragma once

#include "cpu/kernels/block.h"
#include "math/formulas.h"

namespace elemwise::ELEMWISE_TARGET {

// If `kStored` is a half, every view that is not repeated has that dtype.
template <Op kOp, class Formula, class T, DType kStored, size_t... kInput>
ELEMWISE_INLINE bool map_rows(const KernelArgs& args, std::index_sequence<kInput...>) {
  using V = Register<T>;
  constexpr bool kChecksDivisor = divides_integers(kOp) && !kIsFloat<V>;
  // Copies, since a store through char* could change `args` for all the compiler knows.
  int64_t rows = args.rows;
  const int64_t cols = args.cols;
  const View out = args.out;
  const auto stored = [](DType dtype)
                          ELEMWISE_LAMBDA { return is_half(kStored) ? kStored : dtype; };
  decltype(V{} == 0) zero_divisor{};
  Reader<T> readers[] = {args.in[kInput]...};

  for (char* to = out.data;; to += out.row_stride) {
    for_each_block(cols, Block<V>::kElements, [&](int64_t start) ELEMWISE_LAMBDA {
      const Block<V> in[] = {readers[kInput](start, stored(readers[kInput].dtype()))...};
      const auto apply = [&](int i) ELEMWISE_LAMBDA {
        if constexpr (kChecksDivisor) zero_divisor |= in[1].part[i] == 0;
        return Formula::apply(in[kInput].part[i]...);
      };
      const auto result = Block<decltype(apply(0))>::of(apply);
      if constexpr (gives_bool(kOp)) {
        store_masks(to + start, result);
      } else {
        store_values<T>(to, stored(out.dtype), start, result);
      }
    });
    if (--rows == 0) return !any(zero_divisor);
    (readers[kInput].next_row(), ...);
  }
}

inline bool has_only(const KernelArgs& args, int arity, DType dtype) {
  bool only = args.out.dtype == dtype;
  for (int i = 0; i < arity; ++i) only &= args.in[i].repeated || args.in[i].dtype == dtype;
  return only;
}

template <Op kOp, class Formula, class T>
bool map_kernel(const KernelArgs& args) {
  constexpr int kArity = info(kOp).arity;
  constexpr auto kInputs = std::make_index_sequence<kArity>();
  // The branches on dtype would be much of a cheap op's time on halves.
  if constexpr (kIsSame<T, float> && info(kOp).cost == Cost::Cheap && !gives_bool(kOp)) {
    if (has_only(args, kArity, DType::kBFloat16)) {
      return map_rows<kOp, Formula, T, DType::kBFloat16>(args, kInputs);
    }
    if (has_only(args, kArity, DType::kFloat16)) {
      return map_rows<kOp, Formula, T, DType::kFloat16>(args, kInputs);
    }
  }
  return map_rows<kOp, Formula, T, DType::kFloat32>(args, kInputs);
}

}  // namespace elemwise::ELEMWISE_TARGET
