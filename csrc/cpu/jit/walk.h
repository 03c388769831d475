// Joins the dimensions of a batch into the columns and rows of a kernel.
#pragma once

#include <vector>

#include "cpu/jit/batch.h"
#include "cpu/jit/spec.h"

namespace elemwise::cpu::jit {

// Where the values of a node lie for a batch.
struct Place {
  static constexpr int kWorkingMemory = -1;

  int operand;     // of the loop, or kWorkingMemory
  int64_t offset;  // in bytes, from the batch's start in the operand or from the memory's
  int element_size;
  bool is_iota;
  int64_t strides[kMostBatchRank];

  bool is_operand() const { return operand != kWorkingMemory; }
};

// The dimensions of a sweep, after joining. The first two are its kernel's columns and rows.
struct Walk {
  int rank = 0;
  int64_t sizes[kMostBatchRank + 2], last_sizes[kMostBatchRank + 2];
  int dims[kMostBatchRank + 2];  // where each starts among the batch's, or -1
  SmallVector<Columns, 32> columns;
};

// Finds how a kernel can walk `dims` at all the places. Its columns are exactly the `columns`, if
// any are given.
std::optional<Walk> find_walk(const Loop& loop, const Batch& batch,
                              const std::vector<Place>& places, Dims dims, Dims columns);

// Gives the walk that has one column, which suits any places.
Walk walk_by_elements(const Batch& batch, const std::vector<Place>& places, Dims dims);

}  // namespace elemwise::cpu::jit
