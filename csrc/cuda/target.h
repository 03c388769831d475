// What CUDA kernels do by themselves.
#pragma once

#include "cuda/kernels/quantize_one.h"
#include "passes/prepare.h"

namespace elemwise::cuda {

class CudaTarget final : public Target {
 public:
  bool loads(Op, DType, DType) const override { return true; }
  bool keeps_whole(Op op, DType, ZeroPoint) const override { return op == Op::quantize; }

  // Never kZero, since a number's value must not choose the kernel. A number is checked against the
  // quantized dtype beforehand, so it is always small where that matters.
  ZeroPoint classify(const Node& node) const override {
    const bool is_small = node.kind == Node::Kind::kConstant
                              ? std::abs(node.number().to_double()) <= kSmallZeroPoint
                              : size_of(node.dtype) <= 2;
    return is_small ? ZeroPoint::kSmall : ZeroPoint::kAny;
  }
};

}  // namespace elemwise::cuda
