// The kernels for 64-bit Arm.
#ifdef __aarch64__
#include "cpu/isa/neon.h"

#include "cpu/kernels/kernel_set.h"

constexpr elemwise::cpu::KernelSet elemwise::cpu::kNeon =
    neon::make_kernel_set("neon", {16, 4, R"("target-features"="+neon")"});

#endif
