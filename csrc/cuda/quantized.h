// The kernels of the quantized ops, a group to each quantized_*.cu so that they compile side by
// side. A function that returns false has found no kernel for the request, and done nothing.
#pragma once

#include "cuda/kernels/quantized.h"
#include "cuda/request.h"

namespace elemwise::cuda {

bool try_table(const QuantizedStages& stages, const Request& request);
bool try_two_operands(const QuantizedStages& stages, const Request& request);
bool try_to_bytes(const QuantizedStages& stages, const Request& request);
bool try_to_floats(const QuantizedStages& stages, const Request& request);
void run_any_quantized(const QuantizedStages& stages, Request request);

template <class Test>
bool all_parameters(const Request& request, Test test) {
  for (size_t i = kXScale; i < request.arguments.size(); ++i) {
    if (i != kY && request.arguments[i].tensor != nullptr && !test(request.arguments[i]))
      return false;
  }
  return true;
}

}  // namespace elemwise::cuda
