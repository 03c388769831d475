// The kernels of products for any processor.
#include "cpu/isa/baseline.h"

#include "cpu/kernels/product.h"

constexpr elemwise::cpu::ProductKernels elemwise::cpu::kBaselineProducts =
    baseline::products::make_kernels();
