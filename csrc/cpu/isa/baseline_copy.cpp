// The kernels that fill and empty tiles, for any processor.
#include "cpu/isa/baseline.h"

#include "cpu/kernels/copy.h"
#include "cpu/kernels/iota.h"
