// When a call has to be recorded for autograd, and the way to the Python code that does it.
#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>

#include "ir/signature.h"

namespace elemwise {

struct GradientNeeds {
  bool reverse = false, forward = false;

  void note(const at::Tensor& tensor) {
    if (!tensor.defined() || tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return;
    reverse |= tensor.requires_grad() && c10::GradMode::is_enabled();
    forward |= tensor._fw_grad(0).defined();
  }

  explicit operator bool() const { return reverse || forward; }
};

// Gives a call's result its history. `arguments` are in the order of the op's schema; `signature`
// is null for `fused`.
using Recorder = c10::IValue (*)(const Signature* signature, c10::ArrayRef<c10::IValue> arguments,
                                 const c10::IValue& result, bool has_tangents);

// Without one, as in a program that has no Python, a call that needs a gradient raises.
void set_recorder(Recorder recorder);

}  // namespace elemwise
