// The kernels that fill and empty tiles, for AVX2.
#ifdef __x86_64__
#include "cpu/isa/avx2.h"

#include "cpu/kernels/copy.h"
#include "cpu/kernels/iota.h"

ELEMWISE_END_TARGET
#endif
