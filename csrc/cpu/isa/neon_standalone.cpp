// The kernels of scans and of scattered sums for 64-bit Arm.
#ifdef __aarch64__
#include "cpu/scratch.h"
#include "cpu/table_prefetch.h"
#include "ir/scan.h"

#include "cpu/isa/neon.h"

namespace elemwise::neon {

ELEMWISE_INLINE F32 to_float32(F64 low, F64 high) {
  return vcvt_high_f32_f64(vcvt_f32_f64(low), high);
}

}  // namespace elemwise::neon

#include "cpu/kernels/scan.h"
#include "cpu/kernels/scatter.h"

#endif
