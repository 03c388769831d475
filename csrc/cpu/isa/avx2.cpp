// The kernels for AVX2 with FMA and F16C.
#ifdef __x86_64__
#include "cpu/isa/avx2.h"

#include "cpu/kernels/kernel_set.h"

constexpr elemwise::cpu::KernelSet elemwise::cpu::kAvx2 = avx2::make_kernel_set(
    "avx2", {32, 4, R"("target-features"="+avx2,+fma,+f16c" "tune-cpu"="x86-64-v3")"});

ELEMWISE_END_TARGET
#endif
