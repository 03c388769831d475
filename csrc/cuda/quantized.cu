#include "cuda/kernels/quantized.h"
#include "cuda/submit.h"

namespace elemwise::cuda {
namespace {

constexpr DType kConstantType = DType::kFloat64;

// Reads the stages off a quantized op's program, last to first, and lists its arguments.
QuantizedStages read_stages(const Program& program, Request& request) {
  const auto arg = [&](const Node& node, int i) -> const Node& {
    return program.nodes[node.args[i]];
  };
  const auto is = [](const Node& node, Op op) {
    return node.kind == Node::Kind::kStep && node.op == op;
  };
  const auto add_parameters = [&](const Node* step) {
    step ? request.add(arg(*step, 1), kConstantType)
         : request.add_constant(Number(1.0), kConstantType);
    step ? request.add(arg(*step, 2), kConstantType)
         : request.add_constant(Number(0.0), kConstantType);
  };
  const auto add_operand = [&](const Node& node) {
    request.add(is(node, Op::dequantize) ? arg(node, 0) : node, kConstantType);
    add_parameters(is(node, Op::dequantize) ? &node : nullptr);
  };

  QuantizedStages stages{Op::cast, false, false, {}};
  const Node* node = &program.nodes[program.outputs[0]];
  request.arguments.push_back({&request.loop.operands[0], node->dtype, 0});
  if (is(*node, Op::cast)) node = &arg(*node, 0);
  stages.dequantizes_result = is(*node, Op::dequantize) && is(arg(*node, 0), Op::quantize);
  if (stages.dequantizes_result) node = &arg(*node, 0);
  const Node* const quantize = is(*node, Op::quantize) ? node : nullptr;
  if (quantize != nullptr) {
    stages.quantizes = true;
    stages.range = quantize->range;
    node = &arg(*node, 0);
  }
  const bool has_op = node->kind == Node::Kind::kStep && node->op != Op::dequantize;
  if (has_op) stages.op = node->op;
  add_operand(has_op ? arg(*node, 0) : *node);
  add_parameters(quantize);
  if (info(stages.op).arity == 2) add_operand(arg(*node, 1));
  return stages;
}

template <class Test>
bool all_parameters(const Request& request, Test test) {
  for (size_t i = kXScale; i < request.arguments.size(); ++i) {
    if (i != kY && request.arguments[i].tensor != nullptr && !test(request.arguments[i]))
      return false;
  }
  return true;
}

// Whether an operand is a tensor with elements of this size that float32 holds, or a constant that
// it holds.
bool is_exact(const Argument& operand, int size) {
  if (operand.tensor != nullptr) return operand.has_size(size) && operand.dtype != DType::kInt32;
  const double value = bit_cast<double>(operand.constant);
  return float(value) == value;
}

// Parameters with one value per row allow 16-byte chunks of the bytes. Others are loaded for each
// element, and short chunks keep a warp's loads of them contiguous.
template <int kArity, int kXSize, int kYSize, int kOutSize>
bool try_sizes(const QuantizedStages& stages, const Request& request) {
  const Argument* const arguments = request.arguments.begin();
  const bool fits =
      info(stages.op).arity == kArity && QuantizedOps<kArity, false>::has(stages.op) &&
      is_exact(arguments[kX], kXSize) && (kArity == 1 || is_exact(arguments[kY], kYSize)) &&
      arguments[kResult].has_size(kOutSize) &&
      (kOutSize == 1 || is_float(arguments[kResult].dtype)) && stages.range.min >= INT16_MIN &&
      stages.range.max <= INT16_MAX;
  if (!fits) return false;
  constexpr int kLong = 16 / std::max({kXSize, kYSize, kOutSize}) *
                        (kXSize == 4 || kYSize == 4 || kOutSize == 4 ? 2 : 1);
  if (all_parameters(request,
                     [&](const Argument& p) { return is_repeated(request.loop, p, kLong); })) {
    submit(QuantizedBody<kArity, kXSize, kYSize, kOutSize, kLong, RowParameters<kLong>>{stages},
           request, kX);
  } else {
    submit(QuantizedBody<kArity, kXSize, kYSize, kOutSize, 4, ElementParameters<4>>{stages},
           request, kX);
  }
  return true;
}

bool suits_table(const QuantizedStages& stages, const Request& request) {
  const Argument &x = request.arguments[kX], &out = request.arguments[kResult];
  const auto has_one_value = [&](const Argument& p) {
    return std::count(p.tensor->strides, p.tensor->strides + request.loop.rank, 0) ==
           request.loop.rank;
  };
  return TableBody::has(stages.op) && x.tensor != nullptr && x.has_size(1) && out.has_size(1) &&
         all_parameters(request, has_one_value);
}

}  // namespace

void run_quantized(const Program& program, const Loop& loop, const Context& context) {
  Request request{loop, context, {}};
  const QuantizedStages stages = read_stages(program, request);
  if (suits_table(stages, request)) return submit(TableBody{stages}, request, kX);
  const bool done = try_sizes<2, 1, 1, 1>(stages, request) ||
                    try_sizes<2, 4, 1, 1>(stages, request) ||  // qNAME
                    try_sizes<1, 1, 1, 1>(stages, request) ||  // requantize
                    try_sizes<1, 4, 1, 1>(stages, request) ||
                    try_sizes<1, 2, 1, 1>(stages, request) ||  // quantize
                    try_sizes<1, 1, 1, 4>(stages, request) ||
                    try_sizes<1, 1, 1, 2>(stages, request) ||  // dequantize
                    try_sizes<1, 4, 1, 4>(stages, request);    // fake_quantize
  if (done) return;
  while (request.arguments.size() < 9) request.add_constant(Number(1.0), kConstantType);
  submit(QuantizedBody<2, kAnySize, kAnySize, kAnySize, 4, ElementParameters<4>>{stages}, request,
         kX);
}

}  // namespace elemwise::cuda
