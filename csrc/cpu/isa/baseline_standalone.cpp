// The kernels of scans and of scattered sums for any processor.
#include "cpu/scratch.h"
#include "cpu/table_prefetch.h"
#include "ir/scan.h"

#include "cpu/isa/baseline.h"

namespace elemwise::baseline {

ELEMWISE_INLINE F32 to_float32(F64 low, F64 high) {
  return F32{float(low[0]), float(low[1]), float(high[0]), float(high[1])};
}

}  // namespace elemwise::baseline

#include "cpu/kernels/scan.h"
#include "cpu/kernels/scatter.h"
