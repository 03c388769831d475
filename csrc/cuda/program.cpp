#include <stdexcept>

#include "cuda/request.h"
#include "plan/short_forms.h"

namespace elemwise::cuda {

void run(const Program& program, const Loop& loop, const Context& context) {
  const auto is_step = [](const Node& node) { return node.kind == Node::Kind::kStep; };
  const auto is_quantized = [&](const Node& node) {
    return is_step(node) && (node.op == Op::quantize || node.op == Op::dequantize);
  };
  if (std::any_of(program.nodes.begin(), program.nodes.end(), is_quantized))
    return run_quantized(program, loop, context);
  if (std::count_if(program.nodes.begin(), program.nodes.end(), is_step) != 1) {
    throw std::logic_error("elemwise: CUDA kernels exist only for single and quantized ops");
  }

  const Node& step = program.nodes[program.outputs[0]];
  const Op op = short_form(program, step);
  const DType type = compute_type(step.type);
  Request request{loop, context, {}};
  request.arguments.push_back({&loop.operands[0], step.dtype, 0});
  for (int i = 0; i < info(op).arity; ++i) request.add(program.nodes[step.args[i]], type);
  if (op == Op::cast) return run_cast(request);
  while (request.arguments.size() < 4) request.add_constant(Number(), type);
  switch (type) {
#define X(name, T)  \
  case DType::name: \
    return run_step<T>(request, op, step.type);
    ELEMWISE_NATIVE_DTYPES(X)
#undef X
    default:
      return;
  }
}

}  // namespace elemwise::cuda
