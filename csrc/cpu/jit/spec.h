// Describes a generated kernel, which runs a program over rows of columns.
#pragma once

#include <string>
#include <vector>

#include "cpu/kernels.h"
#include "ir/program.h"

namespace elemwise::cpu::jit {

inline constexpr int kMostOperands = 48;
// A reduction has this many partial results; see kernels/reduce.h.
inline constexpr int kPartials = 32;

// Along a longer row than this, it hardly matters how slowly its own values are computed.
inline constexpr int64_t kShortRow = 128;

// The processor follows one stream in each page, so it has more lines on their way if a kernel
// takes its blocks in turn from two runs of so many columns. Such a kernel fetches ahead in that
// order.
inline constexpr int64_t kAlternatingRun = 2048, kColumnsAhead = 512;

// How an operand's elements lie along a row.
enum class Columns : uint8_t {
  kDense,
  kRepeated,  // one stands for the whole row
  kDoubled,   // each stands for two columns, as a byte of two 4-bit codes does
  kParity,    // an iota that is 0 in the even columns and 1 in the odd ones
  kReversed,  // an input that is dense, but runs backwards
};

constexpr bool is_contiguous(Columns columns) {
  return columns == Columns::kDense || columns == Columns::kReversed;
}

// How the columns after the last whole block are done.
enum class Tail : uint8_t {
  kNone,
  kOverlapped,  // by a block that is moved back to fit
  kMasked,
};

// It takes an address and a row stride for each operand, and gives false if a step failed.
using KernelFunction = bool (*)(char* const* data, const int64_t* row_strides, int64_t rows,
                                int64_t cols, const uint64_t* constants);

// What a kernel does with a reduction among its outputs depends on that operand's columns.
//   kRepeated  It reduces each row, of at most kReducedStretch. The totals lie side by side, and it
//              may write up to a vector's width past them.
//   kDense     It combines each term with the partial result that the operand holds.
//   kDoubled   It packs each two columns into a byte.
struct KernelSpec {
  struct Prefetch {
    int8_t step;  // in bytes, from one column to the next
    bool is_written;
    bool is_distant;  // it is fetched only into the second-level cache
  };

  const KernelSet* kernels;
  Program program;                   // after `prepare` with a GeneratedTarget
  SmallVector<Columns, 32> columns;  // for each of the program's operands
  SmallVector<Prefetch> prefetches;  // further operands, which are only fetched into the cache
  bool alternates = false;           // between two runs of columns; see kAlternatingRun
  int lanes = 0;                     // the columns in a block
  Tail tail = Tail::kNone;
  bool is_one_block = false;
  int rows_in_fold = 0;  // so many rows' partial results are folded together

  bool is_for_avx2() const { return kernels->generated.vector_bytes == 32; }

  // Chooses the blocks for rows that have either of two lengths. With `may_repeat`, no output is
  // also an input.
  void fit(int64_t cols, int64_t other_cols, bool may_repeat);

  // Gives the constants that are not literal.
  std::vector<uint64_t> constants() const;

  // Gives bytes that are equal for two specs if their code is.
  std::string key() const;
};

// Says whether a constant is part of the code. The others are arguments, since they may be sizes or
// change at each call.
bool is_literal(const Program& program, NodeId id);

// Gives the function in LLVM's intermediate representation.
std::string text_of(const KernelSpec& spec);

}  // namespace elemwise::cpu::jit
