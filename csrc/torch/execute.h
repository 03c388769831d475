// The executor, through which every program runs on tensors.
#pragma once

#include "torch/builder.h"
#include "torch/destination.h"

namespace elemwise {

// There is a destination for each output of the program, and a pass for each shape among them.
// `call` has the device, and the name for errors.
void execute(const Call& call, Builder& work, Destination* destinations);

}  // namespace elemwise
