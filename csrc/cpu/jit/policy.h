// Decides which calls run in generated code.
#pragma once

#include "cpu/kernels.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu::jit {

enum class Mode : uint8_t {
  kNever,
  kWhenHot,  // once a program has run for about as long as compiling it takes
  kAlways,   // single ops too, which is for tests
};

// The mode starts as the variable ELEMWISE_JIT says, which may be `0` or `always`.
Mode exchange_mode(Mode mode);

// It counts the call towards its program's being hot. That goes by sizes and never by the clock,
// so that a run can be repeated.
bool should_generate(const Program& program, const Loop& loop, const KernelSet& kernels);

// Says whether a position is past int32, in which generated code counts. No other part of that
// choice depends on addresses.
bool has_large_iota(const Program& program, const Loop& loop);

}  // namespace elemwise::cpu::jit
