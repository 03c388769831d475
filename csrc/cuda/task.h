// A program with its loop, in a form that can be rewritten and that holds no address.
#pragma once

#include <array>
#include <cstdlib>
#include <numeric>
#include <vector>

#include "cuda/kernels/tiling.h"
#include "ir/iota.h"
#include "ir/loop.h"
#include "ir/program.h"
#include "ir/scan.h"

namespace elemwise::cuda {

using Dims = std::vector<int64_t>;

// Where an operand starts.
struct Address {
  static constexpr int kScratch = -1;

  int base;        // an operand of the caller's loop, or kScratch
  int64_t offset;  // in bytes; of an iota, in its values
  int residue;     // of the whole address, modulo 16

  // Gives the alignment, in bytes and at most 16, of what lies so many bytes further on.
  int alignment(int distance = 0) const { return std::gcd(residue + distance, kPacketBytes); }
};

struct Operand {
  Address address;
  DType dtype;
  Dims strides;  // in elements, of either sign
  Role role = Role::kMemory;
  int partner = 0;          // see Form
  bool is_summed = false;   // see Program::summed
  int64_t start_bound = 0;  // of an iota; see iota_start_bound

  bool is_iota() const { return role == Role::kIota || role == Role::kIotaFromZero; }
  // Gives the distance between neighbours along a dimension, whichever way it runs.
  int64_t spacing(int dim) const { return std::abs(strides[dim]); }
  // Gives the first dimension along which it is contiguous, either way, or else its rank.
  int contiguous_dim() const;
  // Whether it changes along any of the dimensions from `begin` to `end`.
  bool varies(int begin, int end) const;
};

// Rewrites a program into the steps that kernels have.
Program prepare_for_cuda(const Program& program);

// Marks the shift counts and bit masks of a long program, whose values are written into its kernel.
// The compiler then joins their steps. A short program is bound by memory even without that, and
// keeps one kernel for all values.
std::vector<bool> shifts_and_masks_of(const Program& prepared);

// What a task's kernel does. Only the first kind has a program.
struct Algorithm {
  enum class Kind : uint8_t { kProgram, kScan, kGather, kScatterAdd };

  Kind kind = Kind::kProgram;
  Scan::Op scan{};
};

struct Task {
  Algorithm algorithm;
  // An input's `operand` is its position in `inputs`, and a constant's is its position in the
  // program that the task began with.
  Program program;
  std::vector<bool> shifts_and_masks;  // of the program that the task began with
  Dims sizes;
  int row_rank = 0;
  std::vector<Operand> outputs, inputs;
  // If this is a step, the first input is loaded only in the runs where that is true somewhere.
  NodeId guard = -1;
  // A look-up's last dimension has a size of 1, and its indices choose among so many places on it.
  int64_t choices = 0;

  Task() = default;
  Task(const Program& prepared, const Loop& loop);
  // The loop has one output, and the dtypes are those of all its operands.
  Task(Algorithm algorithm, const Loop& loop, const std::array<DType, 3>& dtypes);

  int rank() const { return sizes.size(); }
  int64_t count(int begin, int end) const;
  int64_t element_count() const { return count(0, rank()); }
  int64_t length() const { return count(0, row_rank); }
  int64_t row_count() const { return count(row_rank, rank()); }
  bool reduces_rows() const;
  bool has_sums() const;
  bool has_role(Role role) const;  // among the outputs
  int longest_span() const;
  // Whether all positions of a row that share an element of the operand lie in one span, and so in
  // one warp. Only then can a thread replace the element with no barrier.
  bool shares_within_span(const Operand& operand) const;

  // Gives the outputs, and then the inputs.
  std::vector<const Operand*> operands() const;

  NodeId add_input(const Operand& input);
  void add_output(NodeId node, const Operand& output);
  // Gives a task with the same loop and steps, and no outputs.
  Task without_outputs() const;
  // Drops the steps and inputs that no output needs.
  void prune();

  // Keeps the given dimensions, in that order.
  void select_dims(const std::vector<int>& dims);
  // Keeps the positions from `begin` to `end` of the first dimension.
  void narrow(int64_t begin, int64_t end);
  void swap_dims(int a, int b);
  // Drops dimensions of size 1, and joins those that all operands walk as one. A row keeps at least
  // one dimension, and so do the others together.
  void simplify();
  // Likewise, and orders those past the row as an operand that varies along all dimensions does.
  void order_by_memory();
};

// Gives the integer type that holds two elements of a dtype.
inline DType twice_as_wide(DType dtype) {
  return size_of(dtype) == 1 ? DType::kInt16 : size_of(dtype) == 2 ? DType::kInt32 : DType::kInt64;
}

// Gives the one integer type in which all dtypes of a size are moved.
inline DType raw_bits(DType dtype) { return size_of(dtype) == 1 ? DType::kUInt8 : raw_type(dtype); }

// Gives the operand of a loop that starts half a step before this one, or else -1. The elements of
// the two may then alternate.
int operand_before(const Loop& loop, int operand);

// Gives the first value of a loop's iota, whose elements have so many bytes.
inline int64_t iota_start(const Loop& loop, int operand, int size) {
  return (reinterpret_cast<intptr_t>(loop.operands[operand].data) - kIotaOrigin) / size;
}

// Gives one of three bounds on the magnitude of that value. A task knows no more of it, so calls
// whose iotas start elsewhere can share their launches.
inline int64_t iota_start_bound(const Loop& loop, int operand, DType dtype) {
  const int64_t magnitude = std::abs(iota_start(loop, operand, size_of(dtype)));
  return magnitude == 0 ? 0 : magnitude <= 1 << 30 ? 1 << 30 : INT64_MAX / 2;
}

inline bool reduces_row(const Node& node) { return node.is_reduction() && node.span == 0; }

}  // namespace elemwise::cuda
