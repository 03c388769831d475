// Multiplies up long rows of floats, where only each row's product is wanted.
//
// One product after another would wait for the multiplier. As in a sum, position i therefore goes
// to partial product i mod 32, and those are multiplied in halves. All of it is in float64.
#pragma once

#include "cpu/kernels/scan_tiles.h"

namespace elemwise::ELEMWISE_TARGET {

inline constexpr int64_t kPartialProducts = 32, kProductsSideBySide = 128;
static_assert(kPartialProducts * kProductsSideBySide * kSize<double> <= cpu::kScanMemoryBytes);

ELEMWISE_INLINE bool has_whole_products(const Scan& scan, const cpu::Plane& plane) {
  return scan.op == Scan::Op::kProduct && is_float(scan.terms) &&
         plane.operands[0].col_stride == 0 && plane.cols >= 2 * kPartialProducts;
}

// Multiplies one or two vectors of partial products by a vector of terms.
ELEMWISE_INLINE void multiply_by(F64* partials, F64 terms) { partials[0] *= terms; }
ELEMWISE_INLINE void multiply_by(F64* partials, F32 terms) {
  partials[0] *= to_float64(terms, 0);
  partials[1] *= to_float64(terms, 1);
}

template <DType kDType>
double product_of_row(char* row, int64_t step, int64_t cols) {
  using Memory = Stored<kDType>;
  constexpr int kRegisters = kPartialProducts / kWideLanes, kLoaded = kLanes<typename Memory::V>;
  F64 partials[kRegisters];
  ELEMWISE_UNROLL
  for (int i = 0; i < kRegisters; ++i) partials[i] = splat<F64>(1);
  int64_t col = 0;
  for (; step == Memory::kSize && col + kPartialProducts <= cols; col += kPartialProducts) {
    prefetch_lines<kPartialProducts * Memory::kSize>(row + col * step, 2048);
    ELEMWISE_UNROLL
    for (int i = 0; i < kPartialProducts; i += kLoaded)
      multiply_by(partials + i / kWideLanes, Memory::load_all(row + (col + i) * step));
  }
  for (; col < cols; col += kPartialProducts) {
    const int64_t count = lesser(cols - col, kPartialProducts);
    double terms[kPartialProducts] = {};
    TileMover<kDType, false>::move(terms, {1, count, 1}, row + col * step, 0, step, 0);
    ELEMWISE_UNROLL
    for (int i = 0; i < kRegisters; ++i) {
      const auto is_there = lane_numbers<Vec<int64_t>>() < count - i * kWideLanes;
      partials[i] *= select(is_there, load<F64>(terms + i * kWideLanes), splat<F64>(1));
    }
  }
  ELEMWISE_UNROLL
  for (int half = kRegisters / 2; half > 0; half /= 2) {
    ELEMWISE_UNROLL
    for (int i = 0; i < half; ++i) partials[i] *= partials[i + half];
  }
  F64 lanes = partials[0];
  if constexpr (kWideLanes > 4) lanes *= shuffle<Toggled<F64, 4>>(lanes, lanes);
  if constexpr (kWideLanes > 2) lanes *= shuffle<Toggled<F64, 2>>(lanes, lanes);
  return lanes[0] * lanes[1];
}

// For `rows` that lie side by side, and fill whole vectors. The first of the lines of partial
// products ends up with the totals.
template <DType kDType>
void products_across_rows(F64* partials, const char* data, int64_t step, int64_t rows,
                          int64_t cols) {
  using Memory = Stored<kDType>;
  constexpr int kLoaded = kLanes<typename Memory::V>, kParts = kLoaded / kWideLanes;
  // A partial product takes a few terms while it is in a register.
  constexpr int64_t kStretch = 4 * kPartialProducts;
  const int64_t width = rows / kWideLanes;
  for (int64_t first = 0; first < cols; first += kStretch) {
    const int64_t end = lesser(first + kStretch, cols);
    for (int64_t line = 0; line < lesser(kPartialProducts, end - first); ++line) {
      for (int64_t row = 0; row < rows; row += kLoaded) {
        F64* const held = partials + line * width + row / kWideLanes;
        F64 own[kParts];
        for (int i = 0; i < kParts; ++i) own[i] = first == 0 ? splat<F64>(1) : held[i];
        for (int64_t col = first + line; col < end; col += kPartialProducts) {
          const char* const at = data + (col * step + row * Memory::kSize);
          prefetch_lines<1>(at, 2 * step);
          multiply_by(own, Memory::load_all(at));
        }
        for (int i = 0; i < kParts; ++i) held[i] = own[i];
      }
    }
  }
  for (int64_t half = kPartialProducts / 2 * width; half >= width; half /= 2) {
    for (int64_t i = 0; i < half; ++i) partials[i] *= partials[i + half];
  }
}

template <DType kDType>
void multiply_rows_of(const Scan& scan, const cpu::Plane& plane, double* products) {
  constexpr int64_t kLoaded = kLanes<typename Stored<kDType>::V>;
  const Matrix result = plane.operands[0], terms = plane.operands[1];
  const bool is_across = terms.row_stride == size_of(kDType) && plane.rows >= kLoaded;
  for (int64_t row = 0, rows; row < plane.rows; row += rows) {
    if (is_across) {
      row = lesser(row, plane.rows - kLoaded);
      rows = lesser(kProductsSideBySide, (plane.rows - row) & -kLoaded);
      products_across_rows<kDType>(reinterpret_cast<F64*>(products),
                                   terms.data + row * terms.row_stride, terms.col_stride, rows,
                                   plane.cols);
    } else {
      rows = lesser(kProductsSideBySide, plane.rows - row);
      for (int64_t i = 0; i < rows; ++i) {
        products[i] = product_of_row<kDType>(terms.data + (row + i) * terms.row_stride,
                                             terms.col_stride, plane.cols);
      }
    }
    tile_mover<true>(scan.result)(products, {rows, 1, kProductsSideBySide},
                                  result.data + row * result.row_stride, result.row_stride, 0, 0);
  }
}

inline void multiply_whole_rows(const Scan& scan, const cpu::Plane& plane, char* memory) {
  with_float_dtype(scan.terms, [&](auto dtype) ELEMWISE_LAMBDA {
    multiply_rows_of<dtype.value>(scan, plane, reinterpret_cast<double*>(memory));
  });
}

}  // namespace elemwise::ELEMWISE_TARGET
