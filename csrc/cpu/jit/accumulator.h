// Writes a reduction along a row, in the order of kernels/reduce.h.
#pragma once

#include "cpu/jit/block_memory.h"

namespace elemwise::cpu::jit {

// Combines two partial results of a reduction. An extreme passes NaN on.
Value combine(Builder& builder, Op op, const Value& a, const Value& b);

class Accumulator {
 public:
  // It is for an output that is a reduction or is summed, and has one element for each row.
  Accumulator(Builder& builder, const KernelSpec& spec, int output);

  int output() const { return output_; }
  NodeId terms() const { return terms_; }

  State start() const;
  State take(const State& state, const Value& terms, const Value& active) const;
  // Sets the partial results of a row aside in one of `rows_in_fold` slots, or adds them to a sum.
  void end_row(const State& state, const Value& slot, const Value& row) const;
  // Folds the slots, and stores a total for each.
  void store_totals(const Value& to) const;

 private:
  Value combined(const Value& a, const Value& b) const;
  Value halved(Value x, int lanes) const;
  Value folded(int first, int distance) const;

  Builder& b_;
  const KernelSpec& spec_;
  int output_;
  bool is_summed_;
  // The bits of magnitudes are in their order, with NaN last.
  bool compares_bits_ = false;
  Op op_ = Op::sum;
  NodeId terms_;
  Type type_ = Type::kDouble;
  Value neutral_, slots_;
};

}  // namespace elemwise::cpu::jit
