// Recognises the program of one quantized op, and chooses its kernel.
#include "cuda/quantized.h"

namespace elemwise::cuda {
namespace {

constexpr DType kFloat32 = DType::kFloat32, kFloat64 = DType::kFloat64;

// Reads a program from its output backwards, and lists the arguments in the kernels' order. A
// program has no dead nodes, so a match accounts for all of them.
class StageReader {
 public:
  StageReader(const Program& program, Request& request) : program_(program), request_(request) {}

  QuantizedStages stages{Op::cast, false, false, {}};

  bool read() {
    const Node* node = &program_.nodes[program_.outputs[0]];
    request_.arguments.push_back({&request_.loop.operands[0], node->dtype, 0});
    if (is(*node, Op::quantize)) return read_quantize(*node);
    if (is(*node, Op::cast) && node->dtype == kFloat64 && arg(*node, 0).dtype == kFloat32)
      node = &arg(*node, 0);
    if (!is(*node, Op::dequantize)) return false;
    const Node& source = arg(*node, 0);
    if (!is(source, Op::quantize))
      return add_stored(source) && add_parameters(*node) && add_identity();
    stages.dequantizes_result = true;
    const bool shares_parameters = std::equal(node->args + 1, node->args + 3, source.args + 1);
    return shares_parameters && is_leaf(arg(source, 0)) && read_quantize(source);
  }

 private:
  static bool is_leaf(const Node& node) { return node.kind != Node::Kind::kStep; }
  static bool is(const Node& node, Op op) { return !is_leaf(node) && node.op == op; }

  const Node& arg(const Node& step, int i) const { return program_.nodes[step.args[i]]; }

  bool read_quantize(const Node& quantize) {
    stages.quantizes = true;
    stages.range = quantize.range;
    const Node& real = arg(quantize, 0);
    if (is_leaf(real)) return add_stored(real) && add_identity() && add_parameters(quantize);
    if (real.op == Op::dequantize) return add_dequantized(real) && add_parameters(quantize);
    stages.op = real.op;
    return QuantizedOps<2, true>::has(real.op) && real.type == kFloat32 && real.dtype == kFloat32 &&
           add_dequantized(arg(real, 0)) && add_parameters(quantize) &&
           (info(real.op).arity == 1 || add_dequantized(arg(real, 1)));
  }

  bool add_dequantized(const Node& node) {
    return is(node, Op::dequantize) && node.dtype == kFloat32 && add_stored(arg(node, 0)) &&
           add_parameters(node);
  }

  bool add_stored(const Node& node) {
    return node.dtype != DType::kBool && node.dtype != DType::kInt64 && add_leaf(node, kFloat64);
  }

  bool add_parameters(const Node& step) {
    return is_integer(arg(step, 2).dtype) && add_leaf(arg(step, 1), kFloat32) &&
           add_leaf(arg(step, 2), DType::kInt64);
  }

  // The parameters of a stage that the op lacks.
  bool add_identity() {
    request_.add_constant(Number(1.0), kFloat32);
    request_.add_constant(Number(), DType::kInt64);
    return true;
  }

  bool add_leaf(const Node& node, DType constant_type) {
    if (is_leaf(node)) request_.add(node, constant_type);
    return is_leaf(node);
  }

  const Program& program_;
  Request& request_;
};

}  // namespace

bool try_quantized(const Program& program, const Loop& loop, const Context& context) {
  Request request{loop, context, {}};
  StageReader reader(program, request);
  if (program.outputs.size() != 1 || !reader.read()) return false;
  for (const auto attempt : {try_table, try_two_operands, try_to_bytes, try_to_floats}) {
    if (attempt(reader.stages, request)) return true;
  }
  run_any_quantized(reader.stages, request);
  return true;
}

}  // namespace elemwise::cuda
