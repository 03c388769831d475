// The kernels of scans and of scattered sums for AVX2.
#ifdef __x86_64__
#include "cpu/scratch.h"
#include "cpu/table_prefetch.h"
#include "ir/scan.h"

#include "cpu/isa/avx2.h"

namespace elemwise::avx2 {

ELEMWISE_INLINE F32 to_float32(F64 low, F64 high) {
  return _mm256_set_m128(_mm256_cvtpd_ps(high), _mm256_cvtpd_ps(low));
}

}  // namespace elemwise::avx2

#include "cpu/kernels/scan.h"
#include "cpu/kernels/scatter.h"

ELEMWISE_END_TARGET
#endif
