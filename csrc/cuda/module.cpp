// The CUDA library's Python module, which hands its runner to the main one.
#include <c10/cuda/CUDAStream.h>
#include <pybind11/pybind11.h>

#include "cuda/request.h"
#include "plan/runner.h"

namespace elemwise::cuda {
namespace {

// The caller has made the operands' device the current one. Nothing here allocates, copies or
// waits, so calls can be captured in a CUDA graph.
class CudaRunner final : public Runner {
  static Context current() { return {c10::cuda::getCurrentCUDAStream().stream()}; }

  bool run(const Program& program, const Loop& loop) const override {
    cuda::run(program, loop, current());
    return true;
  }

  void run(const Triangle& triangle) const override { cuda::run(triangle, current()); }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  static const CudaRunner runner;
  module.attr("runner") = reinterpret_cast<uintptr_t>(static_cast<const Runner*>(&runner));
}

}  // namespace elemwise::cuda
