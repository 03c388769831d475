// Runs a program with reductions, as phases of tiles and precompiled kernels that reduce.
#pragma once

#include <iosfwd>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu {

// `loop` has simplified rows, and is not empty. Outputs may be inputs as for `run`.
bool run_rows(const Program& program, const Loop& loop, const Engine& engine, const Pool& pool,
              std::ostream* plan);

}  // namespace elemwise::cpu
