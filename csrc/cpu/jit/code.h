// Loads a compiled kernel into memory.
#pragma once

#include <memory>
#include <string>

#include "cpu/jit/spec.h"

namespace elemwise::cpu::jit {

// Its pages are first writable and then executable, and never both.
class Code {
 public:
  // It takes an ELF file with one function and no undefined symbol. It throws std::runtime_error
  // with the cause if the system forbids executable memory.
  explicit Code(const std::string& object);

  KernelFunction function() const { return function_; }

 private:
  struct Unmap {
    size_t bytes;
    void operator()(char* pages) const;
  };

  std::unique_ptr<char, Unmap> pages_;
  KernelFunction function_ = nullptr;
};

}  // namespace elemwise::cpu::jit
