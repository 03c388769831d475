#include "cpu/run.h"

#include "cpu/copy_job.h"
#include "cpu/hot_call.h"
#include "cpu/jit/policy.h"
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

template <class Job>
bool run_job(const Job& job, const Pool& pool, std::ostream* plan) {
  return run_job(job, pool, plan, [&](int64_t begin, int64_t end) { return job.run(begin, end); });
}

bool run_generated(const Program& program, const Loop& loop, const KernelSet& kernels,
                   const Pool& pool, std::ostream* plan) {
  HotCall* const known = HotCall::find(program, loop, kernels, pool.threads);
  std::optional<HotCall> first;
  const HotCall& call = known ? *known : first.emplace(program, loop, kernels, pool.threads);
  if (const jit::SweepJob* job = call.sweeps()) {
    return run_job(*job, pool, plan,
                   [&](int64_t begin, int64_t end) { return job->run(loop, begin, end); });
  }
  if (loop.row_rank != 0) return run_rows(program, loop, {kernels, true}, pool, plan);
  if (known) return run_job(known->tiles(program, loop), pool, plan);
  return run_job(ProgramJob(program, loop, {kernels, true}, pool.threads), pool, plan);
}

}  // namespace

bool run(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
         std::ostream* plan) {
  if (CopyJob::suits(program, loop)) return run_job(CopyJob(program, loop, kernels), pool, plan);
  if (jit::should_generate(program, loop, kernels))
    return run_generated(program, loop, kernels, pool, plan);
  if (loop.row_rank != 0) return run_rows(program, loop, kernels, pool, plan);
  return run_job(ProgramJob(program, loop, kernels, pool.threads), pool, plan);
}

}  // namespace elemwise::cpu
