#include "torch/run.h"

#include "torch/elementwise.h"
#include "torch/quantized.h"
#include "torch/result.h"
#include "torch/triangle.h"

namespace elemwise {

NodeId build(const Call& call, Builder& builder) {
  return call.signature.kind == Signature::Kind::kElementwise ? build_elementwise(call, builder)
                                                              : build_quantized(call, builder);
}

at::TensorBase run(const Call& call) {
  if (call.signature.is_triangle()) return run_triangle(call);
  Builder builder;
  builder.program.outputs = {build(call, builder)};
  return run_program(call, builder.program, builder.inputs, builder.rule);
}

}  // namespace elemwise
