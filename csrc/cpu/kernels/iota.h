// Fills a tile with the elements of an iota.
#pragma once

#include "cpu/kernels/block.h"
#include "ir/iota.h"

namespace elemwise::ELEMWISE_TARGET {

template <class T, class Index>
ELEMWISE_INLINE void count_up(T* __restrict out, Index first, Index step, Index count) {
  for (Index i = 0; i < count; ++i) out[i] = T(first + i * step);
}

template <class T>
void iota_kernel(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  const int64_t step = from.col_stride / kSize<T>;
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t address = reinterpret_cast<intptr_t>(from.data) + row * from.row_stride,
                  first = (address - kIotaOrigin) / kSize<T>;
    T* const out = reinterpret_cast<T*>(to.data + row * to.row_stride);
    // Only AVX-512 converts vectors of 64-bit integers.
    if (greater(first, first + cols * step) <= INT32_MAX) {
      count_up<T, int32_t>(out, first, step, cols);
    } else {
      count_up<T, int64_t>(out, first, step, cols);
    }
  }
}

template void iota_kernel<float>(Matrix, Matrix, int64_t, int64_t);
template void iota_kernel<double>(Matrix, Matrix, int64_t, int64_t);
template void iota_kernel<int64_t>(Matrix, Matrix, int64_t, int64_t);

}  // namespace elemwise::ELEMWISE_TARGET
