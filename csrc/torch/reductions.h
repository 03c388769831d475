// Runs the text of a program that has reductions, each over the last dimension of its operand.
#pragma once

#include "torch/builder.h"
#include "torch/destination.h"

namespace elemwise {

// Like `execute`, into new tensors. Reductions over one shape share a pass with the outputs that
// have that shape or theirs. Any other reader gets their results from memory, in a later pass.
void execute_with_reductions(const Call& call, Builder& work, Destination* destinations);

}  // namespace elemwise
