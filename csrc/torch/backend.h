// Allocation and the runner, for the device that a call is on.
#pragma once

#include <c10/util/FunctionRef.h>

#include "ir/runner.h"
#include "torch/call.h"

namespace elemwise {

// Raises for a device that this build cannot serve.
void check_device(const Call& call);

at::TensorBase allocate(c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype,
                        c10::Device device);

// Raises if a step failed and the device can tell.
void run_checked(const Call& call, c10::Device device, const Program& program, const Loop& loop);
// There is at least one job. They are independent, and none can fail.
void run_on(c10::Device device, c10::ArrayRef<Job> jobs);
void run_on(c10::Device device, const Triangle& triangle);
void run_on(c10::Device device, const Scan& scan);
// Raises if an index was out of range and the device can tell.
void run_checked(const Call& call, c10::Device device, const LookUp& look_up);
// Calls `run` with the stream that it prints its kernels to, or with null; see keep_plans.
void run_printed(const Loop& loop, c10::function_ref<void(std::ostream*)> run);
// On the CPU, with one thread for each loop. The program may have summed outputs.
void run_apart_checked(const Call& call, const Program& program, c10::ArrayRef<Loop> loops);

// While it is on, the plan of each pass on any thread is kept. Gives those kept since the last
// call.
std::vector<std::string> keep_plans(bool on);

// Loads it, from beside this library, at the first call. Null if it was not built.
const CudaLibrary* cuda_library();

}  // namespace elemwise
