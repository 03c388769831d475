// The quantized ops, as programs of dequantize, op and quantize steps.
#pragma once

#include "ops/builder.h"

namespace elemwise {

NodeId build_quantized(const Call& call, Builder& builder);

}  // namespace elemwise
