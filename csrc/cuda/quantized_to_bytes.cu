#include "cuda/quantized_sizes.h"

namespace elemwise::cuda {

// requantize, qrelu and quantize.
bool try_to_bytes(const QuantizedStages& stages, const Request& request) {
  return try_sizes<1, 1, 1, 1>(stages, request) || try_sizes<1, 4, 1, 1>(stages, request) ||
         try_sizes<1, 2, 1, 1>(stages, request);
}

}  // namespace elemwise::cuda
