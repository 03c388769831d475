// Gives a program to the kernel that was compiled for exactly its form, or else has one generated.
#include "cuda/request.h"
#include "cuda/target.h"

namespace elemwise::cuda {
namespace {

bool is_single_op(const Program& program) {
  const Node& step = program.nodes[program.outputs[0]];
  return program.step_count() == 1 && has_formula(step.op) && !codes(step.op) && !checks(step.op) &&
         (gives_bool(step.op) ? step.dtype == DType::kBool : compute_type(step.dtype) == step.type);
}

void run_single_op(const Program& program, const Loop& loop, const Context& context) {
  const Node& step = program.nodes[program.outputs[0]];
  const Op op = step.op;
  const DType type = compute_type(step.type);
  Request request{loop, context, {}};
  request.arguments.push_back({&loop.operands[0], step.dtype, 0});
  for (int i = 0; i < step.arity(); ++i) request.add(program.nodes[step.args[i]], type);
  if (op == Op::cast) return run_cast(request);
  while (request.arguments.size() < 4) request.add_constant(Number(), type);
  switch (type) {
#define X(name, T, ...) \
  case DType::name:     \
    return run_step<T>(request, op, step.type);
    ELEMWISE_NATIVE_DTYPES(X)
#undef X
    default:
      return;
  }
}

}  // namespace

void run(const Program& program, const Loop& loop, const Context& context) {
  if (loop.row_rank != 0) return run_rows(program, loop, context);
  if (program.has_iota()) return run_fused(program, loop, context);
  if (is_single_op(program)) return run_single_op(prepare(program, CudaTarget()), loop, context);
  if (!try_quantized(program, loop, context)) run_fused(program, loop, context);
}

}  // namespace elemwise::cuda
