// A kernel's parameters, and how a thread finds its runs from them. `Kernel` is generated, and has
// a Tiling `kTiling`, the Forms `kForms` of its operands, and the number `kWords` of its constants.
#pragma once

#include "cuda/kernels/runs.h"
#include "cuda/kernels/tiling.h"

namespace elemwise::cuda {

// Division by a multiplication and a shift (Granlund and Montgomery). Neither side is negative.
template <class Index>
struct Divisor {
  Index value, multiplier, shift;

  ELEMWISE_INLINE Index divide(Unsigned<Index> n) const {
    if constexpr (sizeof(Index) == 4) {
      return (__umulhi(n, multiplier) + n) >> shift;
    } else {
      return (__umul64hi(n, multiplier) + n) >> shift;
    }
  }
};

// cuda/parameters.cpp writes these fields in this order, and cuda/layout.h explains the counts.
template <class Kernel>
struct Parameters {
  using Index = Conditional<Kernel::kTiling.is_wide, int64_t, int32_t>;
  static constexpr int kRank = Kernel::kTiling.rank,
                       kOperands = sizeof(Kernel::kForms) / sizeof(Form);

  char* data[kOperands];  // of an iota, its first value
  Index length, row_count, part_length, warps, filled_slots, depth, choices;
  Divisor<Index> parts, slices, sizes[kRank];
  Index strides[kOperands][kRank];  // in elements
  uint32_t constants[Kernel::kWords];
};

template <class Kernel>
class Thread {
 public:
  using Index = typename Parameters<Kernel>::Index;
  static constexpr Tiling kTiling = Kernel::kTiling;
  static constexpr int kRun = kTiling.run, kLanes = kTiling.lanes, kRowRank = kTiling.row_rank,
                       kRank = kTiling.rank;
  template <int kOperand>
  static constexpr Form kForm = Kernel::kForms[kOperand];

  // Where a run lies.
  struct Site {
    Index row, position;
    int count;  // of its positions that exist

    ELEMWISE_INLINE bool has(int i) const { return kTiling.is_ragged ? i < count : count != 0; }
  };

  const Parameters<Kernel>& given;
  int lane;        // among those of its group in the warp
  int neighbour;   // the number of its group in the warp
  int slot = 0;    // the number of the stretch of a part that its warp holds
  Index part = 0;  // of the row
  Index band = 0;  // the number of its set of rows

  // `block` is the number of the thread's block among those of its job.
  ELEMWISE_INLINE Thread(const Parameters<Kernel>& given, uint32_t block)
      : given(given), lane(threadIdx.x % kLanes), neighbour(threadIdx.x % kWarp / kLanes) {
    constexpr Number kStack = kTiling.stack;
    Number group = Number{block} * (kTiling.threads / kLanes) + threadIdx.x / kLanes;
    if constexpr (kTiling.slots > 1) {
      group = Number{block} * (kWarp / kLanes) + neighbour;
      slot = threadIdx.x / kWarp;
    }
    band = group;
    if constexpr (kRank == kRowRank) {
      part = group;
      band = 0;
    } else if constexpr (kTiling.has_parts) {
      const Index outer = given.parts.divide(group / kStack);
      part = group / kStack - outer * given.parts.value;
      band = outer * kStack + group % kStack;
    }
    find_rows();
  }

  // This is for a kernel that divides the loop among its threads itself.
  ELEMWISE_INLINE Thread(const Parameters<Kernel>& given, Index band, Index part, int lane)
      : given(given), lane(lane), neighbour(0), part(part), band(band) {
    find_rows();
  }

  // These give the thread as it is in a later turn of a loop.
  ELEMWISE_INLINE Thread in_slot(int other) const {
    Thread moved = *this;
    moved.slot = other;
    return moved;
  }
  ELEMWISE_INLINE Thread further_down(Index rows) const {
    Thread moved = *this;
    moved.first_row_ += rows;
    return moved;
  }

  // Whether all runs of the thread's warp are whole, in the stretch that it holds. All lanes agree.
  ELEMWISE_INLINE bool fills_slot() const {
    return kLanes == kWarp && kTiling.rows == 1 && !kTiling.has_parts && first_row_ < end_row_ &&
           (slot + 1) * kTiling.runs * kLanes * kRun <= given.length;
  }
  // Gives a thread that takes this for granted.
  ELEMWISE_INLINE Thread as_filled() const {
    Thread filled = *this;
    filled.is_filled_ = true;
    return filled;
  }

