#include "torch/cpu_runner.h"

#include <ATen/Parallel.h>
#include <c10/util/ArrayRef.h>

#include <atomic>
#include <cstdlib>
#include <ostream>

#include "cpu/look_up_job.h"
#include "cpu/program_job.h"
#include "cpu/run.h"
#include "cpu/scan_job.h"
#include "cpu/triangle_job.h"
#include "torch/threads.h"

namespace elemwise {
namespace {

const cpu::KernelSet& cpu_kernels() {
  static const cpu::KernelSet& kernels = cpu::select_kernels(std::getenv("ATEN_CPU_CAPABILITY"));
  return kernels;
}

// Takes the outcome of this thread's last kernel, and passes it on.
bool leave_kernels(bool ok) {
  cpu_kernels().clear_upper_halves();
  return ok;
}

template <class Work>
bool run_tasks(int64_t count, int64_t grain, const Work& work) {
  if (count <= grain) return leave_kernels(work(0, count));
  std::atomic<bool> ok{true};
  run_on_threads(0, count, grain, [&](int64_t begin, int64_t end) {
    if (!leave_kernels(work(begin, end))) ok.store(false, std::memory_order_relaxed);
  });
  return ok.load(std::memory_order_relaxed);
}

// Asking for the number of threads costs a small call more than it can gain.
cpu::Pool pool_for(const Loop& loop) {
  const int threads = loop.element_count() <= cpu::kFewestForAThread ? 1 : at::get_num_threads();
  return {threads, run_tasks<cpu::Pool::Work>};
}

// Gives the most elements of a job that one thread takes whole. Each thread then has several such
// jobs, and does not wait long for another's last.
int64_t largest_whole_job(c10::ArrayRef<Job> jobs, int threads) {
  constexpr int64_t kJobsForAThread = 8, kLargest = 1 << 18;
  int64_t total = 0;
  for (const Job& job : jobs) {
    if (const int64_t count = job.loop->element_count(); count <= kLargest) total += count;
  }
  return std::clamp(total / (threads * kJobsForAThread), cpu::kFewestForAThread, kLargest);
}

// Each thread takes the next job when it is free, since the programs may differ much in cost.
bool share_among(int threads, c10::ArrayRef<Job> jobs, std::ostream* plan) {
  if (plan != nullptr) *plan << jobs.size() << " jobs are shared among " << threads << " threads\n";
  std::atomic<size_t> taken{0};
  return run_tasks(threads, 1, [&](int64_t, int64_t) {
    cpu::Series series(cpu_kernels());
    bool ok = true;
    for (size_t i; (i = taken.fetch_add(1, std::memory_order_relaxed)) < jobs.size();)
      ok &= series.run(*jobs[i].program, *jobs[i].loop, i == 0 || threads == 1 ? plan : nullptr);
    return ok;
  });
}

class CpuRunner final : public Runner {
  bool run(const Program& program, const Loop& loop, std::ostream* plan) const override {
    return leave_kernels(cpu::run(program, loop, cpu_kernels(), pool_for(loop), plan));
  }

  bool run(const Job* jobs, int64_t count, std::ostream* plan) const override {
    const int threads = at::get_num_threads();
    const int64_t largest = largest_whole_job({jobs, size_t(count)}, threads);
    std::vector<Job> whole, divided;
    int64_t elements = 0;
    for (const Job* job = jobs; job != jobs + count; ++job) {
      const int64_t own = job->loop->element_count();
      (own <= largest ? whole : divided).push_back(*job);
      elements += own <= largest ? own : 0;
    }
    const int busy = std::min<int64_t>(threads, ceil_div(elements, 2 * cpu::kFewestForAThread));
    return Runner::run(divided.data(), divided.size(), plan) &&
           (whole.empty() || share_among(busy, whole, plan));
  }

  void run(const Triangle& triangle, std::ostream* plan) const override {
    const cpu::TriangleJob job(triangle, cpu_kernels());
    if (plan != nullptr) job.print(*plan);
    run_tasks(job.task_count(), job.grain(),
              [&](int64_t begin, int64_t end) { return job.run(begin, end); });
  }

  void run(const Scan& scan, std::ostream* plan) const override {
    cpu::run(scan, cpu_kernels(), pool_for(scan.loop), plan);
    leave_kernels(true);
  }

  bool run(const LookUp& look_up, std::ostream* plan) const override {
    return leave_kernels(cpu::run(look_up, cpu_kernels(), pool_for(look_up.loop), plan));
  }
};

}  // namespace

const Runner& cpu_runner() {
  static const CpuRunner runner;
  return runner;
}

bool run_apart(const Program& program, const Loop* loops, int64_t count, std::ostream* plan) {
  return run_tasks(count, 1, [&](int64_t begin, int64_t end) {
    return std::all_of(loops + begin, loops + end, [&](const Loop& loop) {
      return cpu::run(program, loop, cpu_kernels(), cpu::kThisThread,
                      &loop == loops ? plan : nullptr);
    });
  });
}

bool run_cpu_tasks(int64_t count, int64_t grain, const cpu::Pool::Work& work) {
  return run_tasks(count, grain, work);
}

const char* cpu_instruction_set() { return cpu_kernels().name; }

}  // namespace elemwise
