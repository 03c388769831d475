// The part of a program that some of its values need.
#pragma once

#include "ir/program.h"

namespace elemwise {

// `whole.outputs` are distinct steps. Input node i of `whole` reads loop operand `operands[i]` in
// the result. A float32 step whose only use is a cast to a half takes that cast over.
Program extract(const Program& whole, const int* operands);

}  // namespace elemwise
