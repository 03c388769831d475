// Runs a look-up, or its gradient, on the CPU.
#pragma once

#include <iosfwd>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/look_up.h"

namespace elemwise::cpu {

// Each element of a table takes its terms in the order of the loop, on any number of threads. False
// if an index was out of range.
bool run(const LookUp& look_up, const KernelSet& kernels, const Pool& pool, std::ostream* plan);

}  // namespace elemwise::cpu
