// The only code that needs a GPU. Tests put a header of the same name in its place.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/kernels/kernel.h"

namespace elemwise::cuda {

// __grid_constant__ lets threads index the parameters without copying them to local memory. With
// no minimum of blocks, ptxas spills registers for the sake of occupancy.
template <class Body, class Index>
__global__ void __launch_bounds__(kThreads, 2)
    entry(const __grid_constant__ Kernel<Body, Index> kernel) {
  extern __shared__ __align__(16) char shared[];
  if (kernel.has_barrier()) {
    kernel.before_barrier(blockIdx.x, threadIdx.x, shared);
    __syncthreads();
  }
  kernel.after_barrier(blockIdx.x, threadIdx.x, shared);
}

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
