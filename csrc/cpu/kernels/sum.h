// Adds a tile to the sums of a broadcast operand's gradient. The sums are float64, which makes
// their order, and so the tiling and the threads, all but irrelevant.
#pragma once

#include "cpu/kernels/block.h"

namespace elemwise::ELEMWISE_TARGET {

ELEMWISE_INLINE void add_to_sums(char* sums, F32 terms) {
  store(sums, load<F64>(sums) + to_float64(terms, 0));
  store(sums + kVectorBytes, load<F64>(sums + kVectorBytes) + to_float64(terms, 1));
}

template <int kRows>
ELEMWISE_INLINE void add_rows(double* __restrict sums, const char* rows, int64_t row_stride,
                              int64_t cols) {
  ELEMWISE_INDEPENDENT
  for (int64_t col = 0; col < cols; ++col) {
    double total = sums[col];
    ELEMWISE_UNROLL
    for (int i = 0; i < kRows; ++i)
      total += reinterpret_cast<const float*>(rows + i * row_stride)[col];
    sums[col] = total;
  }
}

ELEMWISE_INLINE double sum_of_row(const float* row, int64_t cols) {
  // Enough separate sums to hide the latency of an addition.
  constexpr int kParts = 4 * kLanes<F64>;
  double total = 0;
  int64_t col = 0;
  if (cols >= kParts) {
    double parts[kParts] = {};
    for (; col + kParts <= cols; col += kParts) {
      ELEMWISE_PRAGMA(GCC unroll 32)
      for (int i = 0; i < kParts; ++i) parts[i] += row[col + i];
    }
    for (double part : parts) total += part;
  }
  for (; col < cols; ++col) total += row[col];
  return total;
}

inline void sum_kernel(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  constexpr int kRowsAtOnce = 4;
  int64_t row = 0;
  for (; to.col_stride == kSize<double> && to.row_stride == 0 && row + kRowsAtOnce <= rows;
       row += kRowsAtOnce) {
    add_rows<kRowsAtOnce>(reinterpret_cast<double*>(to.data), from.data + row * from.row_stride,
                          from.row_stride, cols);
  }
  for (; row < rows; ++row) {
    double* const sums = reinterpret_cast<double*>(to.data + row * to.row_stride);
    const char* const values = from.data + row * from.row_stride;
    if (to.col_stride == 0) {
      *sums += sum_of_row(reinterpret_cast<const float*>(values), cols);
    } else {
      add_rows<1>(sums, values, 0, cols);
    }
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
