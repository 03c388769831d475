// llvmlite's C functions are called directly. So compiling takes neither Python nor its lock, and a
// server without Python can do it too. We share no LLVM object with Numba, which may be running.
#include "cpu/jit/llvm.h"

#include <dlfcn.h>

#include <memory>
#include <stdexcept>

namespace elemwise::cpu::jit {
namespace {

// These come with llvmlite 0.44 and 0.50, whose C functions are known to be as they are used here.
constexpr unsigned kOldestLlvm = 15, kNewestLlvm = 22;

#ifdef __aarch64__
constexpr const char *kTriple = "aarch64-unknown-linux-gnu", *kProcessor = "generic";
#else
constexpr const char *kTriple = "x86_64-unknown-linux-gnu", *kProcessor = "x86-64";
#endif

class Llvm {
 public:
  explicit Llvm(const std::string& path) : library_(dlopen(path.c_str(), RTLD_LAZY | RTLD_LOCAL)) {
    if (library_ == nullptr) throw std::runtime_error(dlerror());
    const unsigned major = call<unsigned>("GetVersionInfo") >> 16;
    if (major < kOldestLlvm || major > kNewestLlvm)
      throw std::runtime_error(path + " has LLVM " + std::to_string(major) +
                               ", which is not supported");
    call<void>("InitializeNativeTarget");
    call<void>("InitializeNativeAsmPrinter");
    void* const target = checked("GetTargetFromTriple", kTriple);
    machine_ = call<void*>("CreateTargetMachine", target, kTriple, kProcessor, /*features=*/"",
                           /*level=*/2, "pic", "small", /*prints=*/0, /*is_jit=*/0, /*abi=*/"");
    if (machine_ == nullptr) throw std::runtime_error("LLVM has no target machine");
  }

  std::string compile(const std::string& text) const {
    const Owned context =
        owned(call<void*>("ContextCreate", /*opaque_pointers=*/true), "ContextDispose");
    const Owned module =
        owned(checked("ParseAssembly", context.get(), text.c_str()), "DisposeModule");
    // Code generation aborts on a module that is not valid.
    const char* error = nullptr;
    if (call<int>("VerifyModule", module.get(), &error) != 0) throw std::runtime_error(error);
    const Owned buffer =
        owned(checked("TargetMachineEmitToMemory", machine_, module.get(), /*as_object=*/1),
              "DisposeMemoryBuffer");
    return {call<const char*>("GetBufferStart", buffer.get()),
            call<size_t>("GetBufferSize", buffer.get())};
  }

 private:
  using Owned = std::unique_ptr<void, void (*)(void*)>;

  template <class Function>
  Function* function(const std::string& name) const {
    void* const found = dlsym(library_, ("LLVMPY_" + name).c_str());
    if (found == nullptr) throw std::runtime_error(dlerror());
    return reinterpret_cast<Function*>(found);
  }

  template <class Result, class... Args>
  Result call(const char* name, Args... args) const {
    return function<Result(Args...)>(name)(args...);
  }

  // Calls a function that gives null on failure, and has its message as a last parameter.
  template <class... Args>
  void* checked(const char* name, Args... args) const {
    const char* error = nullptr;
    void* const result = call<void*>(name, args..., &error);
    if (result == nullptr) throw std::runtime_error(error ? error : name);
    return result;
  }

  Owned owned(void* object, const char* disposer) const {
    return {object, function<void(void*)>(disposer)};
  }

  void* const library_;
  void* machine_;
};

}  // namespace

Compiler llvm_at(std::string library) {
  return [library = std::move(library),
          llvm = std::shared_ptr<Llvm>()](const std::string& text) mutable {
    if (!llvm) llvm = std::make_shared<Llvm>(library);
    return llvm->compile(text);
  };
}

}  // namespace elemwise::cpu::jit
