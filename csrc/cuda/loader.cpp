#include "cuda/loader.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <atomic>
#include <stdexcept>

#include "cuda/compiler.h"
#include "ir/recent.h"

namespace elemwise::cuda {
namespace {

constexpr size_t kMostLoadedKernels = 1024;

[[noreturn]] void fail(const char* action, const char* cause) {
  throw std::runtime_error(std::string("elemwise: could not ") + action + ": " + cause);
}

void check(cudaError_t error, const char* action) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // or else the next launch, torch's or ours, would report it as its own
  fail(action, cudaGetErrorString(error));
}

void* driver_symbol(const char* name) {
  void* function = nullptr;
  check(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr),
        "reach the CUDA driver");
  if (function == nullptr) fail("find a function in the CUDA driver", name);
  return function;
}

// Looked up at first use: linking to the driver would keep the module from loading without one.
struct Driver {
#define X(name) decltype(&::name) name = reinterpret_cast<decltype(name)>(driver_symbol(#name));
  X(cuGetErrorString)
  X(cuCtxGetCurrent)
  X(cuCtxSetCurrent)
  X(cuLibraryLoadData)
  X(cuLibraryGetKernel)
  X(cuLibraryUnload)
  X(cuLaunchKernel)
#undef X
};

const Driver& driver() {
  static const Driver functions;
  return functions;
}

void check(CUresult result, const char* action) {
  if (result == CUDA_SUCCESS) return;
  const char* cause = nullptr;
  driver().cuGetErrorString(result, &cause);
  fail(action, cause != nullptr ? cause : "unknown error");
}

// The driver needs a current context, which a new thread lacks. Selecting the device every time
// would throw a caller out of its green context.
void ensure_context(int device) {
  CUcontext context;
  check(driver().cuCtxGetCurrent(&context), "ask for the current context");
  if (context == nullptr) check(cudaSetDevice(device), "select the device");
}

int attribute_of(int device, cudaDeviceAttr which) {
  int value;
  check(cudaDeviceGetAttribute(&value, which, device), "ask about the GPU");
  return value;
}

int architecture_of(int device) {
  return 10 * attribute_of(device, cudaDevAttrComputeCapabilityMajor) +
         attribute_of(device, cudaDevAttrComputeCapabilityMinor);
}

bool is_capturing(cudaStream_t stream) {
  cudaStreamCaptureStatus status;
  check(cudaStreamIsCapturing(stream, &status), "ask whether the stream is being captured");
  return status != cudaStreamCaptureStatusNone;
}

}  // namespace

// A library, unlike a module, belongs to no context, so it serves in each that the device has.
class LoadedKernel {
 public:
  // `device` is the current one. A kernel made during a capture stays loaded even if another
  // thread's is used in its place.
  LoadedKernel(const std::string& cubin, int device, bool is_captured)
      : device_(device), stays_loaded_(is_captured) {
    check(driver().cuLibraryLoadData(&library_, cubin.data(), nullptr, nullptr, 0, nullptr, nullptr,
                                     0),
          "load the kernel");
    const CUresult found = driver().cuLibraryGetKernel(&kernel_, library_, "elemwise_fused");
    if (found != CUDA_SUCCESS) driver().cuLibraryUnload(library_);
    check(found, "find the kernel in its library");
  }

  // Launches may still be queued, and a CUDA graph may replay its own at any time.
  ~LoadedKernel() {
    CUcontext current;
    if (stays_loaded_ || driver().cuCtxGetCurrent(&current) != CUDA_SUCCESS) return;
    if (cudaSetDevice(device_) == cudaSuccess && cudaDeviceSynchronize() == cudaSuccess) {
      driver().cuLibraryUnload(library_);
    } else {
      cudaGetLastError();  // as in check()
    }
    driver().cuCtxSetCurrent(current);
  }

  void launch(const void* parameters, uint32_t blocks, uint32_t threads, cudaStream_t stream,
              bool is_captured) {
    if (is_captured) stays_loaded_ = true;
    void* arguments[] = {const_cast<void*>(parameters)};
    check(driver().cuLaunchKernel(reinterpret_cast<CUfunction>(kernel_), blocks, 1, 1, threads, 1,
                                  1, 0, stream, arguments, nullptr),
          "launch the kernel");
  }

 private:
  const int device_;
  CUlibrary library_;
  CUkernel kernel_;
  std::atomic<bool> stays_loaded_;
};

// It is never destroyed, since the driver may shut down first.
static Recent<LoadedKernel>& loaded = *new Recent<LoadedKernel>(kMostLoadedKernels);

Stream::Stream(void* handle) : handle_(handle) {
  check(cudaGetDevice(&device_), "ask for the current device");
  ensure_context(device_);
  is_captured_ = is_capturing(static_cast<cudaStream_t>(handle));
}

int Stream::multiprocessors() const {
  return attribute_of(device_, cudaDevAttrMultiProcessorCount);
}

std::shared_ptr<LoadedKernel> Stream::load(const std::string& key,
                                           const std::function<std::string()>& source) const {
  const auto make = [&] {
    return std::make_shared<LoadedKernel>(compile(source(), architecture_of(device_)), device_,
                                          is_captured_);
  };
  // Dropping a kernel waits for its device, which would invalidate a capture.
  return loaded.get(std::to_string(device_) + ' ' + key, make, !is_captured_);
}

void Stream::launch(LoadedKernel& kernel, const void* parameters, uint32_t blocks,
                    uint32_t threads) const {
  kernel.launch(parameters, blocks, threads, static_cast<cudaStream_t>(handle_), is_captured_);
}

}  // namespace elemwise::cuda
