// A trilu call.
#pragma once

#include <algorithm>
#include <optional>

#include "ir/dtype.h"
#include "ir/loop.h"

namespace elemwise {

struct Triangle {
  enum Role { kOut, kIn, kDiagonal };

  struct MatrixStrides {
    int64_t row, col;  // in bytes
  };

  Loop batch;  // over the matrices, with an operand for each Role
  int64_t rows, cols;
  MatrixStrides out, in;
  DType dtype, diagonal_dtype;
  bool upper;
  uint64_t fill;                    // an element of `dtype`
  std::optional<int64_t> diagonal;  // where it is a number

  // Appends the batch's last operand, pointing into this struct.
  void set_diagonal(int64_t value) {
    Strided& operand = batch.operands[batch.operand_count++];
    operand.data = reinterpret_cast<char*>(&diagonal.emplace(value));
    std::fill_n(operand.strides, batch.rank, 0);
    diagonal_dtype = DType::kInt64;
  }

  // All elements, with the columns as dimension 0 and the rows as dimension 1. Not simplified.
  void as_loop(Loop& loop) const {
    loop.rank = batch.rank + 2;
    loop.operand_count = batch.operand_count;
    loop.sizes[0] = cols;
    loop.sizes[1] = rows;
    std::copy_n(batch.sizes, batch.rank, loop.sizes + 2);
    const MatrixStrides matrix[] = {out, in, {0, 0}};
    for (int role = kOut; role <= kDiagonal; ++role) {
      Strided& operand = loop.operands[role];
      operand.data = batch.operands[role].data;
      operand.strides[0] = matrix[role].col;
      operand.strides[1] = matrix[role].row;
      std::copy_n(batch.operands[role].strides, batch.rank, operand.strides + 2);
    }
  }
};

}  // namespace elemwise
