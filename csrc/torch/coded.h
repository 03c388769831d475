// Calls on the dtypes that have no arithmetic: the floats of 8 and 4 bits.
#pragma once

#include "torch/builder.h"

namespace elemwise {

inline bool meets_codes(const Call& call) {
  bool meets = call.dtype && is_coded(*call.dtype);
  for (const Operand& operand : call) meets |= is_coded(operand.dtype);
  return meets;
}

// Only a cast or a choice can be built. Anything else raises.
NodeId build_coded(const Call& call, Builder& builder);

}  // namespace elemwise
