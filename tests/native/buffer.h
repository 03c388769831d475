// Matrices for the tests that run without torch.
#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "ir/ceil_div.h"
#include "ir/number.h"
#include "ir/triangle.h"

namespace elemwise::testing {

enum class Layout {
  kDense,
  kRow,
  kColumn,
  kTransposed,
  kPadded,
  kEvery2,
  kEvery3,
  kEvery4,
  kEvery5
};
inline constexpr int kLayoutCount = 9;

// Allocations take turns to begin and to end at a page that faults.
template <class T>
struct Guarded {
  using value_type = T;
  static inline const size_t kPage = sysconf(_SC_PAGESIZE);

  T* allocate(size_t bytes) {
    static bool is_at_end = false;
    const size_t inner = round_up(bytes, kPage);
    char* const pages = static_cast<char*>(
        mmap(nullptr, inner + 2 * kPage, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0));
    mprotect(pages + kPage, inner, PROT_READ | PROT_WRITE);
    return pages + kPage + ((is_at_end = !is_at_end) ? inner - bytes : 0);
  }

  void deallocate(T* data, size_t bytes) {
    munmap(data - reinterpret_cast<uintptr_t>(data) % kPage - kPage,
           round_up(bytes, kPage) + 2 * kPage);
  }

  bool operator==(Guarded) const { return true; }
  bool operator!=(Guarded) const { return false; }
};

struct Buffer {
  DType dtype;
  int64_t rows, cols, row_stride, col_stride;  // strides in bytes
  std::vector<char, Guarded<char>> bytes;      // ends with the last element
  int64_t origin = 0;                          // the offset of the first row's first element

  Buffer(DType dtype, Layout layout, int64_t rows, int64_t cols)
      : dtype(dtype), rows(rows), cols(cols) {
    const int64_t strides[kLayoutCount][2] = {{cols, 1},     {0, 1},        {1, 0},
                                              {1, rows},     {cols + 3, 1}, {2 * cols, 2},
                                              {3 * cols, 3}, {4 * cols, 4}, {5 * cols, 5}};
    row_stride = strides[int(layout)][0] * size_of(dtype);
    col_stride = strides[int(layout)][1] * size_of(dtype);
    bytes.resize((rows - 1) * row_stride + (cols - 1) * col_stride + size_of(dtype));
  }

  char* at(int64_t row, int64_t col) {
    return &bytes[origin + row * row_stride + col * col_stride];
  }

  // Reverses the order of the columns if `dims` has bit 0, and that of the rows if it has bit 1.
  void flip(int dims) {
    if (dims & 1) origin -= (cols - 1) * (col_stride = -col_stride);
    if (dims & 2) origin -= (rows - 1) * (row_stride = -row_stride);
  }

  // Ordinary values, and unless `bounded` also special ones and arbitrary bits.
  void randomize(uint64_t seed, bool bounded) {
    constexpr double kSpecial[] = {0, -0.0,     1,         -1,  2,     0.5,
                                   3, HUGE_VAL, -HUGE_VAL, NAN, 1e-40, 88.5};
    std::mt19937_64 random(seed);
    for (size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
      const uint64_t bits = random(), choice = bounded ? 0 : random() % 8;
      const double ordinary = double(int64_t(bits) >> 11) * (is_float(dtype) ? 0x1p-49 : 0x1p-46);
      const double value = choice == 6 ? kSpecial[bits % 12] : ordinary;
      const uint64_t element =
          choice == 7 && dtype != DType::kBool ? bits : Number(value).to_element(dtype);
      std::memcpy(&bytes[at], &element, size_of(dtype));
    }
  }

  // FNV-1a over the elements, with all NaNs alike.
  uint64_t digest() const {
    uint64_t hash = 0xcbf29ce484222325;
    for (size_t at = 0; at < bytes.size(); at += size_of(dtype)) {
      const bool is_nan = std::isnan(Number::load(&bytes[at], dtype).to_double());
      for (int i = 0; i < size_of(dtype); ++i) {
        hash = (hash ^ (is_nan ? 0xff : uint8_t(bytes[at + i]))) * 0x100000001b3;
      }
    }
    return hash;
  }
};

inline void fill_loop(Loop& loop, Buffer& out, std::vector<Buffer>& inputs) {
  loop.rank = 2;
  loop.sizes[0] = out.cols;
  loop.sizes[1] = out.rows;
  const auto add = [&](Buffer& buffer) {
    loop.operands[loop.operand_count++] = {buffer.at(0, 0), {buffer.col_stride, buffer.row_stride}};
  };
  add(out);
  for (Buffer& input : inputs) add(input);
}

inline void make_loop(Loop& loop, Buffer& out, std::vector<Buffer>& inputs) {
  fill_loop(loop, out, inputs);
  loop.simplify();
}

inline void make_triangle(Triangle& triangle, Buffer& out, Buffer& in, int diagonal) {
  triangle.batch.operands[Triangle::kOut].data = out.bytes.data();
  triangle.batch.operands[Triangle::kIn].data = in.bytes.data();
  triangle.batch.operand_count = 2;
  triangle.set_diagonal(diagonal);
  triangle.batch.simplify();
  triangle.rows = out.rows;
  triangle.cols = out.cols;
  triangle.out = {out.row_stride, out.col_stride};
  triangle.in = {in.row_stride, in.col_stride};
  triangle.dtype = out.dtype;
  triangle.upper = diagonal != 0;
  triangle.fill = Number(1.0).to_element(out.dtype);
}

}  // namespace elemwise::testing
