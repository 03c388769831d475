// The CPU engine on torch's thread pool.
#pragma once

#include "ir/runner.h"

namespace elemwise {

const Runner& cpu_runner();
const char* cpu_instruction_set();

// Runs a program, which may have summed outputs, with one thread for each loop. False if an integer
// divisor was zero.
bool run_apart(const Program& program, const Loop* loops, int64_t count, std::ostream* plan);

}  // namespace elemwise
