// What the quantized ops accept. Values in tensors with dimensions are never checked: on a GPU
// that would need a sync.
#pragma once

#include "ir/program.h"
#include "torch/call.h"

namespace elemwise {

// The dtype in which an operand counts as stored: int32 or float32 for a number.
DType stored_dtype(const Operand& operand);

void check_quantized_operand(const Call& call, const Operand& operand);
void check_scale(const Call& call, const Operand& scale);
void check_zero_point(const Call& call, const Operand& zero_point, DType quantized);
DType checked_quantized_dtype(const Call& call, DType dtype, const char* name);
QuantRange checked_range(const Call& call, DType dtype);

}  // namespace elemwise
