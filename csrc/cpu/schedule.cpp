#include "cpu/schedule.h"

#include <algorithm>
#include <numeric>

#include "cpu/scratch.h"

namespace elemwise::cpu {
namespace {

// The size of a tile buffer of the widest dtype. A few of them, and the operands streaming past,
// fit in a 32 KiB L1 cache.
constexpr int64_t kBufferBytes = 4096;
// A program of up to this many instructions has so few buffers that they can be twice as large.
constexpr size_t kShortProgram = 5;
// A generated kernel needs few buffers.
constexpr int64_t kGeneratedScale = 4;
// Adding to sums gains more from many rows in a tile than it loses by leaving the L1 cache.
constexpr int64_t kSummingScale = 8;
// A transposed operand needs a tile that is long in both directions.
constexpr int64_t kTransposedScale = 16;

// A row of results that cost this much is worth a larger buffer, which often holds all of it, and
// otherwise another order of tiles.
constexpr int kWorthKeeping = 3;
constexpr int64_t kComputedRowScale = 4;

class Scheduler {
 public:
  Scheduler(const Lowered& lowered, const Loop& loop, Schedule& schedule)
      : instructions_(lowered.instructions),
        loop_(loop),
        tiling_(schedule.tiling),
        places_(schedule.placements) {}

  // False if the buffers do not fit in the scratch memory.
  bool run(int64_t buffer_elements, int64_t max_tile) {
    int64_t capacity = max_tile, max_cols = max_tile, max_rows = max_tile;
    bool computes_rows = false;
    for (size_t i = 0; i < instructions_.size(); ++i) classify(i);
    for (size_t i = 0; i < instructions_.size(); ++i) {
      Placement& place = places_[i];
      if (instructions_[i].is_output()) place.buffered |= overwrites_needed_input(i);
      if (!place.buffered) continue;
      if (place.varies_by_col && (place.varies_by_row || tiling_.row_dim < 0)) {
        capacity = buffer_elements * (tiling_.transposed ? kTransposedScale : 1);
      } else {
        (place.varies_by_col ? max_cols : max_rows) = buffer_elements;
        computes_rows |= place.varies_by_col && instructions_[i].cost >= kWorthKeeping;
      }
    }
    if (computes_rows) max_cols *= kComputedRowScale;
    tiling_.fit(loop_, capacity, max_cols, max_rows);
    for (size_t i = 0; i < instructions_.size(); ++i) {
      if (!instructions_[i].is_output() || !places_[i].buffered) continue;
      instructions_[i].is_summed ? try_summing_in_kernel(i) : find_partner(i);
      places_[i].last_use = instructions_.size();  // its buffer is emptied when the tile ends
    }
    return assign_buffers();
  }

 private:
  int writer_of(int index) const { return index - instructions_[index].nth_result; }

  void classify(size_t index) {
    const Instruction& instruction = instructions_[index];
    Placement& place = places_[index] = {};
    const int size = size_of(instruction.dtype);
    if (instruction.is_summed) {
      place.buffered = place.varies_by_col = true;
      place.varies_by_row = tiling_.row_dim >= 0;
    } else if (instruction.operand >= 0) {
      const Strided& operand = loop_.operands[instruction.operand];
      place.row_stride = tiling_.row_dim < 0 ? 0 : operand.strides[tiling_.row_dim];
      place.varies_by_row = place.row_stride != 0;
      place.varies_by_col = !tiling_.has_column_step(loop_, operand, 0);
      place.buffered = instruction.is_iota ||
                       (place.varies_by_col && !tiling_.has_column_step(loop_, operand, size));
    } else if (instruction.is_step()) {
      place.buffered = true;
      bool spread_out = false;
      for (int i = 0; i < instruction.arity; ++i) {
        const Placement& arg = places_[instruction.args[i]];
        place.varies_by_col |= arg.varies_by_col;
        place.varies_by_row |= arg.varies_by_row;
        spread_out |= !arg.buffered && arg.varies_by_row &&
                      arg.row_stride != size_of(instructions_[instruction.args[i]].dtype);
      }
      // A step on one value per row runs down the rows, which needs those values side by side.
      place.varies_by_col |= spread_out;
    }
    for (int i = 0; i < instruction.arity; ++i) places_[instruction.args[i]].last_use = index;
    place.is_cached = instruction.varying_dims != loop_.all_dims();
  }

