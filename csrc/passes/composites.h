// The ops that are a few steps of others. Back ends, and export, see only those steps.
#pragma once

#include "ir/program.h"

namespace elemwise {

// Appends what `op` comes to in `type`, where it has no kernel. The last step has the result.
NodeId expand_composite(Program& program, Op op, DType type, const NodeId* args);

}  // namespace elemwise
