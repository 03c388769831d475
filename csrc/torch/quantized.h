// The quantized ops, as programs of dequantize, op and quantize steps.
#pragma once

#include "torch/builder.h"

namespace elemwise {

NodeId build_quantized(const Call& call, Builder& builder);

}  // namespace elemwise
