// The formula of docs/reference/quantization.md as steps, in the cheapest exact arithmetic.
#pragma once

#include "passes/conversions.h"

namespace elemwise {

// `args` are the step's arguments in the new program. A step that the target keeps whole gets a
// float32 scale and an int32 zero point. Quantizing then becomes `quantize_by`, which takes the
// scale's reciprocal.
NodeId expand_quantize(const Node& step, const NodeId (&args)[3], Converter& to);
NodeId expand_dequantize(const Node& step, const NodeId (&args)[3], Converter& to);

}  // namespace elemwise
