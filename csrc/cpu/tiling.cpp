#include "cpu/tiling.h"

#include <algorithm>
#include <numeric>

#include "cpu/kernels.h"

namespace elemwise::cpu {
namespace {

// Fewer elements than this do not pay for a tile's bookkeeping.
constexpr int64_t kSmallestUsefulTile = 256;
// The rows of a transposed tile: enough to use whole cache lines of the transposed operand.
constexpr int64_t kTransposedRows = 32;

// The rows of a tile that skips a dimension. The next tiles fill its gaps while they are in cache.
constexpr int64_t kInterleavedRows = 64;

// In a row of more blocks than this, the overlap at a ragged end costs less than a buffer.
constexpr int64_t kFewBlocks = 16;

// The dimension along which some operand is contiguous while it is strided along dimension 0.
int transposed_dim(const Loop& loop, const int* element_sizes) {
  for (int i = 0; i < loop.operand_count; ++i) {
    const int64_t* strides = loop.operands[i].strides;
    if (std::abs(strides[0]) <= element_sizes[i]) continue;
    const int64_t* unit = std::find_if(strides + 1, strides + loop.rank, [&](int64_t stride) {
      return std::abs(stride) == element_sizes[i];
    });
    if (unit != strides + loop.rank) return static_cast<int>(unit - strides);
  }
  return -1;
}

// Whether several rows fit in a tile and every operand is contiguous over them or the same in each.
// Flattening then costs one gather in all.
bool is_periodic(const Loop& loop, const int* element_sizes, int64_t capacity) {
  if (loop.sizes[0] > capacity / 4 || loop.sizes[0] * loop.sizes[1] < 4 * capacity) return false;
  for (int i = 0; i < loop.operand_count; ++i) {
    const int64_t* strides = loop.operands[i].strides;
    const bool contiguous =
        strides[0] == element_sizes[i] && strides[1] == strides[0] * loop.sizes[0];
    if (!contiguous && strides[1] != 0) return false;
  }
  return true;
}

// An extent of at most `limit` that cuts `size` into near-equal parts, so that none is tiny. It is
// a multiple of `unit`, a power of two, or of the largest lower power that fits.
int64_t even_extent(int64_t size, int64_t limit, int64_t unit) {
  if (size <= limit) return size;
  limit = std::max<int64_t>(limit, 1);
  while (unit > limit) unit /= 2;
  return round_up(ceil_div(size, ceil_div(size, limit / unit * unit)), unit);
}

}  // namespace

Tiling::Tiling(const Loop& loop, const int* element_sizes, int block, int64_t capacity,
               bool sums_rows)
    : col_dims(1), row_dim(-1), transposed(false), col_extent(0), row_extent(1) {
  if (loop.rank == 1) return;
  const int64_t inner = loop.sizes[0];
  const int turned = transposed_dim(loop, element_sizes);
  const int outer = turned > 0 ? turned : 1;
  const bool fills_tile = loop.rank == 2 || inner * loop.sizes[outer] >= kSmallestUsefulTile;
  const bool wastes_lanes = inner % block != 0 && inner < kFewBlocks * block;
  if (fills_blocks(inner, block) && fills_tile &&
      !(wastes_lanes && is_periodic(loop, element_sizes, capacity))) {
    row_dim = outer;
    transposed = turned > 0;
    // As with attention heads: a few short rows, and then a long dimension.
    const bool is_small = loop.rank > 2 && inner * loop.sizes[1] < 4 * kSmallestUsefulTile;
    if (!transposed && !sums_rows && is_small && loop.sizes[2] > 2 * loop.sizes[1]) row_dim = 2;
    return;
  }
  for (int64_t cols = inner; col_dims < loop.rank && cols <= capacity / 2; ++col_dims) {
    cols *= loop.sizes[col_dims];
  }
}

void Tiling::fit(const Loop& loop, int64_t capacity, int64_t max_cols, int64_t max_rows) {
  const int64_t whole = whole_cols(loop);
  int64_t cols = std::min(capacity, max_cols);
  if (transposed) {
    cols = std::min(cols, capacity / std::min(kTransposedRows, loop.sizes[row_dim]));
  }
  const int64_t unit = whole == 1 ? kMaxBlock : kMaxBlock / std::gcd<int64_t>(whole, kMaxBlock);
  col_extent = even_extent(loop.sizes[col_dims - 1], cols / whole, unit);
  if (row_dim >= 0) {
    if (row_dim > 1 && !transposed) max_rows = std::min(max_rows, kInterleavedRows);
    const int64_t rows = std::min(capacity / col_extent, max_rows);
    row_extent = even_extent(loop.sizes[row_dim], rows, transposed ? kTransposedRows : 1);
  }
}

}  // namespace elemwise::cpu
