#include "passes/quantization.h"

namespace elemwise {
namespace {

constexpr DType kFloat32 = DType::kFloat32;

// The type in which a zero point meets values of `stored` with no rounding but the result's.
DType exact_type(DType stored, ZeroPoint zero_point) {
  const bool fits = (size_of(stored) <= 2 || stored == kFloat32) && zero_point != ZeroPoint::kAny;
  return fits ? kFloat32 : DType::kFloat64;
}

NodeId reciprocal(NodeId scale, Converter& to) {
  if (to.program.nodes[scale].kind != Node::Kind::kConstant)
    return to.step(Op::reciprocal, kFloat32, kFloat32, {scale});
  const auto rounded = static_cast<float>(to.program.nodes[scale].number().to_double());
  return to.program.constant(Number(double{1 / rounded}), kFloat32);
}

NodeId whole(Op op, DType type, DType dtype, const NodeId (&args)[3], Converter& to) {
  const NodeId scale = to.argument(op, args[1], kFloat32),
               zero_point = to.argument(op, args[2], DType::kInt32);
  return to.program.step(op, type, dtype, {args[0], scale, zero_point});
}

}  // namespace

NodeId expand_quantize(const Node& step, const NodeId (&args)[3], Converter& to) {
  const auto [real, scale, zero_point] = args;
  const ZeroPoint size = to.target.classify(to.program.nodes[zero_point]);
  const DType exact = exact_type(step.dtype, size);
  const NodeId inverse = reciprocal(scale, to);
  if (to.target.keeps_whole(step.op, step.dtype, size)) {
    const NodeId x = to.argument(Op::quantize_by, real, kFloat32);
    const NodeId id = whole(Op::quantize_by, exact, step.dtype, {x, inverse, zero_point}, to);
    to.program.nodes[id].range = step.range;
    return id;
  }
  const Op round = step.range.ties_away ? Op::product_away : Op::product_even;
  const auto bound = [&](int64_t value) { return to.program.constant(Number(value), exact); };
  NodeId level = to.step(round, kFloat32, kFloat32, {real, inverse});
  level = to.step(Op::add, exact, exact, {level, zero_point});
  level = to.step(Op::bound, exact, exact, {level, bound(step.range.min), bound(step.range.max)});
  return to.step(Op::cast, step.dtype, step.dtype, {level});
}

NodeId expand_dequantize(const Node& step, const NodeId (&args)[3], Converter& to) {
  const auto [q, scale, zero_point] = args;
  const DType stored = to.program.nodes[q].dtype;
  const ZeroPoint size = to.target.classify(to.program.nodes[zero_point]);
  if (to.target.keeps_whole(step.op, stored, size))
    return whole(step.op, step.type, step.dtype, args, to);
  const DType exact = exact_type(stored, size);
  const NodeId level =
      size == ZeroPoint::kZero ? q : to.step(Op::sub, exact, exact, {q, zero_point});
  return to.step(Op::mul, kFloat32, step.dtype, {level, scale});
}

}  // namespace elemwise
