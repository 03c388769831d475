// The kernels for AVX-512 F, BW, DQ and VL.
#ifdef __x86_64__
#include "cpu/isa/avx512.h"

#include "cpu/kernels/kernel_set.h"

constexpr elemwise::cpu::KernelSet elemwise::cpu::kAvx512 = avx512::make_kernel_set(
    "avx512",
    {64, 1,
     R"("target-features"="+avx2,+fma,+f16c,+prfchw,+avx512f,+avx512bw,+avx512dq,+avx512vl" )"
     R"("tune-cpu"="x86-64-v4" "prefer-vector-width"="512" "min-legal-vector-width"="512")"},
    &kAvx2);

ELEMWISE_END_TARGET
#endif
