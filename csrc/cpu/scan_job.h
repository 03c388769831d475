// Runs a scan on the CPU.
#pragma once

#include <iosfwd>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/scan.h"

namespace elemwise::cpu {

// Floats are combined in float64, one after another, as PyTorch combines float32.
void run(const Scan& scan, const KernelSet& kernels, const Pool& pool, std::ostream* plan);

}  // namespace elemwise::cpu
