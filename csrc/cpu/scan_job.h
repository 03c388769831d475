// Runs a scan on the CPU.
#pragma once

#include <iosfwd>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/scan.h"

namespace elemwise::cpu {

// Floats are combined in float64, one after another, as PyTorch combines float32. Only a long row
// whose product alone is kept has another order; see kernels/whole_products.h.
void run(const Scan& scan, const KernelSet& kernels, const Pool& pool, std::ostream* plan);

}  // namespace elemwise::cpu
