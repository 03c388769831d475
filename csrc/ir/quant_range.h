// How a quantize step rounds and clamps.
#pragma once

#include <stdint.h>

namespace elemwise {

struct QuantRange {
  int32_t min, max;
  bool ties_away;
};

}  // namespace elemwise
