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
    kBuffer,   // in the cache, with an element for each position or for each span
    kTotals,   // one for each row
  };

  Kind kind = Kind::kNone;
  DType dtype{};
  int index = 0;
  int first_dim = 0;  // the values are the same along the dimensions before it
  bool is_iota = false, is_summed = false;  // of an operand; see Node and Program

  bool is(const Holder& other) const { return kind == other.kind && index == other.index; }
};

// A program without reductions.
struct Phase {
  Program program;
  SmallVector<Holder> operands;  // the outputs first

  int first_dim() const { return operands[0].first_dim; }
};

struct Reduction {
  Reducer reducer;
  Holder terms, totals;
  Holder others;   // if any, offsets among the totals, or factors in a buffer; see ReduceArgs
  Holder squares;  // the second totals of kMoments
};

struct Round {
  // They give the offsets, and fill buffers with the terms that cannot be read from an operand.
  std::vector<Phase> phases;
  SmallVector<Reduction, 4> reductions;
};

struct RowPlan {
  // With `keeps_buffers`, a later phase reads what an earlier one has put in a buffer.
  RowPlan(const Program& program, const Loop& loop, bool keeps_buffers);

  std::vector<Round> rounds;
  // They come last, and those with the most elements first, since one may replace an input.
  std::vector<Phase> outputs;
  int buffer_count = 0, total_count = 0;
};

std::ostream& operator<<(std::ostream& out, const RowPlan& plan);

}  // namespace elemwise::cpu
