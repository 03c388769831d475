// Plans a launch: how each operand is reached, and the size of the grid.
#pragma once

#include "cuda/kernels/grid.h"
#include "cuda/request.h"

namespace elemwise::cuda {

// What planning needs to know of a body.
struct BodyShape {
  int operands, elements, chunks_per_block, staged_size;
  int stageable;  // inputs past this one are never staged
};

struct GridSize {
  uint32_t blocks;
  int tile_bytes;
};

// Whether 32 bits hold every element number and byte offset.
bool has_narrow_indices(const Request& request);

// Covers the first kMaxGridRank dimensions. `outer` numbers a position in the others.
template <class Index>
GridSize plan_grid(const Request& request, BodyShape body, int64_t outer, Shape<Index>& shape,
                   GridOperand<Index>* operands, int& staged);

inline int64_t outer_count(const Loop& loop) {
  int64_t count = 1;
  for (int dim = kMaxGridRank; dim < loop.rank; ++dim) count *= loop.sizes[dim];
  return count;
}

// Whether an argument has one value per row, in rows long enough for chunks of `elements`.
inline bool is_repeated(const Loop& loop, const Argument& argument, int elements) {
  return argument.tensor->strides[0] == 0 && (loop.rank == 1 || loop.sizes[0] >= elements);
}

}  // namespace elemwise::cuda
