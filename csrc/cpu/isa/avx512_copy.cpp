// The kernels that fill and empty tiles, for AVX-512.
#ifdef __x86_64__
#include "cpu/isa/avx512.h"

#include "cpu/kernels/copy.h"
#include "cpu/kernels/iota.h"

ELEMWISE_END_TARGET
#endif
