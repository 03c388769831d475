// Runs a program with reductions.
#pragma once

#include <functional>
#include <iosfwd>

#include "cpu/kernels.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu {

struct Pool {
  // Takes a range of tasks. False if an integer divisor was zero.
  using Work = std::function<bool(int64_t begin, int64_t end)>;

  int threads;
  bool (*run)(int64_t count, int64_t grain, const Work& work);
};

// `loop` has simplified rows, and is not empty. Outputs may be inputs as for a ProgramJob.
bool run_rows(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
              std::ostream* plan);

}  // namespace elemwise::cpu
