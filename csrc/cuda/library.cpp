// The CUDA library's one symbol, which the main library looks up.
#include <c10/cuda/CUDAStream.h>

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

extern "C" C10_EXPORT const CudaLibrary* elemwise_cuda_library() {
  static const CudaRunner runner(false), wide_runner(true);
  static const CudaLibrary library{&runner, &wide_runner, compile};
  return &library;
}

}  // namespace elemwise::cuda
