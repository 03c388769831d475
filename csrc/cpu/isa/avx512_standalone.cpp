// The kernels of scans and of scattered sums for AVX-512.
#ifdef __x86_64__
#include "cpu/scratch.h"
#include "cpu/table_prefetch.h"
#include "ir/scan.h"

#include "cpu/isa/avx512.h"

namespace elemwise::avx512 {

ELEMWISE_INLINE F32 to_float32(F64 low, F64 high) {
  return _mm512_insertf32x8(_mm512_castps256_ps512(_mm512_cvtpd_ps(low)), _mm512_cvtpd_ps(high), 1);
}

}  // namespace elemwise::avx512

#include "cpu/kernels/scan.h"
#include "cpu/kernels/scatter.h"

ELEMWISE_END_TARGET
#endif
