// Compiles text to an object file, with the LLVM in llvmlite's shared library.
#pragma once

#include <functional>
#include <string>

namespace elemwise::cpu::jit {

// It takes a module of LLVM's intermediate representation, and gives a relocatable ELF file for
// this processor. It throws std::runtime_error with the cause if it cannot.
using Compiler = std::function<std::string(const std::string& text)>;

// The library is loaded at the first call. Calls must not overlap.
Compiler llvm_at(std::string library);

}  // namespace elemwise::cpu::jit
