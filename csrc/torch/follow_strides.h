// The strides of a version 2 program's results: those that its statements would give, run one by
// one.
#pragma once

#include "ir/script.h"
#include "torch/destination.h"

namespace elemwise {

// Sets the strides of the destinations, unless they are all contiguous.
void follow_strides(const Call& call, const Script& script, c10::ArrayRef<Operand> inputs,
                    Destination* destinations);

}  // namespace elemwise
