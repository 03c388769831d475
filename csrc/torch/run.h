// From a call to its steps, and to its result.
#pragma once

#include "torch/builder.h"

namespace elemwise {

// Checks a call that is not a triangle's and appends its steps. The last is returned.
NodeId build(const Call& call, Builder& builder);

at::TensorBase run(const Call& call);

}  // namespace elemwise
