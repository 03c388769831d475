// The part of a program that some of its values need.
#pragma once

#include "ir/program.h"

namespace elemwise {

// `outputs` are distinct steps. An input node that reads operand i of `whole` reads operand
// `operands[i]` in the result. A float32 step whose only use is a cast to a half takes that cast
// over.
Program extract(const Program& whole, const SmallVector<NodeId>& outputs, const int* operands);

}  // namespace elemwise
