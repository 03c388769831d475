// The kernels of products for AVX2.
#ifdef __x86_64__
#include "cpu/isa/avx2.h"

#include "cpu/kernels/product.h"

constexpr elemwise::cpu::ProductKernels elemwise::cpu::kAvx2Products =
    avx2::products::make_kernels();

ELEMWISE_END_TARGET
#endif
