// A stand-in for the CUDA driver: contexts, and kernels that are loaded at run time.
#include <optional>

#include "machine.h"
#include "parse.h"

using namespace gpu;

struct CUlib_st {
  std::string ptx;
  std::shared_ptr<const Kernel> kernel;
  std::map<int, uint64_t> launched;  // on each device, its count of waits at the last launch
  bool is_loaded = true, is_captured = false;
};

namespace {

std::optional<std::string> substitute;

CUresult status_of(const std::function<void()>& work) {
  return succeeds(work) ? CUDA_SUCCESS : CUDA_ERROR_LAUNCH_FAILED;
}

}  // namespace

// Until it is called with null, this PTX runs in place of each loaded kernel's own.
extern "C" void stand_in_substitute(const char* ptx) {
  substitute = ptx ? std::optional<std::string>(ptx) : std::nullopt;
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  *text = error == CUDA_ERROR_LAUNCH_FAILED ? this_thread().fault.c_str() : "an error";
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = this_thread().context;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetCurrent(CUcontext context) {
  this_thread().context = context;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice, unsigned* flags, int* is_active) {
  *flags = 0;
  *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuLibraryLoadData(CUlibrary* library, const void* code, CUjit_option*, void**, unsigned,
                           CUlibraryOption*, void**, unsigned) {
  return status_of([&] {
    const std::string ptx = static_cast<const char*>(code), marker = ".target sm_";
    const size_t target = ptx.find(marker);
    if (target == ptx.npos) throw Fault("the code is not PTX");
    if (std::stoi(ptx.substr(target + marker.size(), 4)) > kArchitectures[current_device()])
      throw Fault("the PTX is for a newer GPU");
    *library = new CUlib_st{ptx, nullptr, {}};  // never deleted, so that a late use is noticed
    ++machine().loaded_libraries;
  });
}

// A library serves one kernel here, and is that kernel's handle too.
CUresult cuLibraryGetKernel(CUkernel* kernel, CUlibrary library, const char* name) {
  *kernel = reinterpret_cast<CUkernel>(library);
  return status_of([&] {
    if (!(library->kernel = parse_kernel(library->ptx, name))) throw Fault("no such kernel");
  });
}

CUresult cuLibraryUnload(CUlibrary library) {
  return status_of([&] {
    demand(library->is_loaded, "a library was unloaded twice");
    demand(this_thread().captures == 0, "a capturing thread unloaded a library");
    demand(!library->is_captured, "a library was unloaded that a graph may replay");
    for (const auto& [device, waits] : library->launched)
      demand(machine().devices[device].waits > waits, "a library was unloaded with no wait");
    *library = {{}, nullptr, {}, false};
    --machine().loaded_libraries;
  });
}

CUresult cuLaunchKernel(CUfunction function, unsigned blocks_x, unsigned blocks_y,
                        unsigned blocks_z, unsigned threads_x, unsigned threads_y,
                        unsigned threads_z, unsigned shared_bytes, CUstream stream,
                        void** arguments, void**) {
  return status_of([&] {
    CUlib_st& library = *reinterpret_cast<CUlibrary>(function);
    demand(library.is_loaded, "an unloaded kernel was launched");
    if (!created(stream) && !this_thread().context) throw Fault("the thread has no context");
    library.launched[current_device()] = machine().devices[current_device()].waits;
    library.is_captured |= capture_of(stream) != nullptr;
    submit(substitute ? parse_kernel(*substitute, library.kernel->name) : library.kernel,
           {blocks_x, blocks_y, blocks_z}, {threads_x, threads_y, threads_z}, shared_bytes,
           arguments, stream);
  });
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* found) {
#define X(name)                          \
  {                                      \
    #name, reinterpret_cast<void*>(name) \
  }
  static const std::map<std::string, void*> kFunctions = {
      X(cuGetErrorString),   X(cuCtxGetCurrent), X(cuCtxSetCurrent), X(cuLibraryLoadData),
      X(cuLibraryGetKernel), X(cuLibraryUnload), X(cuLaunchKernel),  X(cuDevicePrimaryCtxGetState)};
#undef X
  *function = kFunctions.count(name) ? kFunctions.at(name) : nullptr;
  if (found) *found = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}
