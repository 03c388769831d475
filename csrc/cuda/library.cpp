// The CUDA library's one symbol, which the main library looks up.
#include <ATen/Context.h>
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>

#include <atomic>

#include "cuda/compiler.h"
#include "cuda/launch.h"
#include "cuda/ordered_scatter.h"
#include "cuda/timer.h"
#include "ir/runner.h"

namespace elemwise::cuda {
namespace {

std::atomic<int64_t> assumed_elements = 0;

// The caller has made the operands' device the current one. Once its kernels are loaded a call
// neither copies nor waits, and takes memory only from torch, so it can be captured in a CUDA
// graph.
class CudaRunner final : public Runner {
  template <class... Work>
  static void run_now(std::ostream* plan, const Work&... work) {
    c10::DataPtr scratch;
    const auto allocate = [&](size_t bytes) {
      scratch = c10::cuda::CUDACachingAllocator::get()->allocate(bytes);
      return static_cast<char*>(scratch.get());
    };
    cuda::run(work...,
              {c10::cuda::getCurrentCUDAStream().stream(), allocate, plan, assumed_elements});
  }

  bool run(const Program& program, const Loop& loop, std::ostream* plan) const override {
    run_now(plan, program, loop);
    return true;
  }

  bool run(const Job* jobs, int64_t count, std::ostream* plan) const override {
    run_now(plan, jobs, count);
    return true;
  }

  void run(const Triangle& triangle, std::ostream* plan) const override { run_now(plan, triangle); }

  void run(const Scan& scan, std::ostream* plan) const override { run_now(plan, scan); }

  bool run(const LookUp& look_up, std::ostream* plan) const override {
    if (look_up.op == LookUp::Op::kScatterAdd && at::globalContext().deterministicAlgorithms()) {
      scatter_add_in_order(look_up);
    } else {
      run_now(plan, look_up);
    }
    return true;
  }
};

}  // namespace

extern "C" C10_EXPORT const CudaLibrary* elemwise_cuda_library() {
  static const CudaRunner runner;
  static const CudaLibrary library{&runner, start_timer,
                                   [](int64_t count) { assumed_elements = count; }, compile};
  return &library;
}

}  // namespace elemwise::cuda
