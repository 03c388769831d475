// Runs a plan of sweeps, batch by batch.
#pragma once

#include <iosfwd>

#include "cpu/jit/kernel_cache.h"
#include "cpu/jit/sweep_plan.h"

namespace elemwise::cpu::jit {

// It serves every loop of one geometry. A task is a batch, and any thread may run any range of
// them.
class SweepJob {
 public:
  // Gives null if a kernel cannot be made.
  static std::unique_ptr<SweepJob> make(SweepPlan plan, const Loop& loop);

  // Takes the constants of a program that differs from the planned one in no literal.
  void use_constants_of(const Program& program);

  int64_t task_count() const { return task_count_; }
  // The fewest tasks that are worth a thread.
  int64_t grain() const { return grain_; }
  // False if a step failed.
  bool run(const Loop& loop, int64_t begin, int64_t end) const;
  void print(std::ostream& out) const;

 private:
  struct Compiled {
    Bound kernel;
    std::vector<int64_t> strides;  // for each dimension of the walk, and each operand
    // Across rows, these fold the partial results of each reduction.
    std::vector<Bound> folds;
  };
  class Call;

  explicit SweepJob(SweepPlan plan) : plan_(std::move(plan)) {}

  SweepPlan plan_;
  std::vector<Compiled> compiled_;
  int64_t task_count_ = 1, grain_ = 1;
};

// Gives this thread's job for a program that has been prepared for a GeneratedTarget, or null if
// the call does not suit sweeps. The job may have another program's constants.
std::shared_ptr<SweepJob> sweep_job_for(const Program& program, const Loop& loop,
                                        const KernelSet& kernels, int threads);

}  // namespace elemwise::cpu::jit
