#include "cpu/run.h"

#include "cpu/jit/policy.h"
#include "cpu/jit/sweep_job.h"
#include "cpu/program_job.h"
#include "cpu/row_job.h"

namespace elemwise::cpu {
namespace {

template <class Job, class Work>
bool run_job(const Job& job, const Pool& pool, std::ostream* plan, Work work) {
  if (plan != nullptr) job.print(*plan);
  if (pool.threads == 1) return work(0, job.task_count());
  return pool.run(job.task_count(), job.grain(), work);
}

}  // namespace

bool run(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
         std::ostream* plan) {
  const bool generates = jit::should_generate(program, loop, kernels);
  if (const jit::SweepJob* job =
          generates ? jit::sweep_job_for(program, loop, kernels, pool.threads) : nullptr) {
    return run_job(*job, pool, plan,
                   [&](int64_t begin, int64_t end) { return job->run(loop, begin, end); });
  }
  if (loop.row_rank != 0) return run_rows(program, loop, {kernels, generates}, pool, plan);
  const ProgramJob job(program, loop, {kernels, generates}, pool.threads);
  return run_job(job, pool, plan, [&](int64_t begin, int64_t end) { return job.run(begin, end); });
}

}  // namespace elemwise::cpu
