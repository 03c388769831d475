// Programs and loops as text, for printed plans.
#pragma once

#include <ostream>

#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise {

std::ostream& operator<<(std::ostream& out, const Program& program);
std::ostream& operator<<(std::ostream& out, const Loop& loop);

}  // namespace elemwise
