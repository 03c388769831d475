// The CUDA library's Python module, which hands its runner to the main one.
#include <c10/cuda/CUDAStream.h>
#include <pybind11/pybind11.h>

#include "cuda/fused/loader.h"
#include "cuda/request.h"
#include "ir/runner.h"

namespace elemwise::cuda {
namespace {

// The caller has made the operands' device the current one. Once its kernel is loaded a call
// neither allocates, copies nor waits, so it can be captured in a CUDA graph.
class CudaRunner final : public Runner {
  static void* stream() { return c10::cuda::getCurrentCUDAStream().stream(); }

  bool run(const Program& program, const Loop& loop, std::ostream* plan) const override {
    cuda::run(program, loop, {stream(), plan});
    return true;
  }

  void run(const Triangle& triangle, std::ostream* plan) const override {
    cuda::run(triangle, {stream(), plan});
  }
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  static const CudaRunner runner;
  module.attr("runner") = reinterpret_cast<uintptr_t>(static_cast<const Runner*>(&runner));
  module.def("set_compiler", [](const pybind11::function& compile) {
    set_compiler([compile](const std::string& source, int architecture) {
      const pybind11::gil_scoped_acquire gil;
      return compile(source, architecture).cast<std::string>();
    });
  });
}

}  // namespace elemwise::cuda
