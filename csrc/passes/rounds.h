// The order of work in a program with reductions.
//
// A reduction gives one value for a row of the loop. It needs the whole row first, so a row is
// walked once for each *round* of reductions that do not depend on each other, and once more for
// the outputs. An output that does not vary along the row is written once for each row.
#pragma once

#include "ir/loop.h"
#include "ir/program.h"

namespace elemwise {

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