  // An output that starts where an input does is the same view.
  bool overwrites_needed_input(int output) const {
    const char* const data = loop_.operands[instructions_[output].operand].data;
    for (size_t i = 0; i < instructions_.size(); ++i) {
      const Instruction& input = instructions_[i];
      if (input.kind == Node::Kind::kInput && places_[i].last_use > writer_of(output) &&
          loop_.operands[input.operand].data == data)
        return true;
    }
    return false;
  }

  // A generated kernel adds to a row of sums by itself.
  void try_summing_in_kernel(int output) {
    const Strided& sums = loop_.operands[instructions_[output].operand];
    Placement& place = places_[output];
    if (!instructions_[writer_of(output)].is_generated ||
        !tiling_.has_column_step(loop_, sums, sizeof(double)))
      return;
    place.buffered = false;
    place.row_stride = tiling_.row_dim < 0 ? 0 : sums.strides[tiling_.row_dim];
  }

  void find_partner(int output) {
    const Strided& even = loop_.operands[instructions_[output].operand];
    const int size = size_of(instructions_[output].dtype);
    for (size_t i = 0; even.strides[0] == 2 * size && i < instructions_.size(); ++i) {
      const Instruction& other = instructions_[i];
      if (!other.is_output() || other.is_summed || size_of(other.dtype) != size) continue;
      const Strided& odd = loop_.operands[other.operand];
      if (odd.data != even.data + size ||
          !std::equal(even.strides, even.strides + loop_.rank, odd.strides))
        continue;
      places_[output].partner = i;
      places_[i].partner = Placement::kZipped;
    }
  }

  struct Buffer {
    int64_t offset, bytes;
    int free_after;  // an instruction
  };

  bool assign_buffers() {
    const int64_t cols = tiling_.whole_cols(loop_) * tiling_.col_extent;
    SmallVector<Buffer> shared;
    int64_t used = 0;
    for (int i = 0; i < static_cast<int>(places_.size()); ++i) {
      Placement& place = places_[i];
      if (!place.buffered) continue;
      const int64_t size = size_of(instructions_[i].dtype);
      // An odd number of cache lines, or a transposition's writes down a column would collide.
      const int64_t padding = tiling_.transposed ? 64 : 0;
      const int64_t row_bytes = place.varies_by_col ? round_up(cols * size, 64) | padding : size;
      const int64_t bytes =
          round_up(row_bytes * (place.varies_by_row ? tiling_.row_extent : 1), 64);
      place.row_stride = place.varies_by_row ? row_bytes : 0;

      const auto is_free = [&](const Buffer& b) {
        return b.free_after < writer_of(i) && b.bytes >= bytes;
      };
      const auto reused =
          place.is_cached ? shared.end() : std::find_if(shared.begin(), shared.end(), is_free);
      if (reused != shared.end()) {
        place.buffer = reused->offset;
        reused->free_after = std::max(i, place.last_use);
        continue;
      }
      place.buffer = used;
      used += bytes;
      if (!place.is_cached) shared.push_back({place.buffer, bytes, std::max(i, place.last_use)});
    }
    return used <= Scratch::kTileBytes;
  }

