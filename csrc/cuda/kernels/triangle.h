// The body of trilu. Its loop has the columns as dimension 0 and the rows as dimension 1.
#pragma once

#include "cuda/kernels/format.h"

namespace elemwise::cuda {

// Operands are those of Triangle::Role.
template <int kSize>
struct TriangleBody {
  static constexpr int kOperands = 3, kTableBytes = 0, kStagedSize = kSize;
  static constexpr int kElements = kSize == 8 ? 4 : 16 / kSize, kUnroll = kSize == 8 ? 2 : 4;

  uint64_t fill;
  bool upper;

  struct Fetch {
    Chunk<kSize, kElements> chunk;
    uint32_t kept;  // a bit for each element
  };

  template <class Index>
  ELEMWISE_INLINE Fetch fetch(const Site<Index>& site, const GridOperand<Index>* operands) const {
    Fetch fetched{};
    Index row = site.row;
    int64_t col = site.col;
    ELEMWISE_ROLLED
    for (int done = 0; done < site.count; ++row, col = 0) {
      const int length = int(lesser<int64_t>(site.shape.sizes[0].value - col, site.count - done));
      const int left = int(limit<int64_t>(cut(site.shape, operands[2], row) - col, 0, length));
      const uint32_t left_bits = (1u << left) - 1, row_bits = (1u << length) - 1;
      fetched.kept |= (upper ? row_bits ^ left_bits : left_bits) << done;
      done += length;
    }
    if (fetched.kept != 0) fetched.chunk = load_chunk<kSize, kElements>(site, operands[1]);
    return fetched;
  }

  template <class Index>
  ELEMWISE_INLINE void finish(const Site<Index>& site, const GridOperand<Index>* operands,
                              const Fetch& fetched, const char*) const {
    Chunk<kSize, kElements> result{};
    ELEMWISE_UNROLLED
    for (int i = 0; i < kElements; ++i)
      result.set(i, fetched.kept >> i & 1 ? fetched.chunk.get(i) : Raw<kSize>(fill));
    store_chunk(site, operands[0], result);
  }

 private:
  // The first column of a row on the right of the diagonal's cut.
  template <class Index>
  ELEMWISE_INLINE int64_t cut(const Shape<Index>& shape, const GridOperand<Index>& operand,
                              Index row) const {
    int64_t diagonal = int64_t(operand.constant);
    if (operand.access != Access::kConstant)
      diagonal = load_integer(operand.data + shape.row_offset(operand, row), operand.dtype);
    const int64_t rows = shape.sizes[1].value, cols = shape.sizes[0].value;
    const int64_t in_matrix = row - shape.sizes[1].divide(row) * rows;
    return in_matrix + limit(diagonal, -rows, cols) + !upper;  // limited, so as not to overflow
  }
};

}  // namespace elemwise::cuda
