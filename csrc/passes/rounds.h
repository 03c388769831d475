// The order of work in a program with reductions.
//
// A reduction gives one value for a row of the loop. It needs the whole row first, so a row is
// walked once for each *round* of reductions that do not depend on each other, and once more for
// the outputs. An output that does not vary along the row is written once for each row.
//
// A maximum, a minimum or a packing may instead give a value for each *span* of a row, as the block
// of a quantized format does within the row of a norm. A span is the whole of the row's first few
// dimensions, and its length is a power of two up to kLongestSpan. An output may then have one
// element for each span.
#pragma once

#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise {

inline constexpr int kLongestSpan = 256;
// Of a row that has spans.
inline constexpr int64_t kLongestSpannedRow = 1 << 16;

// For each node, the rounds that must have ended before it is known.
inline SmallVector<int, 32> rounds_before(const Program& program) {
  SmallVector<int, 32> rounds;
  for (const Node& node : program.nodes) {
    int most = 0;
    for (int i = 0; i < node.arity(); ++i) most = std::max(most, rounds[node.args[i]]);
    rounds.push_back(most + node.is_reduction());
  }
  return rounds;
}

}  // namespace elemwise
