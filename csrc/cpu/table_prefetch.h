// Fetches a look-up's table ahead, where each row of indices chooses within its own row of it. The
// processor sees no stream in such jumps.
#pragma once

#include "cpu/kernels.h"
#include "ir/look_up.h"
#include "math/portability.h"

namespace elemwise::cpu {

class NextRowPrefetch {
 public:
  // It fetches nothing new if the indices are too few to touch most of the lines.
  NextRowPrefetch(const LookUp& look_up, const Matrix& table, int64_t cols) {
    const int64_t bytes = look_up.count * look_up.stride;
    if (table.col_stride != 0 || table.row_stride == 0 || bytes <= 0 || bytes > 64 * cols) return;
    row_stride_ = table.row_stride;
    step_ = (bytes + cols - 1) / cols;
  }

  // Each column fetches its share of the row after `row`.
  ELEMWISE_INLINE void operator()(const char* row, int64_t col) const {
    __builtin_prefetch(
        reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(row) + row_stride_ + col * step_));
  }

 private:
  int64_t row_stride_ = 0, step_ = 0;
};

}  // namespace elemwise::cpu
