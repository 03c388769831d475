#include "ops/backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>

#include "cpu/program_job.h"
#include "cpu/triangle_job.h"

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "at::parallel_for is serial unless this file is compiled with -fopenmp"
#endif

namespace elemwise {
namespace {

const cpu::KernelSet& cpu_kernels() {
  static const cpu::KernelSet& kernels = cpu::select_kernels(std::getenv("ATEN_CPU_CAPABILITY"));
  return kernels;
}

// Large allocations come fresh from the kernel, and faulting them in 4 KiB at a time takes longer
// than the op itself.
void prefer_huge_pages([[maybe_unused]] const at::TensorBase& tensor) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (tensor.nbytes() < 4 * kHugePage) return;
  const auto begin = reinterpret_cast<uintptr_t>(tensor.const_data_ptr());
  const uintptr_t first = (begin + kHugePage - 1) & -kHugePage;
  const uintptr_t last = (begin + tensor.nbytes()) & -kHugePage;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);  // advice may be refused
#endif
}

template <class Job>
bool run_on_pool(const Job& job) {
  std::atomic<bool> ok{true};
  at::parallel_for(0, job.task_count(), job.grain(), [&](int64_t begin, int64_t end) {
    if (!job.run(begin, end)) ok.store(false, std::memory_order_relaxed);
  });
  return ok.load(std::memory_order_relaxed);
}

class CpuBackend final : public Backend {
  at::TensorBase allocate(c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype,
                          c10::Device device) const override {
    if (device.is_meta()) return at::detail::empty_strided_meta(shape, strides, to_torch(dtype));
    at::TensorBase tensor = at::detail::empty_strided_cpu(shape, strides, to_torch(dtype));
    prefer_huge_pages(tensor);
    return tensor;
  }

  bool run(const Program& program, const Loop& loop, c10::Device) const override {
    return run_on_pool(cpu::ProgramJob(program, loop, cpu_kernels()));
  }

  void run(const Triangle& triangle, c10::Device) const override {
    run_on_pool(cpu::TriangleJob(triangle, cpu_kernels()));
  }
};

}  // namespace

const Backend& backend_of(const Call& call) {
  static const CpuBackend cpu_backend;
  ELEMWISE_CHECK_AS(NotImplementedError, call.device.is_cpu() || call.device.is_meta(), call,
                    "this build has no kernels for tensors on ", call.device);
  return cpu_backend;
}

const char* cpu_instruction_set() { return cpu_kernels().name; }

}  // namespace elemwise
