// The ops of math/op_table.h, as programs of one step.
#pragma once

#include "ops/call.h"

namespace elemwise {

at::TensorBase run_elementwise(const Call& call);

}  // namespace elemwise
