// Whether views share memory. ATen's own tests give up on any view that has gaps.
#pragma once

#include <ATen/core/TensorBase.h>

namespace elemwise {

// Exact. Both functions take tensors that are not empty.
bool overlaps_itself(const at::TensorBase& tensor);

// Never false for tensors that share a byte, and rarely true for others.
bool may_overlap(const at::TensorBase& a, const at::TensorBase& b);

// The same for views that are no tensors.
struct Extent {
  int64_t address;
  c10::IntArrayRef sizes, strides;
  int64_t element_size;
};
bool may_overlap(const Extent& a, const Extent& b);

}  // namespace elemwise
