// Runs a program over a loop, tile by tile.
#pragma once

#include <memory>
#include <ostream>

#include "cpu/schedule.h"
#include "cpu/scratch.h"
#include "cpu/tabulate.h"

namespace elemwise::cpu {

// However costly the program, up to this many elements are not divided among threads.
inline constexpr int64_t kFewestForAThread = 1 << 13;

// Gives the elements that take about as long as waking a thread, for a program of some cost.
constexpr int64_t grain_elements(int cost) {
  return cost >= kCostOfCostly ? kFewestForAThread : 4 * kFewestForAThread;
}

class TileWalker;

// Tasks are independent, so any thread may run any range of them.
class ProgramJob {
 public:
  // `loop` is simplified, is not empty, and outlives the job. The tasks are made to divide
  // evenly among up to `threads`. Outputs may be inputs as for `run`.
  // A `cache` is this program's own, and outlives the job too.
  ProgramJob(const Program& program, const Loop& loop, const Engine& engine, int threads = 1,
             LoweringCache* cache = nullptr);

  ProgramJob(const ProgramJob&) = delete;

  int64_t task_count() const { return task_count_; }
  // The fewest tasks that are worth a thread.
  int64_t grain() const { return grain_; }
  // Whether it was made from its operands' values, and so serves for no others.
  bool depends_on_values() const { return depends_on_values_; }
  // False if an integer divisor was zero.
  bool run(int64_t begin, int64_t end) const;
  // Runs all tasks, on operands that may have moved. The walker saves a later call its start.
  bool run_again(std::unique_ptr<TileWalker>& walker) const;
  void print(std::ostream& out) const;

 private:
  void make_tasks(int threads);

  const Loop& loop_;
  const KernelSet& kernels_;
  Table table_;
  bool depends_on_values_ = false;
  Lowered lowered_;
  std::optional<Schedule> schedule_;
  int64_t task_count_ = 1, grain_ = 1;
};

}  // namespace elemwise::cpu
