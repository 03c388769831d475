// The kernels of products for 64-bit Arm.
#ifdef __aarch64__
#include "cpu/isa/neon.h"

#include "cpu/kernels/product.h"

constexpr elemwise::cpu::ProductKernels elemwise::cpu::kNeonProducts =
    neon::products::make_kernels();

#endif
