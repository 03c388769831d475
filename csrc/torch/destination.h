// Where a result goes: into a new tensor, or into the caller's.
#pragma once

#include <forward_list>

#include "torch/layout.h"
#include "torch/pages.h"

namespace elemwise {

struct Destination {
  uint32_t sources = 0;   // a bit for each input that gives the result its shape
  at::TensorBase tensor;  // the caller's, or undefined until a new one is made
  // The strides are those of a new tensor, and are worked out if left empty.
  at::DimVector shape, strides;
  HugePageRequest huge_pages{};

  // Allocates the tensor, or checks the caller's. Nothing that may fail should come after this.
  void open(const Call& call, DType dtype, c10::Device device);
  bool has_elements() const { return tensor.numel() != 0 && !tensor.is_meta(); }
};

// Copies the inputs that writing to the caller's tensors could change before they are read.
class ReadFirst {
 public:
  explicit ReadFirst(const Call& call) : call_(call) {}

  // `elementwise` says that each element is read only for the result at its own position.
  Input operator()(const Input& input, const at::TensorBase& out, bool elementwise = true);

 private:
  const Call& call_;
  std::forward_list<at::TensorBase> copies_;
};

}  // namespace elemwise
