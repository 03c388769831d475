// Gives a program to the kernel that was compiled for exactly its form, or else has one generated.
#include "cuda/request.h"
#include "passes/short_forms.h"

namespace elemwise::cuda {
namespace {

bool is_single_op(const Program& program) {
  const auto is_step = [](const Node& node) { return node.kind == Node::Kind::kStep; };
  const Node& step = program.nodes[program.outputs[0]];
  return std::count_if(program.nodes.begin(), program.nodes.end(), is_step) == 1 &&
         step.op != Op::quantize && step.op != Op::dequantize &&
         (gives_bool(step.op) ? step.dtype == DType::kBool : compute_type(step.dtype) == step.type);
}

void run_single_op(const Program& program, const Loop& loop, const Context& context) {
  const Node& step = program.nodes[program.outputs[0]];
  const Op op = short_form(program, step);
  const DType type = compute_type(step.type);
  Request request{loop, context, {}};
  request.arguments.push_back({&loop.operands[0], step.dtype, 0});
  for (int i = 0; i < info(op).arity; ++i) {
    Node arg = program.nodes[step.args[i]];
    if (arg.kind == Node::Kind::kConstant && is_half(step.type)) {
      arg.element = Number::load(&arg.element, arg.dtype).to_element(step.type);
      arg.dtype = step.type;
    }
    request.add(arg, type);
  }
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

}  // namespace

void run(const Program& program, const Loop& loop, const Context& context) {
  if (is_single_op(program)) return run_single_op(program, loop, context);
  if (!try_quantized(program, loop, context)) run_fused(program, loop, context);
}

}  // namespace elemwise::cuda
