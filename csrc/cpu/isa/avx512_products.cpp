// The kernels of products for AVX-512.
#ifdef __x86_64__
#include "cpu/isa/avx512.h"

#include "cpu/kernels/product.h"

constexpr elemwise::cpu::ProductKernels elemwise::cpu::kAvx512Products =
    avx512::products::make_kernels();

ELEMWISE_END_TARGET
#endif
