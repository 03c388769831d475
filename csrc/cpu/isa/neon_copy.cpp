// The kernels that fill and empty tiles, for 64-bit Arm.
#ifdef __aarch64__
#include "cpu/isa/neon.h"

#include "cpu/kernels/copy.h"
#include "cpu/kernels/iota.h"

#endif
