// A look-up of elements by indices, or its gradient, which adds terms to the elements they name.
#pragma once

#include "ir/dtype.h"
#include "ir/loop.h"

namespace elemwise {

// One dimension of the *table* is not in the loop. At each position of the loop, an index chooses
// among the `count` elements that lie `stride` bytes apart along it. An index that is negative or
// not below `count` is a failure, and touches no memory. Any stride may be negative, and that of an
// input may be 0.
struct LookUp {
  enum class Op : uint8_t {
    // The operands are the result, the table and the indices. Elements of any dtype are copied.
    kGather,
    // The operands are the table, the terms and the indices. The table is float32 or float64, and
    // the terms are of its dtype or, beside float32, halves. The table has a stride of 0 only along
    // the loop's dimensions that stand for the indexed one. On the CPU the table may also be of
    // halves, if the indices vary along only one dimension. It is then set to the rounded sums.
    kScatterAdd,
  };

  Op op;
  DType table, terms;
  DType indices;  // int32 or int64
  int64_t count, stride;
  const Loop& loop;
};

}  // namespace elemwise
