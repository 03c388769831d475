// What a kernel is told about its operands, and how threads find their elements.
//
// The host includes these headers too, for the structs that it fills in as kernel parameters.
#pragma once

#include "ir/dtype.h"
#include "math/floats.h"

#ifdef __CUDA_ARCH__
#define ELEMWISE_UNROLLED _Pragma("unroll")
#define ELEMWISE_ROLLED _Pragma("unroll 1")
#else
#define ELEMWISE_UNROLLED
#define ELEMWISE_ROLLED
#endif

namespace elemwise::cuda {

using namespace elemwise::ELEMWISE_TARGET;

inline constexpr int kThreads = 256;
// This keeps a single op within 4 KiB of kernel parameters. The host loops over any further
// dimensions.
inline constexpr int kMaxGridRank = 16;

// Division by a multiplication and a shift (Granlund and Montgomery). Dividends and divisors have
// their top bit clear.
template <class Index>
struct Divisor {
  Index value, multiplier;
  int shift;

  ELEMWISE_INLINE Index divide(Index n) const {
    if constexpr (sizeof(Index) == 4) {
      return (Index(uint64_t{n} * multiplier >> 32) + n) >> shift;
    } else {
#ifdef __CUDA_ARCH__
      return (__umul64hi(n, multiplier) + n) >> shift;
#else
      return (Index(static_cast<unsigned __int128>(n) * multiplier >> 64) + n) >> shift;
#endif
    }
  }
};

// How a thread reaches an operand's part of a chunk: a run of consecutive elements of the loop.
enum class Access : uint8_t {
  kConstant,
  kVector,    // contiguous and aligned
  kShifted,   // contiguous over the whole loop but misaligned: cut from aligned vectors
  kRepeated,  // one value per row, and a chunk lies in at most two rows
  kStaged,    // transposed, and read through shared memory
  kScalar,    // one element at a time
};

template <class Index>
struct GridOperand {
  char* data;
  uint64_t constant;  // in the type that the kernel computes in
  Access access;
  DType dtype;
  bool flat;                    // an element's number in the loop is its position in memory
  uint8_t rank;                 // strides from here on are 0
  Index strides[kMaxGridRank];  // in bytes
};

// A row is a run along dimension 0; rows are numbered over all the other dimensions.
template <class Index>
struct Shape {
  Index count;
  Index lead;  // elements that the first chunk lacks, which aligns the others
  int rank;
  Divisor<Index> sizes[kMaxGridRank];

  // With a staged operand a block takes a tile of dimensions 0 and 1 rather than a run.
  bool tiled;
  int tile_cols, tile_cols_log2, tile_rows, tile_pitch;
  Divisor<Index> col_tiles, row_tiles;

  ELEMWISE_INLINE Index row_offset(const GridOperand<Index>& operand, Index row) const {
    Index offset = 0;
    ELEMWISE_ROLLED
    for (int dim = 1; dim < operand.rank; ++dim) {
      const Index outer = sizes[dim].divide(row);
      offset += (row - outer * sizes[dim].value) * operand.strides[dim];
      row = outer;
    }
    return offset;
  }
};

// What launch planning fills in. The operands come last, so that a Grid starts with the bytes of
// one that has fewer.
template <class Index, int kOperands>
struct Grid {
  Shape<Index> shape;
  int staged;  // the operand that is staged, in a tiled shape
  GridOperand<Index> operands[kOperands];
};

// Where one chunk lies.
template <class Index>
struct Site {
  const Shape<Index>& shape;
  Index first, row, col;  // of its first element
  int count;              // of elements that exist
  const char* staged_tile;
  int tile_row, tile_col;

  // How many of its elements lie in its first row, if there are `elements` in all.
  ELEMWISE_INLINE int in_first_row(int elements) const {
    return int(lesser<Index>(shape.sizes[0].value - col, elements));
  }
};

template <class Index>
struct Tile {
  Index row, col;  // of its corner
  int rows, cols;  // that exist

  ELEMWISE_INLINE Tile(const Shape<Index>& shape, Index block) {
    const Index band = shape.col_tiles.divide(block), outer = shape.row_tiles.divide(band);
    const Index top = (band - outer * shape.row_tiles.value) * shape.tile_rows;
    col = (block - band * shape.col_tiles.value) * shape.tile_cols;
    row = outer * shape.sizes[1].value + top;
    rows = int(lesser<Index>(shape.sizes[1].value - top, shape.tile_rows));
    cols = int(lesser<Index>(shape.sizes[0].value - col, shape.tile_cols));
  }
};

// Chunk number `chunk` of the `kChunks` that a block has. Neighbouring threads take neighbouring
// chunks, so a warp's accesses are contiguous.
template <int kElements, int kChunks, class Index>
ELEMWISE_INLINE Site<Index> locate(const Shape<Index>& shape, Index block, int chunk,
                                   const char* shared) {
  // One Site for both branches: with two, nvcc loses track of the pointers' address spaces.
  Site<Index> site{shape, 0, 0, 0, 0, shared, 0, 0};
  if (shape.tiled) {
    const Tile<Index> tile(shape, block);
    site.tile_col = chunk * kElements & (shape.tile_cols - 1);
    site.tile_row = chunk * kElements >> shape.tile_cols_log2;
    site.count = site.tile_row < tile.rows ? limit(tile.cols - site.tile_col, 0, kElements) : 0;
    site.row = tile.row + site.tile_row;
    site.col = tile.col + site.tile_col;
    site.first = site.row * shape.sizes[0].value + site.col;
  } else {
    const Index end = (block * kChunks + chunk + 1) * kElements - shape.lead;
    site.first = end < kElements ? 0 : end - kElements;
    site.count = site.first < shape.count ? int(lesser(end, shape.count) - site.first) : 0;
    site.row = shape.sizes[0].divide(site.first);
    site.col = site.first - site.row * shape.sizes[0].value;
  }
  return site;
}

}  // namespace elemwise::cuda
