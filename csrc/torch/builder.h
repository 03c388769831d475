// A program under construction, with the tensors that it reads.
#pragma once

#include "torch/layout.h"

namespace elemwise {

struct Builder {
  Program program;
  Inputs inputs;  // input i is loop operand i + 1
  StrideRule rule = StrideRule::kTensorsOnly;

  NodeId node(const Operand& operand, DType constant_dtype) {
    if (operand.is_by_value()) return program.constant(operand.value, constant_dtype);
    if (operand.node >= 0) return operand.node;
    inputs.emplace_back(operand.name, *operand.tensor);
    return program.input(static_cast<int>(inputs.size()), operand.dtype);
  }
};

}  // namespace elemwise
