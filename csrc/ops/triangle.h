// trilu, triu and tril.
#pragma once

#include "ops/call.h"

namespace elemwise {

at::TensorBase run_trilu(const Call& call);
at::TensorBase run_tril(const Call& call);

}  // namespace elemwise
