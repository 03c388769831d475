#include "cuda/quantized_sizes.h"

namespace elemwise::cuda {

// qadd and the like.
bool try_two_operands(const QuantizedStages& stages, const Request& request) {
  return try_sizes<2, 1, 1, 1>(stages, request) || try_sizes<2, 4, 1, 1>(stages, request);
}

}  // namespace elemwise::cuda
