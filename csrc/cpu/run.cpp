#include "cpu/run.h"

#include "cpu/copy_job.h"
#include "cpu/hot_call.h"
#include "cpu/jit/policy.h"
#include "cpu/job_key.h"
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

bool run_generated(HotCall& call, const Program& program, const Loop& loop,
                   const KernelSet& kernels, const Pool& pool, std::ostream* plan) {
  if (const jit::SweepJob* job = call.sweeps()) {
    return run_job(*job, pool, plan,
                   [&](int64_t begin, int64_t end) { return job->run(loop, begin, end); });
  }
  if (loop.row_rank != 0) return run_rows(program, loop, {kernels, true}, pool, plan);
  return run_job(call.tiles(program, loop), pool, plan);
}

// `find_call` gives a pointer to the HotCall, if one is needed.
template <class Find>
bool run_any(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
             std::ostream* plan, Find find_call) {
  if (CopyJob::suits(program, loop)) return run_job(CopyJob(program, loop, kernels), pool, plan);
  if (jit::should_generate(program, loop, kernels))
    return run_generated(*find_call(), program, loop, kernels, pool, plan);
  if (loop.row_rank != 0) return run_rows(program, loop, kernels, pool, plan);
  return run_job(ProgramJob(program, loop, kernels, pool.threads), pool, plan);
}

}  // namespace

bool run(const Program& program, const Loop& loop, const KernelSet& kernels, const Pool& pool,
         std::ostream* plan) {
  return run_any(program, loop, kernels, pool, plan,
                 [&] { return HotCall::find(program, loop, kernels, pool.threads); });
}

bool Series::run(const Program& program, const Loop& loop, std::ostream* plan) {
  for (const Known& known : known_) {
    if (known.program == &program && JobKey::is_same_for(program, *known.loop, loop) &&
        !jit::has_large_iota(program, loop))
      return run_generated(*known.call, program, loop, kernels_, kThisThread, plan);
  }
  return run_any(program, loop, kernels_, kThisThread, plan, [&] {
    Known& oldest = known_[misses_++ % kMostKnown];
    oldest = {&program, &loop, HotCall::find(program, loop, kernels_, 1)};
    return oldest.call;
  });
}

}  // namespace elemwise::cpu
