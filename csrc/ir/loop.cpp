#include "ir/loop.h"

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

}  // namespace

void Loop::drop_unit_dimensions() {
  int kept = 0;
  for (int dim = 0; dim < rank; ++dim) {
    if (sizes[dim] != 1 && kept++ != dim) swap_dims(*this, kept - 1, dim);
  }
  rank = kept;
  if (rank == 0) {
    sizes[rank++] = 1;
    for (int i = 0; i < operand_count; ++i) operands[i].strides[0] = 0;
  }
}

void Loop::simplify(int leader) {
  drop_unit_dimensions();
  const int64_t* order = operands[leader].strides;
  for (int sorted = 1; sorted < rank; ++sorted) {
    for (int dim = sorted; dim > 0 && order[dim] < order[dim - 1]; --dim) {
      swap_dims(*this, dim, dim - 1);
    }
  }
  int last = 0;
  for (int dim = 1; dim < rank; ++dim) {
    if (continues(*this, last, dim)) {
      sizes[last] *= sizes[dim];
    } else {
      swap_dims(*this, ++last, dim);
    }
  }
  rank = last + 1;
}

}  // namespace elemwise
