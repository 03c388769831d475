// Shape analysis. A value has the broadcast shape of the inputs that it is computed from, so it is
// constant along each dimension that all of them are.
#pragma once

#include "ir/loop.h"
#include "ir/program.h"
#include "ir/script.h"

namespace elemwise {

// For each value of a script, a bit for each input that it is computed from. Throws
// std::invalid_argument for an update whose result would lack some of those.
std::vector<uint32_t> sources_of(const Script& script);

// For each node, a bit for each dimension of the loop along which it is not constant.
using VaryingDims = SmallVector<uint64_t, 32>;
VaryingDims varying_dims(const Program& program, const Loop& loop);

}  // namespace elemwise
