// The ops of math/op_table.h, as programs of one step.
#pragma once

#include "torch/builder.h"

namespace elemwise {

NodeId build_elementwise(const Call& call, Builder& builder);

}  // namespace elemwise
