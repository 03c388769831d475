#include "cuda/quantized.h"
#include "cuda/submit.h"

namespace elemwise::cuda {

bool try_table(const QuantizedStages& stages, const Request& request) {
  const Argument &x = request.arguments[kX], &out = request.arguments[kResult];
  const auto has_one_value = [&](const Argument& p) {
    return std::count(p.tensor->strides, p.tensor->strides + request.loop.rank, 0) ==
           request.loop.rank;
  };
  const bool fits = TableBody::has(stages.op) && x.tensor != nullptr && x.has_size(1) &&
                    out.has_size(1) && all_parameters(request, has_one_value);
  if (fits) submit(TableBody{stages, {}}, request, kX);
  return fits;
}

void run_any_quantized(const QuantizedStages& stages, Request request) {
  if (info(stages.op).arity == 1) {
    for (DType type : {DType::kFloat64, DType::kFloat32, DType::kInt64})
      request.add_constant(Number(), type);
  }
  submit(QuantizedBody<2, kAnySize, kAnySize, kAnySize, 4, ElementParameters<4>>{stages}, request,
         kX);
}

}  // namespace elemwise::cuda
