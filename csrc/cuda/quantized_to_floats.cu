#include "cuda/quantized_sizes.h"

namespace elemwise::cuda {

// dequantize and fake_quantize.
bool try_to_floats(const QuantizedStages& stages, const Request& request) {
  return try_sizes<1, 1, 1, 4>(stages, request) || try_sizes<1, 1, 1, 2>(stages, request) ||
         try_sizes<1, 4, 1, 4>(stages, request);
}

}  // namespace elemwise::cuda
