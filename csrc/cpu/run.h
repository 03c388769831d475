// Runs a program on the CPU, in generated code where that pays and in precompiled kernels
// otherwise.
#pragma once

#include <iosfwd>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu {

// `loop` is simplified, and is not empty. An output may be the same view as any inputs, and all
// outputs are then computed from the old values. It shares no byte with an operand in any other
// way. False if a step failed.
bool run(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
         std::ostream* plan);

}  // namespace elemwise::cpu
