// The CUDA library's Python module, which hands its runner to the main one.
#include <c10/cuda/CUDAStream.h>
#include <pybind11/pybind11.h>

#include "cuda/fused/compiler.h"
#include "cuda/request.h"
#include "ir/runner.h"

namespace elemwise::cuda {
namespace {

// The caller has made the operands' device the current one. Once its kernel is loaded a call
// neither allocates, copies nor waits, so it can be captured in a CUDA graph.
class CudaRunner final : public Runner {
 public:
  explicit CudaRunner(bool always_wide) : always_wide_(always_wide) {}

  uintptr_t address() const {
    return reinterpret_cast<uintptr_t>(static_cast<const Runner*>(this));
  }

 private:
  Context context(std::ostream* plan) const {
    return {c10::cuda::getCurrentCUDAStream().stream(), plan, always_wide_};
  }

  bool run(const Program& program, const Loop& loop, std::ostream* plan) const override {
    cuda::run(program, loop, context(plan));
    return true;
  }

  void run(const Triangle& triangle, std::ostream* plan) const override {
    cuda::run(triangle, context(plan));
  }

  const bool always_wide_;
};

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  static const CudaRunner runner(false), wide_runner(true);
  module.attr("runner") = runner.address();
  // For tests: the kernels with 64-bit indices at any size, and what NVRTC makes of a source.
  module.attr("wide_runner") = wide_runner.address();
  module.def("compile", [](const std::string& source, int architecture) {
    std::string code;
    {
      const pybind11::gil_scoped_release unlocked;
      code = compile(source, architecture);
    }
    return pybind11::bytes(code);
  });
}

}  // namespace elemwise::cuda
