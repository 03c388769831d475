// What is fixed when a kernel is compiled, apart from its steps. The host includes this file too.
//
// A kernel sees its loop as *rows*: the first `row_rank` dimensions number the positions of a row,
// and the others number the rows. A *run* is a few consecutive positions, which a thread loads with
// one instruction where it can. A *group* is the threads that share a row, or a *part* of one.
// Neighbouring threads of a group take neighbouring runs.
#pragma once

#include <stdint.h>

namespace elemwise::cuda {

inline constexpr int kWarp = 32;
// The most bytes that one instruction moves.
inline constexpr int kPacketBytes = 16;
// The sizes of so many dimensions may be compiled in.
inline constexpr int kFixedDims = 3;
// Up to this magnitude a zero point can be added to 16-bit values, or subtracted, in float32.
inline constexpr int64_t kSmallZeroPoint = 1 << 21;

// These give the nearest power of two that is no less than a count, and that is no more, or 1.
constexpr int64_t power_of_two_from(int64_t count) {
  return count <= 1 ? 1 : 2 * power_of_two_from((count + 1) / 2);
}
constexpr int64_t power_of_two_to(int64_t count) { return power_of_two_from(count / 2 + 1); }

// How a thread's rows are chosen.
enum class Rows : uint8_t {
  kSpread,    // they are 32 apart, so that a warp's accesses are contiguous however short rows are
  kAdjacent,  // they follow each other
  kLooped,    // likewise, and the thread takes further ones in a loop, to sum down their columns
};

struct Tiling {
  // A thread holds `runs` runs of `run` positions, in each of `rows` rows.
  int16_t run = 1, runs = 1, rows = 1;
  // The threads of a group that lie in one warp. In a scan, all threads of a group.
  int16_t lanes = kWarp;
  // A power of two that bounds the partial results of a row which meet in shared memory. If it is
  // more than 1, all warps of a block share their rows.
  int16_t slots = 1;
  // So many groups in a row take the same part of different rows.
  int16_t stack = 1;
  // The launch bounds: the most threads in a block, and the blocks that a multiprocessor must hold.
  int16_t threads = 128, blocks = 1;
  // Of a scan whose rows have parts: see LookBack in scan.h.
  int16_t digits = 0, digit_bits = 0;
  int16_t rank = 0, row_rank = 0;
  int16_t fixed_sizes[kFixedDims] = {};  // 0 for a size that is a parameter
  Rows order = Rows::kSpread;
  bool is_wide = false;     // indices have 64 bits
  bool is_ragged = false;   // a row's last run is short
  bool has_parts = false;   // several groups share a row
  bool streams = false;     // a row does not fit in registers, so each round reads it again
  bool uses_table = false;  // a block first works out the results for all 256 bytes
};

enum class Role : uint8_t {
  kMemory,
  kIota,
  kIotaFromZero,
  kTransposed,  // an operand whose elements in a thread's rows are contiguous
  // Two inputs, or two outputs, whose elements alternate. Both have the form of their pairs.
  kFirstOfPair,
  kSecondOfPair,
  kOfParts,     // an output with a value for each part of a row; its first stride goes with parts
  kColumnSums,  // an output with a dense row for each group, which sums the group's rows
};

// How an operand lies in the loop.
struct Form {
  // These have a bit for each dimension: its stride is 0; it is 1; it is -1; it continues the one
  // before.
  uint64_t zero = 0, one = 0, minus_one = 0, joined = 0;
  // The positions of a run that share an element.
  int16_t unit = 1;
  // The elements that one aligned access moves, or 0 if those of a run are not contiguous.
  int16_t packet = 0;
  int16_t partner = 0;      // of one of a pair: the other's position among the inputs or outputs
  bool is_guarded = false;  // an input that is loaded only where a step says that it is used
  Role role = Role::kMemory;

  // Whether the first stride that is not 0 is -1.
  constexpr bool is_reversed() const { return (minus_one & (zero + 1)) != 0; }
};

}  // namespace elemwise::cuda