  const SmallVector<Instruction>& instructions_;
  const Loop& loop_;
  Tiling& tiling_;
  SmallVector<Placement>& places_;
};

// Tiles follow each other in memory order, unless another order lets rows that took real work
// to gather or compute serve many tiles in turn.
void order_dimensions(const Lowered& lowered, const Loop& loop, Schedule& schedule) {
  std::iota(schedule.order, schedule.order + loop.rank, 0);
  const auto saving = [&](int dim) {
    int cost = 0;
    for (size_t i = 0; i < lowered.instructions.size(); ++i) {
      const Placement& place = schedule.placements[i];
      if (!place.varies_by_col || lowered.instructions[i].varying_dims >> dim & 1) continue;
      const bool is_gathered = place.buffered && !lowered.instructions[i].is_step();
      cost += is_gathered ? kWorthKeeping : lowered.instructions[i].cost;
    }
    return cost < kWorthKeeping ? 0 : cost;
  };
  for (int sorted = 1; sorted < loop.rank; ++sorted) {
    uint8_t* dim = schedule.order + sorted;
    for (; dim != schedule.order && saving(dim[0]) > saving(dim[-1]); --dim)
      std::swap(dim[0], dim[-1]);
  }
}

}  // namespace

Schedule make_schedule(const Lowered& lowered, const Loop& loop, int64_t max_tile) {
  int element_sizes[kMaxOperands];
  std::fill_n(element_sizes, loop.operand_count, 1);
  int block = 1, widest = 1;
  bool sums = false, sums_rows = false;
  for (const Instruction& instruction : lowered.instructions) {
    if (instruction.operand >= 0) {
      element_sizes[instruction.operand] =
          instruction.is_summed ? sizeof(double) : size_of(instruction.dtype);
    }
    sums |= instruction.is_summed;
    if (instruction.is_summed && loop.rank > 1)
      sums_rows |= loop.operands[instruction.operand].strides[1] == 0;
    if (instruction.varying_dims & 1) block = std::max(block, instruction.kernel.block);
    widest = std::max(widest, size_of(instruction.dtype));
  }
  const bool is_short = lowered.instructions.size() <= kShortProgram;
  const int64_t scale = lowered.generated ? (sums ? kSummingScale : kGeneratedScale)
                        : is_short        ? 2
                                          : 1;
  int64_t elements = kBufferBytes * scale / widest;
  Schedule schedule(Tiling(loop, element_sizes, block, elements, sums_rows),
                    lowered.instructions.size());
  while (!Scheduler(lowered, loop, schedule).run(elements, max_tile)) {
    elements /= 2;
    schedule.tiling = Tiling(loop, element_sizes, block, elements, sums_rows);
  }
  order_dimensions(lowered, loop, schedule);
  return schedule;
}

jit::KernelSpec spec_for_tiles(const Lowered& lowered, const Loop& loop, const Schedule& schedule,
                               const KernelSet& kernels) {
  jit::KernelSpec spec;
  spec.kernels = &kernels;
  spec.program = *lowered.generated;
  const int results = spec.program.outputs.size(), first = lowered.instructions.size() - results;
  const Instruction& call = lowered.instructions[first];
  bool is_in_place = false;
  for (int i = 0; i < results + call.arity; ++i) {
    const int value = i < results ? first + i : call.args[i - results];
    const Instruction& instruction = lowered.instructions[value];
    const Placement& place = schedule.placements[value];
    spec.columns.push_back(place.varies_by_col ? jit::Columns::kDense : jit::Columns::kRepeated);
    if (instruction.is_summed && !place.buffered) spec.program.summed |= 1u << i;
    for (int output = 0; instruction.kind == Node::Kind::kInput && output < results; ++output)
      is_in_place |= loop.operands[output].data == loop.operands[instruction.operand].data;
  }
  const Tiling& tiling = schedule.tiling;
  const int64_t whole = tiling.whole_cols(loop),
                last = (loop.sizes[tiling.col_dims - 1] - 1) % tiling.col_extent + 1;
  spec.fit(whole * tiling.col_extent, whole * last, !is_in_place);
  return spec;
}

}  // namespace elemwise::cpu
