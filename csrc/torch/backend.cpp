#include "torch/backend.h"

#include <ATen/EmptyTensor.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/DeviceGuard.h>

#include "torch/cpu_runner.h"
#include "torch/pages.h"

namespace elemwise {
namespace {

const Runner* on_cpu = &cpu_runner();
const Runner* on_cuda = nullptr;

template <class... Work>
auto run_with_guard(c10::Device device, const Work&... work) {
  if (device.is_cpu()) return on_cpu->run(work...);
  const c10::DeviceGuard guard(device);
  return on_cuda->run(work...);
}

}  // namespace

void check_device(const Call& call) {
  const c10::Device device = call.device;
  ELEMWISE_CHECK_AS(NotImplementedError, device.is_cpu() || device.is_meta() || device.is_cuda(),
                    call, "there are no kernels for tensors on ", device);
  ELEMWISE_CHECK(
      !device.is_cuda() || on_cuda != nullptr, call, "got a tensor on ", device,
      ", but torch_elemwise was built without CUDA. With nvcc on PATH, run in its source folder: "
      "ELEMWISE_CUDA=1 pip install --no-build-isolation --no-deps --force-reinstall .");
}

at::TensorBase allocate(c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype,
                        c10::Device device) {
  if (device.is_meta()) return at::detail::empty_strided_meta(shape, strides, to_torch(dtype));
  if (device.is_cuda()) {
    return at::empty_strided(shape, strides, at::TensorOptions(device).dtype(to_torch(dtype)));
  }
  at::TensorBase tensor = at::detail::empty_strided_cpu(shape, strides, to_torch(dtype));
  prepare_pages(tensor.mutable_data_ptr(), tensor.nbytes());
  return tensor;
}

void run_checked(const Call& call, c10::Device device, const Program& program, const Loop& loop) {
  ELEMWISE_CHECK(run_with_guard(device, program, loop), call,
                 "ZeroDivisionError: an integer divisor is 0");
}

void run_on(c10::Device device, const Triangle& triangle) { run_with_guard(device, triangle); }

void set_runner(c10::DeviceType type, const Runner* runner) {
  (type == c10::kCUDA ? on_cuda : on_cpu) = runner;
}

}  // namespace elemwise
