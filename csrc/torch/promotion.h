// PyTorch's rules for the dtype of a result.
#pragma once

#include "torch/call.h"

namespace elemwise {

DType promote(DType a, DType b);
DType default_float_dtype(const Call& call);

// torch.result_type: tensors with dimensions outrank 0-dim ones, which outrank numbers, unless the
// lower rank is of a higher kind (bool, integer, float). Absent operands are skipped.
DType common_dtype(const Call& call, const Operand* begin, const Operand* end);

}  // namespace elemwise
