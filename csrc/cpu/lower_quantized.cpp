// Chooses, for each quantize and dequantize step, the cheapest arithmetic that is still exact.
#include <cstring>

#include "cpu/lowering.h"

namespace elemwise::cpu {
namespace {

constexpr DType kFloat32 = DType::kFloat32, kFloat64 = DType::kFloat64;

// Up to this magnitude a zero point is exact in int16 and in float32, with room for an operand.
constexpr int64_t kSmallZeroPoint = 1 << 14;

template <class T>
bool all_small(const Loop& loop, const int64_t* strides, const char* data, int dim) {
  while (dim >= 0 && strides[dim] == 0) --dim;
  const int64_t count = dim < 0 ? 1 : loop.sizes[dim], stride = dim < 0 ? 0 : strides[dim];
  const bool innermost =
      std::all_of(strides, strides + std::max(dim, 0), [](int64_t s) { return s == 0; });
  bool small = true;
  for (int64_t i = 0; i < count; ++i, data += stride) {
    T value;
    std::memcpy(&value, data, sizeof value);
    small &= innermost ? value >= -kSmallZeroPoint && value <= kSmallZeroPoint
                       : all_small<T>(loop, strides, data, dim - 1);
  }
  return small;
}

}  // namespace

bool Lowering::is_zero(NodeId id) const {
  return program_.nodes[id].kind == Node::Kind::kConstant && program_.nodes[id].element == 0;
}

// PT2E keeps 8-bit zero points in int64 tensors, so the dtype alone would not do.
bool Lowering::is_small(NodeId zero_point) const {
  const Node& node = program_.nodes[zero_point];
  if (size_of(node.dtype) == 1) return true;
  if (node.kind == Node::Kind::kConstant) {
    return std::abs(Number::load(&node.element, node.dtype).to_double()) <= kSmallZeroPoint;
  }
  if (node.kind != Node::Kind::kInput) return false;
  const Strided& operand = loop_.operands[node.operand];
  const auto scan = node.dtype == DType::kInt16   ? all_small<int16_t>
                    : node.dtype == DType::kInt32 ? all_small<int32_t>
                                                  : all_small<int64_t>;
  return scan(loop_, operand.strides, operand.data, loop_.rank - 1);
}

int Lowering::lower_dequantize(const Node& node) {
  const auto [q, scale, zero_point] = node.args;
  const DType stored = program_.nodes[q].dtype;
  int difference = value_of(q);
  if (is_integer(stored) && size_of(stored) <= 2 && is_small(zero_point)) {
    return emit_.step(Op::offset_product, kFloat32, node.dtype,
                      {difference, value_of(scale), emit_.convert(value_of(zero_point), kFloat32)});
  }
  if (!is_zero(zero_point)) {
    difference = emit_.step(Op::sub, kFloat64, kFloat64, {difference, value_of(zero_point)});
  }
  return emit_.step(Op::mul, kFloat32, node.dtype, {difference, value_of(scale)});
}

int Lowering::inverse_scale(NodeId id) {
  const int scale = emit_.convert(value_of(id), kFloat32);
  if (!emit_.is_constant(scale)) return emit_.step(Op::reciprocal, kFloat32, kFloat32, {scale});
  return emit_.constant(Number(double{1 / float(emit_.number(scale).to_double())}), kFloat32);
}

int Lowering::lower_quantize(const Node& node) {
  const auto [real, scale, zero_point] = node.args;
  const bool small = is_small(zero_point);
  if (small && size_of(node.dtype) == 1) return quantize_in_one_pass(node);

  const Op round = node.range.ties_away ? Op::product_away : Op::product_even;
  int result = emit_.step(round, kFloat32, kFloat32, {value_of(real), inverse_scale(scale)});
  const DType exact = small && size_of(node.dtype) == 2 ? kFloat32 : kFloat64;
  result = emit_.step(Op::add, exact, exact, {result, value_of(zero_point)});
  const auto bound = [&](int64_t value) { return emit_.constant(Number(value), exact); };
  result =
      emit_.step(Op::bound, exact, exact, {result, bound(node.range.min), bound(node.range.max)});
  return emit_.convert(result, node.dtype);
}

// Appends the three arguments from which a quantized kernel makes the value of a node.
void Lowering::append_real_operand(NodeId id, int*& args) {
  const Node& node = program_.nodes[id];
  if (node.kind == Node::Kind::kStep && node.op == Op::dequantize && node.dtype == kFloat32) {
    const auto [q, scale, zero_point] = node.args;
    const DType stored = program_.nodes[q].dtype;
    if (stored == kFloat32 ? is_zero(zero_point) : size_of(stored) == 1 && is_small(zero_point)) {
      *args++ = value_of(q);
      *args++ = emit_.convert(value_of(scale), kFloat32);
      *args++ = emit_.convert(value_of(zero_point), DType::kInt32);
      return;
    }
  }
  *args++ = emit_.convert(value_of(id), kFloat32);
  *args++ = emit_.constant(Number(1.0), kFloat32);
  *args++ = emit_.constant(0, DType::kInt32);
}

int Lowering::quantize_in_one_pass(const Node& node) {
  const auto [real, scale, zero_point] = node.args;
  const Node& source = program_.nodes[real];
  const bool absorbed = source.kind == Node::Kind::kStep && source.dtype == kFloat32 &&
                        source.op != Op::cast &&
                        emit_.kernels.quantized[int(source.op)].run != nullptr;
  const Op op = absorbed ? source.op : Op::cast;
  int args[kMaxKernelInputs], *next = args;
  for (int i = 0; i < info(op).arity; ++i)
    append_real_operand(absorbed ? source.args[i] : real, next);
  *next++ = inverse_scale(scale);
  *next++ = emit_.convert(value_of(zero_point), DType::kInt16);
  const int result = emit_.call(emit_.kernels.quantized[int(op)], node.dtype, args, next - args);
  emit_.at(result).immediate.range = node.range;
  return result;
}

}  // namespace elemwise::cpu
