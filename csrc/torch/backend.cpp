#include "torch/backend.h"

#include <ATen/Context.h>
#include <ATen/EmptyTensor.h>
#include <c10/core/DeviceGuard.h>

#include <dlfcn.h>

#include <atomic>
#include <filesystem>
#include <mutex>
#include <sstream>

#include "cpu/jit/kernel_cache.h"
#include "ir/failures.h"
#include "ir/print.h"
#include "torch/cpu_runner.h"

namespace elemwise {
namespace {

std::string beside_this_library(const char* name) {
  Dl_info own;
  dladdr(reinterpret_cast<void*>(&beside_this_library), &own);
  return std::filesystem::absolute(own.dli_fname).replace_filename(name).string();
}

// These are found at loading, since this library's own path may be relative to the working folder.
const std::string kCudaPath = beside_this_library("libelemwise_cuda.so");
// Python then names the library of the llvmlite that is installed.
const bool kHasCompiler =
    (cpu::jit::set_compiler(cpu::jit::llvm_at(beside_this_library("libllvmlite.so"))), true);

std::atomic<bool> keeps_plans = false;
std::mutex plans_lock;
std::vector<std::string> plans;

// Calls `run` with the stream that the runner prints its part of the plan to, or with null.
// A job's program may be null.
template <class Run>
void with_plan(c10::ArrayRef<Job> jobs, Run run) {
  if (!keeps_plans.load(std::memory_order_relaxed)) return run(nullptr);
  std::ostringstream plan;
  for (const Job& job : jobs) {
    if (job.program != nullptr) plan << "program\n" << *job.program;
    plan << "loop\n" << *job.loop;
  }
  run(&plan);
  const std::lock_guard locked(plans_lock);
  plans.push_back(plan.str());
}

template <class Run>
void with_plan(const Program* program, const Loop& loop, Run run) {
  with_plan(Job{program, &loop}, run);
}

template <class... Work>
auto run_with_guard(c10::Device device, const Work&... work) {
  if (device.is_cpu()) return cpu_runner().run(work...);
  const c10::DeviceGuard guard(device);
  return cuda_library()->runner->run(work...);
}

// The kernels do not say which step failed, so this names each cause that the program can have.
[[noreturn]] void raise_failure(const Call& call, const Program& program) {
  std::string causes;
  bool has_index = false;
  for (const Node& node : program.nodes) {
    if (!node.is_step() || !may_fail(node.op, node.type)) continue;
    has_index |= node.op == Op::check_index;
    if (causes.find(failure_of(node.op)) == causes.npos)
      causes.append(causes.empty() ? "" : ", or else ").append(failure_of(node.op));
  }
  ELEMWISE_CHECK_AS(IndexError, !has_index, call, causes);
  ELEMWISE_CHECK(false, call, causes);
}

}  // namespace

void check_device(const Call& call) {
  const c10::Device device = call.device;
  ELEMWISE_CHECK_AS(NotImplementedError, device.is_cpu() || device.is_meta() || device.is_cuda(),
                    call, "there are no kernels for tensors on ", device);
  ELEMWISE_CHECK(
      !device.is_cuda() || cuda_library() != nullptr, call, "got a tensor on ", device,
      ", but torch_elemwise was built without CUDA. With nvcc on PATH, run in its source folder: "
      "ELEMWISE_CUDA=1 pip install --no-build-isolation --no-deps --force-reinstall .");
}

at::TensorBase allocate(c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype,
                        c10::Device device) {
  if (device.is_meta()) return at::detail::empty_strided_meta(shape, strides, to_torch(dtype));
  if (device.is_cuda()) {
    // This is what at::empty_strided does, without the two trips through the dispatcher.
    at::globalContext().lazyInitDevice(c10::kCUDA);
    const c10::DeviceGuard guard(device);
    return at::detail::empty_strided_generic(
        shape, strides, at::detail::getCUDAHooks().getCUDADeviceAllocator(),
        c10::DispatchKeySet(c10::DispatchKey::CUDA), to_torch(dtype));
  }
  return at::detail::empty_strided_cpu(shape, strides, to_torch(dtype));
}

void run_checked(const Call& call, c10::Device device, const Program& program, const Loop& loop) {
  with_plan(&program, loop, [&](std::ostream* plan) {
    if (!run_with_guard(device, program, loop, plan)) raise_failure(call, program);
  });
}

void run_on(c10::Device device, c10::ArrayRef<Job> jobs) {
  with_plan(jobs, [&](std::ostream* plan) {
    const bool has_run = run_with_guard(device, jobs.data(), int64_t(jobs.size()), plan);
    TORCH_INTERNAL_ASSERT(has_run);
  });
}

void run_on(c10::Device device, const Triangle& triangle) {
  with_plan(nullptr, triangle.batch,
            [&](std::ostream* plan) { run_with_guard(device, triangle, plan); });
}

void run_on(c10::Device device, const Scan& scan) {
  with_plan(nullptr, scan.loop, [&](std::ostream* plan) { run_with_guard(device, scan, plan); });
}

void run_checked(const Call& call, c10::Device device, const LookUp& look_up) {
  with_plan(nullptr, look_up.loop, [&](std::ostream* plan) {
    ELEMWISE_CHECK_AS(IndexError, run_with_guard(device, look_up, plan), call,
                      "an index is out of range for a dimension of size ", look_up.count);
  });
}

void run_printed(const Loop& loop, c10::function_ref<void(std::ostream*)> run) {
  with_plan(nullptr, loop, run);
}

void run_apart_checked(const Call& call, const Program& program, c10::ArrayRef<Loop> loops) {
  with_plan(&program, loops[0], [&](std::ostream* plan) {
    if (!run_apart(program, loops.data(), loops.size(), plan)) raise_failure(call, program);
  });
}

std::vector<std::string> keep_plans(bool on) {
  const std::lock_guard locked(plans_lock);
  keeps_plans = on;
  return std::exchange(plans, {});
}

const CudaLibrary* cuda_library() {
  static const CudaLibrary* const library = []() -> const CudaLibrary* {
    if (!std::filesystem::exists(kCudaPath)) return nullptr;
    void* const handle = dlopen(kCudaPath.c_str(), RTLD_NOW | RTLD_LOCAL);
    TORCH_CHECK(handle, "elemwise: the CUDA kernels failed to load: ", dlerror());
    return reinterpret_cast<const CudaLibrary* (*)()>(dlsym(handle, "elemwise_cuda_library"))();
  }();
  return library;
}

}  // namespace elemwise
