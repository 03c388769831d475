// Divides a task among threads. The counts in the layouts' code were tuned on an H100.
#pragma once

#include <optional>

#include "cuda/task.h"

namespace elemwise::cuda {

// What a layout depends on, apart from its task.
struct Device {
  int multiprocessors;
  // Layouts are chosen as if each task had at least so many elements. Only tests raise it.
  int64_t assumed_elements;
  // The task shares its launch with others, which together may fill the GPU.
  bool is_batched;

  int64_t elements_of(const Task& task) const {
    return std::max(task.element_count(), assumed_elements);
  }
  // Whether a task has too many elements for 32-bit indices, which run past the end of a row and
  // must leave a divisor's top bit clear. The wider ones take registers.
  bool is_huge(const Task& task) const { return elements_of(task) > 1 << 30; }
  // Whether a task would keep all threads busy even if each took several runs.
  bool is_filled_by(const Task& task) const {
    return is_batched || elements_of(task) >= multiprocessors * 8192;
  }
};

struct Layout {
  Tiling tiling;
  int64_t parts = 1;         // of a row
  int64_t warps = 1;         // that share a part
  int64_t filled_slots = 1;  // the stretches of a part, each of which one warp holds at a time
  // With Rows::kLooped, the first dimension past the row is cut into `slices` of `depth` rows. The
  // rows of a scan are cut into `slices`, of which a block takes one. It prefetches the part that
  // lies `depth` parts further on, unless that is 0.
  int64_t slices = 1, depth = 0;
  bool is_general = false;  // the kernel takes any strides

  int64_t part_length() const { return filled_slots * tiling.runs * tiling.lanes * tiling.run; }
  int64_t threads() const { return tiling.slots > 1 ? kWarp * warps : tiling.threads; }
  int64_t blocks(const Task& task) const;

  // Makes the groups loop over rows, with no more groups than `count`, so that all run at once.
  void slice_rows(const Task& task, int64_t count);
};

// Also arranges the task's dimensions and operands as the layout needs them. A task that reduces
// its rows must have a row_layout.
Layout choose_layout(Task& task, const Device& device);

// For a task that reduces its rows. It gives nothing if one launch cannot take them, or cannot keep
// the GPU busy. A task with outputs of parts always has one.
std::optional<Layout> row_layout(const Task& task, const Device& device);
// Whether a task with summed outputs has rows whose elements lie apart, which one launch would read
// slowly.
bool sums_rows_side_by_side(const Task& task);
// For a program that reduces no whole rows.
Layout map_layout(Task& task, const Device& device);
Layout look_up_layout(const Task& task, const Device& device);
Layout scan_layout(Task& task, const Device& device);
// Gives the 64-bit words through which the parts of a scan's rows pass their totals on.
int64_t words_between_parts(const Task& task, const Layout& layout);

}  // namespace elemwise::cuda
