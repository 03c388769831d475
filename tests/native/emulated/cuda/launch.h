// Stands in for csrc/cuda/launch.h: runs a kernel's own code on the host, over its whole grid.
#pragma once

#include <cstdlib>
#include <cstring>
#include <memory>
#include <stdexcept>

#include "cuda/kernels/kernel.h"

namespace elemwise::cuda {

template <class Body, class Index>
void launch(const Kernel<Body, Index>& kernel, uint32_t blocks, int shared_bytes, void*) {
  if (blocks == 0 || shared_bytes > 48 << 10)
    throw std::logic_error("a GPU would refuse this grid");
  // Exactly as large as was asked for, so that the sanitizer guards it too.
  const std::unique_ptr<char[]> shared(new char[shared_bytes]);
  // Last to first, since nothing may depend on the order.
  for (uint32_t block = blocks; block-- > 0;) {
    std::memset(shared.get(), 0xa5, shared_bytes);
    for (int thread = 0; kernel.has_barrier() && thread < kThreads; ++thread) {
      kernel.before_barrier(block, thread, shared.get());
    }
    for (int thread = kThreads; thread-- > 0;) kernel.after_barrier(block, thread, shared.get());
  }
}

}  // namespace elemwise::cuda
