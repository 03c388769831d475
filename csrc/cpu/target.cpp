#include "cpu/target.h"

#include <cstring>

#include "cpu/kernels.h"

namespace elemwise::cpu {
namespace {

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

bool CpuTarget::loads(Op op, DType from, DType type) const {
  return has_formula(op) && cpu::loads(op, from, type);
}

bool GeneratedTarget::loads(Op op, DType from, DType type) const {
  return has_formula(op) && cpu::loads(op, from, type);
}

ZeroPoint GeneratedTarget::classify(const Node& node) const {
  if (node.kind != Node::Kind::kConstant)
    return size_of(node.dtype) == 1 ? ZeroPoint::kSmall : ZeroPoint::kAny;
  if (node.element == 0) return ZeroPoint::kZero;
  return std::abs(node.number().to_double()) <= kSmallZeroPoint ? ZeroPoint::kSmall
                                                                : ZeroPoint::kAny;
}

// PT2E keeps 8-bit zero points in int64 tensors, so the dtype alone would not do.
ZeroPoint CpuTarget::classify(const Node& node) const {
  const ZeroPoint known = GeneratedTarget().classify(node);
  if (known != ZeroPoint::kAny || node.kind != Node::Kind::kInput || node.is_iota) return known;
  const Strided& operand = loop_.operands[node.operand];
  const auto scan = node.dtype == DType::kInt16   ? offset_bits<int16_t>
                    : node.dtype == DType::kInt32 ? offset_bits<int32_t>
                                                  : offset_bits<int64_t>;
  const uint64_t bits = scan(loop_, operand.strides, operand.data, loop_.rank - 1);
  return bits < 2 * kSmallZeroPoint ? ZeroPoint::kSmall : ZeroPoint::kAny;
}

bool GeneratedTarget::keeps_whole(Op op, DType stored, ZeroPoint zero_point) const {
  return op == Op::quantize && size_of(stored) == 1 && zero_point != ZeroPoint::kAny;
}

bool CpuTarget::keeps_whole(Op, DType stored, ZeroPoint zero_point) const {
  if (stored == DType::kFloat32) return zero_point == ZeroPoint::kZero;
  return size_of(stored) == 1 && zero_point != ZeroPoint::kAny;
}

}  // namespace elemwise::cpu
