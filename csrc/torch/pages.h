// A large allocation often comes fresh from the kernel, and faulting it in 4 KiB at a time takes
// several times as long as an op.
#pragma once

#include <ATen/core/TensorBase.h>

#include <memory>

namespace elemwise {

struct WithdrawHugePages {
  size_t bytes;
  void operator()(void* start) const;
};

// A request for huge pages, which ends with this object. Linux ties one to the addresses, so it
// would otherwise outlive the tensor and apply to whatever malloc puts there next.
using HugePageRequest = std::unique_ptr<void, WithdrawHugePages>;

// For a new tensor, which must be written in full while the result lives.
[[nodiscard]] HugePageRequest prepare_pages(const at::TensorBase& tensor);

}  // namespace elemwise
