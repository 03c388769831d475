// Divides the loop of a scan or a look-up into tasks, and walks each task plane by plane.
#pragma once

#include <algorithm>
#include <cstdlib>
#include <numeric>

#include "cpu/kernels.h"
#include "cpu/pool.h"
#include "ir/ceil_div.h"
#include "ir/loop.h"

namespace elemwise::cpu {

// Copies a loop with its dimensions in another order. Copying all of a Loop would take too long.
inline void reorder(const Loop& loop, const int* order, Loop& into) {
  into.rank = loop.rank;
  into.row_rank = loop.row_rank;
  into.operand_count = loop.operand_count;
  for (int dim = 0; dim < loop.rank; ++dim) into.sizes[dim] = loop.sizes[order[dim]];
  for (int i = 0; i < loop.operand_count; ++i) {
    into.operands[i].data = loop.operands[i].data;
    for (int dim = 0; dim < loop.rank; ++dim)
      into.operands[i].strides[dim] = loop.operands[i].strides[order[dim]];
  }
}

// Gives the number of threads that have at least `grain` elements each.
inline int busy_threads(const Loop& loop, const Pool& pool, int64_t grain) {
  return pool.threads == 1 ? 1 : std::clamp<int64_t>(loop.element_count() / grain, 1, pool.threads);
}

class Planes {
 public:
  // It cuts only the dimensions that have a bit in `divisible`, the outermost first. If they allow
  // it, the number of tasks is a multiple of `threads`. The loop outlives it.
  Planes(const Loop& loop, uint64_t divisible, int threads) : loop_(loop) {
    constexpr int64_t kEvenEnough = 4;
    int64_t wanted = threads;
    for (int dim = loop.rank - 1; dim >= 0; --dim) {
      cuts_[dim] = 1;
      if (wanted == 1 || !(divisible >> dim & 1)) continue;
      const int64_t units = units_of(dim);
      cuts_[dim] = units % wanted == 0 || units >= kEvenEnough * wanted ? wanted : units;
      wanted /= std::gcd(wanted, cuts_[dim]);
      task_count_ *= cuts_[dim];
    }
  }

  int64_t task_count() const { return task_count_; }

  // Calls `kernel` on each plane of a task, in the loop's order. False if any call gave false.
  template <class Kernel>
  bool walk(int64_t task, const Kernel& kernel) const {
    int64_t sizes[kMaxRank];
    sizes[1] = 1;
    Plane plane;
    for (int i = 0; i < loop_.operand_count; ++i) {
      const Strided& operand = loop_.operands[i];
      plane.operands[i] = {operand.data, loop_.rank > 1 ? operand.strides[1] : 0,
                           operand.strides[0]};
    }
    for (int dim = 0; dim < loop_.rank; ++dim) {
      sizes[dim] = loop_.sizes[dim];
      if (cuts_[dim] == 1) continue;
      const int64_t part = task % cuts_[dim], begin = start_of(dim, part);
      task /= cuts_[dim];
      sizes[dim] = start_of(dim, part + 1) - begin;
      move(plane, dim, begin);
    }
    plane.cols = sizes[0];
    plane.rows = sizes[1];
    return walk(plane, sizes, loop_.rank - 1, kernel);
  }

 private:
  // Threads that write less than this side by side would fight over cache lines.
  static constexpr int64_t kLeastBytes = 256;

  int64_t unit_of(int dim) const {
    const int64_t stride = std::abs(loop_.operands[0].strides[dim]);
    // A result that has no stride along the row is written too seldom for that to matter.
    const bool is_rare = loop_.row_rank != 0 && loop_.operands[0].strides[0] == 0 &&
                         std::abs(loop_.operands[1].strides[dim]) >= kLeastBytes;
    return is_rare ? 1 : ceil_div(kLeastBytes, std::max<int64_t>(stride, 1));
  }
  int64_t units_of(int dim) const { return ceil_div(loop_.sizes[dim], unit_of(dim)); }
  int64_t start_of(int dim, int64_t part) const {
    return std::min(units_of(dim) * part / cuts_[dim] * unit_of(dim), loop_.sizes[dim]);
  }

  void move(Plane& plane, int dim, int64_t steps) const {
    for (int i = 0; i < loop_.operand_count; ++i)
      plane.operands[i].data += steps * loop_.operands[i].strides[dim];
  }

  template <class Kernel>
  bool walk(Plane& plane, const int64_t* sizes, int dim, const Kernel& kernel) const {
    if (dim <= 1) return kernel(plane);
    bool ok = true;
    for (int64_t left = sizes[dim]; left != 0; --left) {
      ok &= walk(plane, sizes, dim - 1, kernel);
      move(plane, dim, left == 1 ? 1 - sizes[dim] : 1);
    }
    return ok;
  }

  const Loop& loop_;
  int64_t cuts_[kMaxRank];
  int64_t task_count_ = 1;
};

// Runs `task` for each number below `count`. False if any call gave false.
template <class Task>
bool run_each(const Pool& pool, int64_t count, const Task& task) {
  if (count == 1) return task(0);
  return pool.run(count, 1, [&](int64_t begin, int64_t end) {
    bool ok = true;
    for (int64_t i = begin; i < end; ++i) ok &= task(i);
    return ok;
  });
}

}  // namespace elemwise::cpu
