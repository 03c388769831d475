// trilu, triu and tril.
#pragma once

#include "torch/call.h"

namespace elemwise {

at::TensorBase run_triangle(const Call& call);

}  // namespace elemwise
