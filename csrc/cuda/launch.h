// Launches a kernel that was compiled ahead of time.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels/kernel.h"

namespace elemwise::cuda {

template <class Body, class Index>
ELEMWISE_ENTRY(entry, Kernel<Body, Index>)

template <class Body, class Index>
void launch(const Kernel<Body, Index>& kernel, uint32_t blocks, int shared_bytes, void* stream) {
  entry<<<blocks, kThreads, shared_bytes, static_cast<cudaStream_t>(stream)>>>(kernel);
  const cudaError_t error = cudaGetLastError();
  if (error == cudaSuccess) return;
  std::string message = std::string("elemwise: a CUDA launch failed: ") + cudaGetErrorString(error);
  if (error == cudaErrorNoKernelImageForDevice)
    message += "; rebuild with this GPU's architecture in TORCH_CUDA_ARCH_LIST";
  throw std::runtime_error(message);
}

}  // namespace elemwise::cuda
