// Compiles kernels, and keeps those that were used last. Any thread may call these, also after
// fork.
#pragma once

#include "cpu/jit/code.h"
#include "cpu/jit/llvm.h"

namespace elemwise::cpu::jit {

inline constexpr size_t kMostKernels = 1024;

// It also forgets an earlier failure.
void set_compiler(Compiler compiler);

// A kernel together with the constants of one program.
struct Bound {
  std::shared_ptr<const Code> code;
  std::vector<uint64_t> constants;

  explicit operator bool() const { return code != nullptr; }
  bool operator()(char* const* data, const int64_t* row_strides, int64_t rows, int64_t cols) const {
    return code->function()(data, row_strides, rows, cols, constants.data());
  }
};

// The result is empty if the kernel cannot be made. Nothing is compiled after that.
Bound kernel_for(const KernelSpec& spec);

// Says whether there is a compiler, and it has not failed.
bool can_compile();

struct Statistics {
  int64_t compiled = 0;
  double seconds = 0;
  std::string failure;  // why compiling has stopped, if it has
};
Statistics statistics();

}  // namespace elemwise::cpu::jit
