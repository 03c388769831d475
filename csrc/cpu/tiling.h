// How a loop is cut into tiles.
//
// A tile is a box in the index space that kernels see as rows of columns. It has one of two forms:
//   long rows   columns run along dimension 0 and rows along one other dimension, so operands with
//               gaps between rows, or with one value per row, are used where they lie;
//   flattened   the first few dimensions together are the columns of a single row. Short inner
//               dimensions then fill whole vectors, at the price of gathering irregular operands.
#pragma once

#include "ir/ceil_div.h"
#include "ir/loop.h"

namespace elemwise::cpu {

struct Tiling {
  int col_dims;     // dimensions [0, col_dims) make the columns; only the last of them may be cut
  int row_dim;      // -1 where tiles have one row
  bool transposed;  // an operand is contiguous along the rows
  int64_t col_extent, row_extent;  // along dimensions col_dims - 1 and row_dim

  // Chooses the form. `block` is the widest block of the kernels that will run, and `capacity` the
  // number of elements that a flattened tile may have. `sums_rows` says that an output is summed
  // along dimension 1, which is cheap only within a tile.
  Tiling(const Loop& loop, const int* element_sizes, int block, int64_t capacity, bool sums_rows);

  // Chooses the extents, for tiles of at most `capacity` elements.
  void fit(const Loop& loop, int64_t capacity, int64_t max_cols, int64_t max_rows);

  int64_t extent(const Loop& loop, int dim) const {
    if (dim == row_dim) return row_extent;
    if (dim == col_dims - 1) return col_extent;
    return dim < col_dims ? loop.sizes[dim] : 1;
  }

  // The columns for each step along the dimension that may be cut.
  int64_t whole_cols(const Loop& loop) const {
    int64_t cols = 1;
    for (int dim = 0; dim < col_dims - 1; ++dim) cols *= loop.sizes[dim];
    return cols;
  }

  // Whether an operand's elements are `step` bytes apart all along a row.
  bool has_column_step(const Loop& loop, const Strided& operand, int64_t step) const {
    for (int dim = 0; dim < col_dims; step *= loop.sizes[dim++]) {
      if (operand.strides[dim] != step) return false;
    }
    return true;
  }
};

// A ragged row repeats part of a block; beyond a third of the row, gathering is cheaper.
constexpr bool fills_blocks(int64_t row, int block) {
  return row >= block && 3 * round_up(row, block) <= 4 * row;
}

}  // namespace elemwise::cpu
