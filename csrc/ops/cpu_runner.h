// The CPU engine on torch's thread pool.
#pragma once

#include "plan/runner.h"

namespace elemwise {

const Runner& cpu_runner();
const char* cpu_instruction_set();

}  // namespace elemwise
