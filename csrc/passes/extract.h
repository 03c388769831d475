// The part of a program that some of its values need.
#pragma once

#include "ir/program.h"

namespace elemwise {

// `outputs` are distinct steps. A float32 step whose only use is a cast to a half takes that cast
// over.
Program extract(const Program& whole, const SmallVector<NodeId>& outputs);

}  // namespace elemwise
