// Divides a task among threads, and says how each of its operands is reached.
#pragma once

#include "cuda/task.h"

namespace elemwise::cuda {

// What a layout depends on, apart from its task.
struct Device {
  int multiprocessors;
  // Layouts are chosen as if each task had at least so many elements. Only tests raise it.
  int64_t assumed_elements;
};

struct Layout {
  Tiling tiling;
  int64_t parts = 1, part_length = 0;
  int64_t warps = 1;         // that share a row
  int64_t filled_slots = 1;  // the stretches that a warp can hold, in a part
  // With Rows::kLooped, the first dimension past the row is cut into `slices` of `depth` rows.
  int64_t slices = 1, depth = 0;
  int64_t blocks = 0, threads = 0;
  bool is_general = false;  // the kernel takes any strides
};

// Whether one launch can take a task that reduces its rows, and keep the GPU busy.
bool fits_one_launch(const Task& task, const Device& device);

// Also arranges the task's dimensions as the layout needs them.
Layout choose_layout(Task& task, const Device& device);

}  // namespace elemwise::cuda