  // Gives run `k` of the thread's row `r`.
  ELEMWISE_INLINE Site site(int r, int k) const {
    const Index first = part * given.part_length + (slot * kTiling.runs * kLanes + lane) * kRun;
    return site_at(r, first + k * kLanes * kRun);
  }

  // Gives the first run of the thread's row `r`, whichever thread has it.
  ELEMWISE_INLINE Site start(int r) const { return site_at(r, 0); }

  // Gives an element's distance from the operand's first.
  template <int kOperand>
  ELEMWISE_INLINE Index offset(Index row, Index position) const {
    return row_offset<kOperand>(row) + offset_within<kOperand, 0, kRowRank>(position);
  }

  template <int kOperand>
  ELEMWISE_INLINE Index row_offset(Index row) const {
    return offset_within<kOperand, kRowRank, kRank>(row);
  }

  // Whether a position is the first of those in its row that share an element of the operand.
  template <int kOperand>
  ELEMWISE_INLINE bool is_first_at(Index position) const {
    constexpr uint64_t kZero = kForm<kOperand>.zero, kRow = (uint64_t{1} << kRowRank) - 1;
    if constexpr ((kZero & kRow) == kRow) return position == 0;
    bool is_first = true;
    ELEMWISE_UNROLLED
    for (int dim = 0; dim < kRowRank; ++dim) {
      const Index outer = dim + 1 == kRowRank ? 0 : divide(position, dim);
      if (kZero >> dim & 1) is_first &= position == outer * size(dim);
      position = outer;
    }
    return is_first;
  }

  template <class T>
  ELEMWISE_INLINE Values<T, 1> constant(int word) const {
    uint64_t bits = given.constants[word];
    if constexpr (sizeof(T) == 8) bits |= uint64_t{given.constants[word + 1]} << 32;
    return {from_raw<T>(bits)};
  }

 private:
  using Number = Unsigned<Index>;

  ELEMWISE_INLINE void find_rows() {
    constexpr Number kRows = kTiling.rows;
    end_row_ = given.row_count;
    if constexpr (kTiling.order == Rows::kLooped) {
      const Index outer = given.slices.divide(band), height = given.sizes[kRowRank].value;
      first_row_ = outer * height + (band - outer * given.slices.value) * given.depth;
      end_row_ = lesser(lesser(first_row_ + given.depth, (outer + 1) * height), end_row_);
    } else if constexpr (kTiling.order == Rows::kAdjacent) {
      first_row_ = band * kRows;
    } else {
      first_row_ = Number(band) / kWarp * (kWarp * kRows) + Number(band) % kWarp;
    }
  }

  ELEMWISE_INLINE Site site_at(int r, Index position) const {
    const Index row = first_row_ + r * (kTiling.order == Rows::kSpread ? kWarp : 1);
    if (is_filled_) return {row, position, kRun};
    const bool exists = (kRank == kRowRank || row < end_row_) && position < given.length;
    const int count = kTiling.is_ragged ? lesser<Index>(given.length - position, kRun) : kRun;
    return {row, position, exists ? count : 0};
  }

  static ELEMWISE_INLINE int fixed_size(int dim) {
    constexpr Tiling kOwn = kTiling;
    return dim < kFixedDims ? kOwn.fixed_sizes[dim] : 0;
  }

  ELEMWISE_INLINE Index size(int dim) const {
    return fixed_size(dim) != 0 ? fixed_size(dim) : given.sizes[dim].value;
  }

  ELEMWISE_INLINE Index divide(Unsigned<Index> index, int dim) const {
    return fixed_size(dim) != 0 ? index / fixed_size(dim) : given.sizes[dim].divide(index);
  }

  // `index` numbers a position in some dimensions. Each adds its quotient, times what its stride
  // has more than the last one's extent. So a dimension that continues the last costs nothing.
  template <int kOperand, int kBegin, int kEnd>
  ELEMWISE_INLINE Index offset_within(Index index) const {
    constexpr Form kOwn = kForm<kOperand>;
    Unsigned<Index> total = 0, extent = 0;
    ELEMWISE_UNROLLED
    for (int dim = kBegin; dim < kEnd; ++dim) {
      const Unsigned<Index> stride = kOwn.zero >> dim & 1        ? 0
                                     : kOwn.one >> dim & 1       ? 1
                                     : kOwn.minus_one >> dim & 1 ? -1
                                                                 : given.strides[kOperand][dim];
      if (!(kOwn.joined >> dim & 1)) total += index * (stride - extent);
      extent = stride * size(dim);
      index = divide(index, dim);
    }
    return total;
  }

  Index first_row_, end_row_;
  bool is_filled_ = false;  // always known to the compiler
};

}  // namespace elemwise::cuda
