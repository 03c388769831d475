// Chooses what the sweeps of a plan fetch into the cache ahead of its use.
#pragma once

#include "cpu/jit/sweep_plan.h"

namespace elemwise::cpu::jit {

void add_prefetches(const Loop& loop, SweepPlan& plan);

}  // namespace elemwise::cpu::jit
