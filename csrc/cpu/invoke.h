// Calls kernels on shapes that they do not take by themselves.
#pragma once

#include <algorithm>

#include "cpu/kernels.h"
#include "cpu/scratch.h"
#include "ir/loop.h"

namespace elemwise::cpu {

inline CopyKernel copy_kernel(const KernelSet& kernels, DType dtype) {
  return kernels.copy[__builtin_ctz(size_of(dtype))];
}

inline ZipKernel zip_kernel(const KernelSet& kernels, DType dtype) {
  return kernels.zip[__builtin_ctz(size_of(dtype))];
}

// A call copies a Matrix in pieces of 16 bytes, and stalls unless it was written in the same
// pieces.
inline Matrix matrix_for_call(char* data, int64_t row_stride, int64_t col_stride) {
  typedef int64_t Pair __attribute__((vector_size(16)));
  const Pair first{reinterpret_cast<intptr_t>(data), row_stride};
  Matrix matrix;
  std::memcpy(&matrix, &first, sizeof first);
  matrix.col_stride = col_stride;
  return matrix;
}

// Copies a box of any rank, of elements of `dtype`. Strides are in bytes. `copy` is called as a
// CopyKernel.
template <class Copy>
void copy_box(const Copy& copy, DType dtype, int rank, const int64_t* sizes, char* to,
              const int64_t* to_strides, char* from, const int64_t* from_strides) {
  if (rank == 1) {
    return copy(matrix_for_call(to, 0, to_strides[0]), matrix_for_call(from, 0, from_strides[0]), 1,
                sizes[0]);
  }

  // The kernel's rows: the dimension that makes it a transposition or a permutation of short rows,
  // or else the longest.
  const int64_t size = size_of(dtype);
  const int64_t* unit = std::find_if(from_strides + 1, from_strides + rank,
                                     [&](int64_t stride) { return std::abs(stride) == size; });
  const bool transposes = std::abs(from_strides[0]) > size && unit != from_strides + rank &&
                          sizes[unit - from_strides] * size >= 16;
  const bool permutes = std::abs(from_strides[1]) == sizes[0] * size && sizes[1] >= 16;
  const int64_t rows = transposes ? unit - from_strides
                       : permutes ? 1
                                  : std::max_element(sizes + 1, sizes + rank) - sizes;

  int64_t index[kMaxRank];
  std::fill_n(index, rank, 0);
  for (int dim = 0; dim < rank;) {
    copy(matrix_for_call(to, to_strides[rows], to_strides[0]),
         matrix_for_call(from, from_strides[rows], from_strides[0]), sizes[rows], sizes[0]);
    for (dim = 1; dim < rank; ++dim) {
      if (dim == rows) continue;
      const int64_t step = ++index[dim] < sizes[dim] ? 1 : 1 - sizes[dim];
      to += step * to_strides[dim];
      from += step * from_strides[dim];
      if (step == 1) break;
      index[dim] = 0;
    }
  }
}

// Runs a kernel on rows of any length, in place too.
bool invoke(Kernel kernel, int arity, KernelArgs& args, Scratch& scratch);

}  // namespace elemwise::cpu
