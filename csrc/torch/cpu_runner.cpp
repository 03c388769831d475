#include "torch/cpu_runner.h"

#include <ATen/Parallel.h>

#include <atomic>
#include <cstdlib>

#include "cpu/program_job.h"
#include "cpu/row_job.h"
#include "cpu/triangle_job.h"

#if AT_PARALLEL_OPENMP && !defined(_OPENMP)
#error "at::parallel_for is serial unless this file is compiled with -fopenmp"
#endif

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
  at::parallel_for(0, count, grain, [&](int64_t begin, int64_t end) {
    if (!leave_kernels(work(begin, end))) ok.store(false, std::memory_order_relaxed);
  });
  return ok.load(std::memory_order_relaxed);
}

template <class Job>
bool run_on_pool(const Job& job, std::ostream* plan) {
  if (plan != nullptr) job.print(*plan);
  return run_tasks(job.task_count(), job.grain(),
                   [&](int64_t begin, int64_t end) { return job.run(begin, end); });
}

class CpuRunner final : public Runner {
  bool run(const Program& program, const Loop& loop, std::ostream* plan) const override {
    // Asking costs a small call more than it can gain.
    const int threads = loop.element_count() <= cpu::kFewestForAThread ? 1 : at::get_num_threads();
    if (loop.row_rank != 0) {
      const cpu::Pool pool{threads, run_tasks<cpu::Pool::Work>};
      return leave_kernels(cpu::run_rows(program, loop, cpu_kernels(), pool, plan));
    }
    return run_on_pool(cpu::ProgramJob(program, loop, cpu_kernels(), threads), plan);
  }

  void run(const Triangle& triangle, std::ostream* plan) const override {
    run_on_pool(cpu::TriangleJob(triangle, cpu_kernels()), plan);
  }
};

}  // namespace

const Runner& cpu_runner() {
  static const CpuRunner runner;
  return runner;
}

bool run_apart(const Program& program, const Loop* loops, int64_t count, std::ostream* plan) {
  struct Parts {
    const Program& program;
    const Loop* loops;
    int64_t count;

    int64_t task_count() const { return count; }
    int64_t grain() const { return 1; }
    void print(std::ostream& out) const {
      cpu::ProgramJob(program, loops[0], cpu_kernels()).print(out);
    }
    bool run(int64_t begin, int64_t end) const {
      return std::all_of(loops + begin, loops + end, [&](const Loop& loop) {
        const cpu::ProgramJob job(program, loop, cpu_kernels());
        return job.run(0, job.task_count());
      });
    }
  };
  if (loops[0].row_rank != 0) {
    const cpu::Pool alone{
        1, [](int64_t tasks, int64_t, const cpu::Pool::Work& work) { return work(0, tasks); }};
    return run_tasks(count, 1, [&](int64_t begin, int64_t end) {
      return std::all_of(loops + begin, loops + end, [&](const Loop& loop) {
        return cpu::run_rows(program, loop, cpu_kernels(), alone, &loop == loops ? plan : nullptr);
      });
    });
  }
  return run_on_pool(Parts{program, loops, count}, plan);
}

const char* cpu_instruction_set() { return cpu_kernels().name; }

}  // namespace elemwise
