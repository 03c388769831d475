// The quantized ops, as programs of dequantize, op and quantize steps.
#pragma once

#include "ops/call.h"

namespace elemwise {

at::TensorBase run_quantize(const Call& call);
at::TensorBase run_dequantize(const Call& call);
at::TensorBase run_fake_quantize(const Call& call);
// qNAME, and requantize, whose op is `cast`.
at::TensorBase run_quantized_op(const Call& call);

}  // namespace elemwise
