// Chooses the kernel of a single op. step_*.cu instantiate it, one compute type each, so that
// they compile side by side.
#pragma once

#include "cuda/kernels/map.h"
#include "cuda/submit.h"

namespace elemwise::cuda {

template <class Ops>
constexpr bool has_any_op(DType type) {
  for (int i = 0; i < kOpCount; ++i) {
    if (Ops::has(Op(i)) && has_kernel(Op(i), type)) return true;
  }
  return false;
}

template <class T, int kSize, Group kGroup, int kArity>
bool try_group(const Request& request, Op op) {
  if constexpr (has_any_op<OpsOf<kGroup, kArity>>(kDTypeOf<T>)) {
    if (!OpsOf<kGroup, kArity>::has(op)) return false;
    submit(UniformBody<T, kSize, kGroup, kArity>{op}, request);
    return true;
  } else {
    return false;
  }
}

template <class T, int kSize>
bool try_uniform(const Request& request, Op op, DType type) {
  if (!gives_bool(op) && !request.arguments[0].has_size(kSize)) return false;
  for (int i = 1; i <= 3; ++i) {
    const Argument& input = request.arguments[i];
    const bool needs_rounding = is_half(type) && input.tensor != nullptr && input.dtype != type;
    if (needs_rounding || !input.has_size(op == Op::where && i == 1 ? 1 : kSize)) return false;
  }
  return try_group<T, kSize, Group::kLight, 1>(request, op) ||
         try_group<T, kSize, Group::kLight, 2>(request, op) ||
         try_group<T, kSize, Group::kLight, 3>(request, op) ||
         try_group<T, kSize, Group::kHeavy, 1>(request, op) ||
         try_group<T, kSize, Group::kHeavy, 2>(request, op) ||
         try_group<T, kSize, Group::kLibrary, 1>(request, op) ||
         try_group<T, kSize, Group::kLibrary, 2>(request, op) ||
         try_group<T, kSize, Group::kPredicate, 2>(request, op) ||
         try_group<T, kSize, Group::kSelect, 3>(request, op);
}

template <class T>
void run_step(const Request& request, Op op, DType type) {
  if (try_uniform<T, sizeof(T)>(request, op, type)) return;
  if constexpr (kIsSame<T, float>) {
    if (try_uniform<T, 2>(request, op, type)) return;
  }
  if constexpr (!kIsSame<T, bool>) {  // a bool power has only bool operands
    if (group_of(op) == Group::kLibrary)
      return submit(MixedBody<T, true>{op, false, type}, request);
  }
  submit(MixedBody<T, false>{op, gives_bool(op), type}, request);
}

}  // namespace elemwise::cuda
