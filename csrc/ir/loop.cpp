#include "ir/loop.h"

#include <cstdlib>
#include <utility>

namespace elemwise {
namespace {

void swap_dims(Loop& loop, int a, int b) {
  std::swap(loop.sizes[a], loop.sizes[b]);
  for (int i = 0; i < loop.operand_count; ++i) {
    std::swap(loop.operands[i].strides[a], loop.operands[i].strides[b]);
  }
}

bool continues(const Loop& loop, int inner, int outer) {
  for (int i = 0; i < loop.operand_count; ++i) {
    const int64_t* strides = loop.operands[i].strides;
    if (strides[inner] * loop.sizes[inner] != strides[outer]) return false;
  }
  return true;
}

void order_dims(Loop& loop, int first, int leader) {
  const int64_t* order = loop.operands[leader].strides;
  for (int sorted = first + 1; sorted < loop.rank; ++sorted) {
    for (int dim = sorted; dim > first && std::abs(order[dim]) < std::abs(order[dim - 1]); --dim)
      swap_dims(loop, dim, dim - 1);
  }
}

// Appends the dimensions from `begin` to `end` to the first `kept`. Gives the new count.
int join_dims(Loop& loop, int kept, int begin, int end) {
  const int first = kept;
  for (int dim = begin; dim < end; ++dim) {
    if (loop.sizes[dim] == 1) continue;
    if (kept > first && continues(loop, kept - 1, dim)) {
      loop.sizes[kept - 1] *= loop.sizes[dim];
    } else {
      swap_dims(loop, kept++, dim);
    }
  }
  return kept;
}

// Where there is none from `first` on, adds a dimension of size 1.
int at_least_one_dim(Loop& loop, int first, int end) {
  if (end > first) return end;
  loop.sizes[first] = 1;
  for (int i = 0; i < loop.operand_count; ++i) loop.operands[i].strides[first] = 0;
  return first + 1;
}

}  // namespace

void Loop::drop_unit_dimensions() {
  int kept = 0;
  for (int dim = 0; dim < rank; ++dim) {
    if (sizes[dim] != 1 && kept++ != dim) swap_dims(*this, kept - 1, dim);
  }
  rank = at_least_one_dim(*this, 0, kept);
}

void Loop::simplify(int leader) {
  if (leader != kNoLeader) order_dims(*this, 0, leader);
  rank = at_least_one_dim(*this, 0, join_dims(*this, 0, 0, rank));
}

void Loop::simplify_rows(bool joins_row) {
  const int given = row_rank;
  order_dims(*this, given, 0);
  if (joins_row) row_rank = at_least_one_dim(*this, 0, join_dims(*this, 0, 0, given));
  rank = at_least_one_dim(*this, row_rank, join_dims(*this, row_rank, given, rank));
}

}  // namespace elemwise
