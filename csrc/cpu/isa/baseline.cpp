// The kernels for any processor.
#include "cpu/isa/baseline.h"

#include "cpu/kernels/kernel_set.h"

constexpr elemwise::cpu::KernelSet elemwise::cpu::kBaseline = baseline::make_kernel_set("baseline");
