// Runs a program that only copies inputs and constants, such as the edges of a pad or a roll, with
// no tiles between its operands.
#pragma once

#include <iosfwd>

#include "cpu/kernels.h"
#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise::cpu {

// Tasks are independent, so any thread may run any range of them.
class CopyJob {
 public:
  // Says whether a program only copies, and tiles would be slower.
  static bool suits(const Program& program, const Loop& loop);

  // The program and the loop outlive the job.
  CopyJob(const Program& program, const Loop& loop, const KernelSet& kernels)
      : program_(program), loop_(loop), kernels_(kernels) {}

  int64_t task_count() const { return loop_.sizes[divided_dim()]; }
  // The fewest tasks that are worth a thread.
  int64_t grain() const;
  bool run(int64_t begin, int64_t end) const;
  void print(std::ostream& out) const;

 private:
  int divided_dim() const;

  const Program& program_;
  const Loop& loop_;
  const KernelSet& kernels_;
};

}  // namespace elemwise::cpu
