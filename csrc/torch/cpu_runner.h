// The CPU engine on torch's thread pool.
#pragma once

#include "cpu/pool.h"
#include "ir/runner.h"

namespace elemwise {

const Runner& cpu_runner();
const char* cpu_instruction_set();

// Divides tasks that call our kernels among torch's threads, each of which takes at least `grain`.
bool run_cpu_tasks(int64_t count, int64_t grain, const cpu::Pool::Work& work);

// Runs a program, which may have summed outputs, with one thread for each loop. False if an integer
// divisor was zero.
bool run_apart(const Program& program, const Loop* loops, int64_t count, std::ostream* plan);

}  // namespace elemwise
