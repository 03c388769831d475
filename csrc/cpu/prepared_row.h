// Works out what a program with reductions needs for one row, however many rows there are.
#pragma once

#include <map>

#include "cpu/lower.h"
#include "cpu/row_plan.h"
#include "ir/ceil_div.h"

namespace elemwise::cpu {

inline constexpr int64_t kLongestWholeRow = 1 << 17, kPiece = 1 << 15;
inline constexpr int64_t kWidest = sizeof(double);

// Says whether the threads are to share out the pieces of each row, and not whole rows.
inline bool cuts_rows(const Program& program, const Loop& loop, int threads) {
  const int64_t length = loop.row_length();
  return length > kLongestWholeRow ||
         (loop.element_count() / length < threads && length >= 2 * kPiece && !program.has_spans());
}

// Whether a node is an iota that gives each position in a row, and is the same for all rows.
inline bool counts_along_row(const Node& node, const Loop& loop) {
  if (!node.is_iota) return false;
  const int64_t* const strides = loop.operands[node.operand].strides;
  for (int dim = 0; dim < loop.rank; ++dim) {
    if (strides[dim] != (dim < loop.row_rank ? loop.count_before(dim) * size_of(node.dtype) : 0))
      return false;
  }
  return true;
}

// What follows from a program and the geometry of one row, and so serves for any number of rows.
struct PreparedRow {
  PreparedRow(const Program& program, const Loop& loop, bool is_cut)
      : plan(is_cut ? program : reading_iotas(program, loop), loop, !is_cut) {}

  // These are written to working memory once for all batches, which is quicker than for each tile.
  SmallVector<Node, 2> iotas;
  const RowPlan plan;
  std::map<const Phase*, LoweringCache> lowerings;

 private:
  Program reading_iotas(Program program, const Loop& loop) {
    for (Node& node : program.nodes) {
      if (!counts_along_row(node, loop)) continue;
      iotas.push_back(node);
      node.is_iota = false;
    }
    return program;
  }
};

}  // namespace elemwise::cpu
