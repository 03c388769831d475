// Chooses, for each quantize and dequantize step, the cheapest arithmetic that is still exact.
#include <cstring>

#include "cpu/lowering.h"

namespace elemwise::cpu {
namespace {

constexpr DType kFloat32 = DType::kFloat32, kFloat64 = DType::kFloat64;

// Up to this magnitude a zero point is exact in int16 and in float32, with room for an operand.
constexpr int64_t kSmallZeroPoint = 1 << 14;

// The union of the bits of every element plus kSmallZeroPoint.
template <class T>
uint64_t offset_bits(const Loop& loop, const int64_t* strides, const char* data, int dim) {
  const auto at = [&](int64_t offset) {
    T value;
    std::memcpy(&value, data + offset, sizeof value);
    return static_cast<uint64_t>(value) + kSmallZeroPoint;
  };
  while (dim >= 0 && strides[dim] == 0) --dim;
  if (dim < 0) return at(0);
  const bool is_one_run = strides[dim] == sizeof(T) && std::count(strides, strides + dim, 0) == dim;
  uint64_t bits = 0;
  if (is_one_run) {
    for (int64_t i = 0; i < loop.sizes[dim]; ++i) bits |= at(i * sizeof(T));
  } else {
    for (int64_t i = 0; i < loop.sizes[dim]; ++i)
      bits |= offset_bits<T>(loop, strides, data + i * strides[dim], dim - 1);
  }
  return bits;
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
  const auto scan = node.dtype == DType::kInt16   ? offset_bits<int16_t>
                    : node.dtype == DType::kInt32 ? offset_bits<int32_t>
                                                  : offset_bits<int64_t>;
  return scan(loop_, operand.strides, operand.data, loop_.rank - 1) < 2 * kSmallZeroPoint;
}

// Appends the arguments from which a kernel makes a dequantize step's value, if one can.
bool Lowering::append_dequantized(const Node& node, int*& args) {
  const auto [q, scale, zero_point] = node.args;
  const DType stored = program_.nodes[q].dtype;
  if (!(stored == kFloat32 ? is_zero(zero_point) : size_of(stored) == 1 && is_small(zero_point)))
    return false;
  *args++ = value_of(q);
  *args++ = emit_.convert(value_of(scale), kFloat32);
  *args++ = emit_.convert(value_of(zero_point), DType::kInt32);
  return true;
}

int Lowering::lower_dequantize(const Node& node) {
  int args[3], *next = args;
  if (append_dequantized(node, next))
    return emit_.call(emit_.kernels.dequantize, node.dtype, args, 3);
  const auto [q, scale, zero_point] = node.args;
  int difference = value_of(q);
  if (!is_zero(zero_point)) {
    const DType exact =
        program_.nodes[q].dtype == DType::kInt16 && is_small(zero_point) ? kFloat32 : kFloat64;
    difference = emit_.step(Op::sub, exact, exact, {difference, value_of(zero_point)});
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
  const bool dequantizes =
      node.kind == Node::Kind::kStep && node.op == Op::dequantize && node.dtype == kFloat32;
  if (dequantizes && append_dequantized(node, args)) return;
  *args++ = emit_.convert(value_of(id), kFloat32);
  *args++ = emit_.constant(Number(1.0), kFloat32);
  *args++ = emit_.constant(0, DType::kInt32);
}

int Lowering::quantize_in_one_pass(const Node& node) {
  const auto [real, scale, zero_point] = node.args;
  const Node& source = program_.nodes[real];
  const bool absorbed = source.kind == Node::Kind::kStep && source.dtype == kFloat32 &&
                        source.op != Op::cast && chain_ends_[real] != real &&
                        emit_.kernels.quantized[int(source.op)].run != nullptr;
  const Op op = absorbed ? source.op : Op::cast;
  int args[kMaxKernelInputs], *next = args;
  for (int i = 0; i < info(op).arity; ++i)
    append_real_operand(absorbed ? source.args[i] : real, next);
  *next++ = inverse_scale(scale);
  *next++ = emit_.convert(value_of(zero_point), DType::kInt32);
  const int result = emit_.call(emit_.kernels.quantized[int(op)], node.dtype, args, next - args);
  emit_.at(result).immediate.range = node.range;
  return result;
}

}  // namespace elemwise::cpu
