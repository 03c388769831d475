// The state behind the stand-in runtime and driver: two GPUs, whose kernels end before their launch
// returns. One lock guards it all.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <mutex>

#include "launch.h"

struct CUctx_st {
  int device;
};

struct CUgraph_st {
  std::vector<std::pair<int, gpu::Launch>> launches;  // each with its device
};

struct CUstream_st {
  int device;
  CUgraph capture = nullptr;
};

namespace gpu {

// NVRTC knows neither, so it is asked for PTX, and not for machine code.
constexpr int kArchitectures[] = {91, 81};
constexpr int kDevices = std::size(kArchitectures);

struct Device {
  CUctx_st primary_context;
  GlobalMemory memory;
  uint64_t waits = 0;  // how often the host has waited for all of its work
};

struct Machine {
  std::recursive_mutex lock;
  Device devices[kDevices] = {{{0}, {}}, {{1}, {}}};
  int loaded_libraries = 0;
  int multiprocessors = 2;       // with so few, small tensors take the paths of large ones
  uint64_t allocated_bytes = 0;  // freed ones included
  void (*watcher)(const Counts*) = nullptr;  // it hears of each launch outside a graph
  bool is_broken = false;                    // as a real GPU is after a kernel's fault
};

Machine& machine();
using Locked = std::lock_guard<std::recursive_mutex>;

struct Thread {
  CUcontext context = nullptr;
  int captures = 0;  // that it has begun and not ended
  cudaError_t last_error = cudaSuccess;
  std::string fault;  // what the error strings say of cudaErrorLaunchFailure
};

Thread& this_thread();
int current_device();

// For a misuse that a real driver might answer with a crash much later, or with a wrong result.
void demand(bool holds, const char* rule);

// Gives false, and keeps the message, if the work throws a Fault.
bool succeeds(const std::function<void()>& work);

// Runs the kernel, or adds it to the graph that the stream is capturing.
void submit(std::shared_ptr<const Kernel> kernel, dim3 grid, dim3 block, size_t shared_bytes,
            void** arguments, CUstream stream);

// Null for a default stream, whose handle is a small number.
inline CUstream created(CUstream stream) { return uintptr_t(stream) > 2 ? stream : nullptr; }
inline CUgraph capture_of(CUstream stream) { return created(stream) ? stream->capture : nullptr; }

}  // namespace gpu
