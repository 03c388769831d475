// Cuts a program with reductions into programs that have none, and reductions between them.
#pragma once

#include <ostream>
#include <vector>

#include "cpu/kernels.h"
#include "passes/rounds.h"

namespace elemwise::cpu {

// Where some values lie while a few rows are worked on.
struct Holder {
  enum class Kind : uint8_t {
    kNone,
    kOperand,  // of the whole loop
    kBuffer,   // in the cache, with an element for each position
    kTotals,   // one for each row
  };

  Kind kind = Kind::kNone;
  DType dtype{};
  int index = 0;
};

// A program without reductions. It may have no outputs, and then does nothing.
struct Phase {
  Program program;
  SmallVector<Holder> operands;  // the outputs first
};

struct Reduction {
  Reducer reducer;
  Holder terms, totals;
  Holder offsets;  // if any, they are subtracted from the terms
};

struct Round {
  Phase terms;  // fills the buffers that the reductions read, where they cannot read an operand
  Phase offsets;
  SmallVector<Reduction, 4> reductions;
};

struct RowPlan {
  // With `keeps_buffers`, a later phase reads what an earlier one has put in a buffer.
  RowPlan(const Program& program, const Loop& loop, bool keeps_buffers);

  std::vector<Round> rounds;
  // Outputs come last, since one may replace an input. They are those with an element for each
  // position, those that are computed for each row, and those that are totals themselves.
  Phase elements, summaries, totals;
  int buffer_count = 0, total_count = 0;
};

std::ostream& operator<<(std::ostream& out, const RowPlan& plan);

}  // namespace elemwise::cpu
