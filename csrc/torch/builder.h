// A program under construction, with the tensors that it reads.
#pragma once

#include "torch/layout.h"

namespace elemwise {

struct Builder {
  Program program;
  Inputs inputs;  // input nodes hold positions among these
  StrideRule rule = StrideRule::kTensorsOnly;
  bool is_script = false;  // and so may have steps that an output does not need

  NodeId node(const Operand& operand, DType constant_dtype) {
    if (operand.is_by_value()) return program.constant(operand.value, constant_dtype);
    if (operand.node >= 0) return operand.node;
    inputs.emplace_back(operand.name, *operand.tensor);
    return program.input(static_cast<int>(inputs.size()) - 1, operand.dtype);
  }
};

}  // namespace elemwise
