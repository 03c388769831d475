// Rewrites a task as a sequence of tasks that take one launch each.
#pragma once

#include "cuda/layout.h"

namespace elemwise::cuda {

struct Stage {
  Task task;
  Layout layout;
};

struct Stages {
  std::vector<Stage> in_order;
  int64_t scratch_bytes = 0;  // for the partial results that pass between them
};

Stages lower(const Task& task, const Device& device);

}  // namespace elemwise::cuda
