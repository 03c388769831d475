// What the layouts of tasks with and without reductions both need to know.
#pragma once

#include "cuda/task.h"

namespace elemwise::cuda {

// A multiprocessor that holds so many threads leaves each 64 registers.
inline constexpr int kResidentThreads = 1024;

// A summary of a task. An input is *full* if it changes along a row's start and from row to row. If
// the task has no rows yet, its first dimension stands for one.
struct Traits {
  // The lengths of the code for the steps that change along a row, and for the others.
  int weight = 1, row_weight = 0;
  // These count the bytes of one element: of the full inputs together, of the widest of them, of
  // the widest output, and of the inputs that all rows share.
  int input_bytes = 0, widest_input = 1, widest_output = 0, column_bytes = 0;
  bool has_float64 = false;
  int row_inputs = 0;  // that have one value in each row

  explicit Traits(const Task& task);

  // Gives the elements that a thread may take, before its code grows too long.
  int most_elements() const;
  // Whether 64 registers are enough for a thread that holds so many elements.
  bool is_light(int elements) const {
    return weight <= 24 && input_bytes * elements <= 64 && !has_float64;
  }
  // Gives the run with which the widest output takes one packet, and no input more than two.
  int usual_run() const;
};

// Gives the shortest run with which each span lies within a warp, and each pair within a thread.
int least_run(const Task& task);

// Shortens a run until the outputs move in whole packets. The cache joins the pieces in which a
// warp reads, but not those in which it writes.
int run_for_outputs(const Task& task, int run);

}  // namespace elemwise::cuda
