// When a call has to go through autograd.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

namespace elemwise {

inline bool needs_gradient(const at::Tensor& tensor) {
  if (!tensor.defined() || tensor.unsafeGetTensorImpl()->autograd_meta() == nullptr) return false;
  return (tensor.requires_grad() && c10::GradMode::is_enabled()) || tensor._fw_grad(0).defined();
}

}  // namespace elemwise
