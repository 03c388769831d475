// Where a call's elements lie: one index space, and each operand's strides over it.
#pragma once

#include <stdint.h>

namespace elemwise {

// Dimensions of size 1 are dropped, and an int64 count of elements allows only 62 others.
inline constexpr int kMaxRank = 64;
inline constexpr int kMaxOperands = 24;

struct Strided {
  char* data;
  int64_t strides[kMaxRank];  // in bytes; 0 where the operand is broadcast
};

// Dimension 0 is the innermost. The arrays are left uninitialised: small calls cannot afford more.
struct Loop {
  int rank = 0;
  int operand_count = 0;
  // The first so many dimensions make a *row*, over which a program's reductions run.
  int row_rank = 0;
  int64_t sizes[kMaxRank];
  Strided operands[kMaxOperands];  // outputs, then inputs

  Loop() {}

  // Of the elements of the first `end` dimensions.
  int64_t count_before(int end) const {
    int64_t count = 1;
    for (int dim = 0; dim < end; ++dim) count *= sizes[dim];
    return count;
  }
  int64_t element_count() const { return count_before(rank); }
  int64_t row_length() const { return count_before(row_rank); }

  // The first dimension of a row along which an operand varies, or else `row_rank`.
  int first_varying_dim(int operand) const {
    int dim = 0;
    while (dim < row_rank && operands[operand].strides[dim] == 0) ++dim;
    return dim;
  }

  // Gives a bit for each dimension along which an operand varies.
  uint64_t varying_dims(int operand) const {
    uint64_t bits = 0;
    for (int dim = 0; dim < rank; ++dim)
      bits |= uint64_t{operands[operand].strides[dim] != 0} << dim;
    return bits;
  }

  // A bit for each dimension.
  uint64_t all_dims() const { return (uint64_t{1} << rank) - 1; }

  // The rank is then at least 1.
  void drop_unit_dimensions();
  // Drops those, orders the other dimensions by one operand's strides, and joins those that every
  // operand walks as one. With kNoLeader they keep their order.
  static constexpr int kNoLeader = -1;
  void simplify(int leader = 0);
  // Likewise, but a row's dimensions keep their order. There is then at least one of them, and one
  // other.
  void simplify_rows(bool joins_row = true);
};

}  // namespace elemwise
