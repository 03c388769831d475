// Writes the loads and stores of a block: the columns that one turn of a kernel's loop handles.
#pragma once

#include "cpu/jit/builder.h"
#include "cpu/jit/spec.h"

namespace elemwise::cpu::jit {

// Which column of a block each lane holds.
//
// Where bfloat16 prevails, registers take turns to hold the even and the odd columns of one in
// memory. Widening and rounding then move no element to another lane.
class LaneOrder {
 public:
  explicit LaneOrder(const KernelSpec& spec);

  bool is_interleaved() const { return half_ != 0; }
  int column_of(int lane) const;
  int lane_of(int column) const;
  Value from_columns(Builder& builder, const Value& x) const;
  Value to_columns(Builder& builder, const Value& x) const;

 private:
  int half_ = 0;  // the lanes in a register of float32, if they are interleaved
};

// A `row` is the address of an operand's first element in the current row.
class BlockMemory {
 public:
  // The block starts at the column `first`. A tail has only `count` columns, at least one, and
  // touches no others.
  BlockMemory(Builder& builder, const KernelSpec& spec, Value first, Value count = {});

  // Gives the mask of a tail's lanes, or else an empty value.
  const Value& active() const { return active_; }

  Value read(const Node& input, const Value& row);
  // With `is_quiet`, `x` holds no signalling NaN, and with `is_rounded` only what `dtype` holds.
  void write(const Value& x, DType dtype, const Value& row, bool is_quiet = false,
             bool is_rounded = false);
  // Adds float32 terms to a row of float64.
  void add_to_sums(const Value& terms, const Value& row);
  // Writes a byte of the low 4 bits of each two columns.
  void pack(const Value& bytes, const Value& row);
  void prefetch(KernelSpec::Prefetch stream, const Value& row);
  // These two move elements as they are stored, in the order of the columns. They take all of the
  // block's lanes, or half as many for an element in two columns.
  Value load(Type type, int lanes, const Value& row);
  void store(const Value& x, const Value& row);
  // Likewise, for an input whose columns are contiguous in either direction.
  Value load_contiguous(const Node& input, const Value& row);

 private:
  Value load_at(const Value& from, Type type, int lanes);
  Value address(const Value& row, int size, int columns_in_element);
  Value mask_of(int lanes, int unit, const Value& bytes);
  Value bytes_of_tail(int size, int lanes);
  Value in_last_word(const Value& bytes, int size, int offset);
  void store_in_order(const Value& x, const Value& to);

  Builder& b_;
  const KernelSpec& spec_;
  const LaneOrder order_;
  const Value first_, count_;
  Value active_;
};

// Gives the position that an iota has at an address, as an int32.
Value position_at(Builder& builder, const Value& address, DType dtype);

}  // namespace elemwise::cpu::jit
