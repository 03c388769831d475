#include "torch/run.h"

#include "torch/coded.h"
#include "torch/elementwise.h"
#include "torch/execute.h"
#include "torch/quantized.h"
#include "torch/triangle.h"

namespace elemwise {

NodeId build(const Call& call, Builder& builder) {
  if (meets_codes(call)) return build_coded(call, builder);
  return call.signature.is_quantized() ? build_quantized(call, builder)
                                       : build_elementwise(call, builder);
}

at::TensorBase run(const Call& call) {
  if (call.signature.is_triangle() && !meets_codes(call)) return run_triangle(call);
  Builder builder;
  builder.program.outputs = {build(call, builder)};
  Destination destination;
  destination.sources = (1u << builder.inputs.size()) - 1;
  if (call.out != nullptr) destination.tensor = *call.out;
  execute(call, builder, &destination);
  return std::move(destination.tensor);
}

}  // namespace elemwise
