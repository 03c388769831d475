#include "cuda/compiler.h"

#include <cuda.h>
#include <dlfcn.h>

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <vector>

#include "cuda/disk_cache.h"

namespace elemwise::cuda {
namespace {

constexpr uintmax_t kMostCachedBytes = 256 << 20;

// kHeaderNames and kHeaderTexts: all that a generated source may include. setup.py writes them.
#include "nvrtc_headers.inc"

void* nvrtc_symbol(const char* name) {
  // Torch comes with it and has loaded it, so the name alone finds it.
  const std::string file = "libnvrtc.so." + std::to_string(CUDA_VERSION / 1000);
  void* const library = dlopen(file.c_str(), RTLD_NOW);
  if (void* const symbol = library ? dlsym(library, name) : nullptr) return symbol;
  throw std::runtime_error(std::string("elemwise: could not load NVRTC: ") + dlerror());
}

// Declared here, since a toolkit may have neither NVRTC's header nor its library.
struct Nvrtc {
  using Program = void*;
  using Strings = const char* const*;
#define X(Result, name, ...) \
  Result (*name)(__VA_ARGS__) = reinterpret_cast<decltype(name)>(nvrtc_symbol("nvrtc" #name));
  X(const char*, GetErrorString, int)
  X(int, Version, int*, int*)
  X(int, GetNumSupportedArchs, int*)
  X(int, GetSupportedArchs, int*)
  X(int, CreateProgram, Program*, const char*, const char*, int, Strings, Strings)
  X(int, DestroyProgram, Program*)
  X(int, CompileProgram, Program, int, Strings)
  X(int, GetProgramLogSize, Program, size_t*)
  X(int, GetProgramLog, Program, char*)
  X(int, GetCUBINSize, Program, size_t*)
  X(int, GetCUBIN, Program, char*)
  X(int, GetPTXSize, Program, size_t*)
  X(int, GetPTX, Program, char*)
#undef X
};

const Nvrtc& nvrtc() {
  static const Nvrtc functions;
  return functions;
}

void check(int status, const std::string& log = "") {
  if (status == 0) return;
  throw std::runtime_error(std::string("elemwise: NVRTC failed with ") +
                           nvrtc().GetErrorString(status) + "\n" + log);
}

std::string fetch(Nvrtc::Program program, int (*get_size)(Nvrtc::Program, size_t*),
                  int (*get)(Nvrtc::Program, char*)) {
  size_t size;
  check(get_size(program, &size));
  std::string bytes(size, '\0');
  check(get(program, bytes.data()));
  return bytes;
}

// For one that is too old there is no way out, and NVRTC's error says so.
int nearest_known(int architecture) {
  int count;
  check(nvrtc().GetNumSupportedArchs(&count));
  std::vector<int> ascending(count);
  check(nvrtc().GetSupportedArchs(ascending.data()));
  const auto newer = std::upper_bound(ascending.begin(), ascending.end(), architecture);
  return newer == ascending.begin() ? architecture : newer[-1];
}

std::string run_nvrtc(const std::string& source, const std::vector<const char*>& options,
                      bool gives_ptx) {
  const Nvrtc& api = nvrtc();
  Nvrtc::Program program;
  check(api.CreateProgram(&program, source.c_str(), "fused.cu", std::size(kHeaderNames),
                          kHeaderTexts, kHeaderNames));
  const std::unique_ptr<Nvrtc::Program, decltype(api.DestroyProgram)> owner(&program,
                                                                            api.DestroyProgram);
  if (const int status = api.CompileProgram(program, options.size(), options.data()))
    check(status, fetch(program, api.GetProgramLogSize, api.GetProgramLog));
  return gives_ptx ? fetch(program, api.GetPTXSize, api.GetPTX)
                   : fetch(program, api.GetCUBINSize, api.GetCUBIN);
}

std::string key_of(const std::string& source, const std::vector<const char*>& options) {
  int major, minor;
  check(nvrtc().Version(&major, &minor));
  std::string key = std::to_string(major) + "." + std::to_string(minor);
  for (const char* option : options) (key += '\0') += option;
  for (const char* header : kHeaderTexts) (key += '\0') += header;
  return (key += '\0') += source;
}

// Empty where there is no home to keep it in.
std::filesystem::path cache_folder() {
  for (const auto& [variable, below] : {std::pair{"ELEMWISE_CACHE", ""},
                                        {"XDG_CACHE_HOME", "/torch_elemwise"},
                                        {"HOME", "/.cache/torch_elemwise"}}) {
    const char* const base = std::getenv(variable);
    if (base != nullptr && *base != '\0') return std::string(base) + below;
  }
  return {};
}

}  // namespace

std::string compile(const std::string& source, int architecture) {
  const int nearest = nearest_known(architecture);
  const bool gives_ptx = nearest != architecture;
  const std::string target = std::string("--gpu-architecture=") + (gives_ptx ? "compute_" : "sm_") +
                             std::to_string(nearest);
  // The headers have no __device__ on their constexpr functions.
  const std::vector options = {"--std=c++17", "--fmad=false", "--device-as-default-execution-space",
                               target.c_str()};
  const auto make = [&] { return run_nvrtc(source, options, gives_ptx); };
  const std::filesystem::path folder = cache_folder();
  if (folder.empty()) return make();
  return through_disk_cache(folder, kMostCachedBytes, key_of(source, options), make);
}

}  // namespace elemwise::cuda
