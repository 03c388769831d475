// Strided copies, which bring operands into tile buffers and results out of them. They write no
// byte outside the elements, and read none outside their rows.
#pragma once

#include "cpu/kernels/reversed.h"
#include "cpu/kernels/write.h"

namespace elemwise::ELEMWISE_TARGET {

// Writes rows of `bytes` bytes in pieces of the largest power of two that fits, the last piece
// overlapping. source(row) gives a function that yields the piece at an offset.
template <int kPiece, class T, class Source>
ELEMWISE_INLINE void write_rows(Matrix to, int64_t rows, int64_t bytes, Source source) {
  if constexpr (kPiece > kSize<T>) {
    if (bytes < kPiece) return write_rows<kPiece / 2, T>(to, rows, bytes, source);
  }
  using Piece = Vec<T, kPiece>;
  const int64_t last = bytes - kPiece;
  const auto each_row = [&](auto write) ELEMWISE_LAMBDA {
    ELEMWISE_PRAGMA(GCC unroll 4)
    for (int64_t row = 0; row < rows; ++row)
      write(to.data + row * to.row_stride, source(row, Piece{}));
  };
  if (last == 0) {
    each_row([&](char* at, auto piece) ELEMWISE_LAMBDA { store(at, piece(0)); });
  } else if (last <= kPiece) {
    each_row([&](char* at, auto piece) ELEMWISE_LAMBDA {
      store(at, piece(0));
      store(at + last, piece(last));
    });
  } else if constexpr (kPiece == kVectorBytes) {
    for (int64_t row = 0; row < rows; ++row) {
      char* const at = to.data + row * to.row_stride;
      const auto piece = source(row, Piece{});
      for_each_block(bytes, kPiece, [&](int64_t i) ELEMWISE_LAMBDA { store(at + i, piece(i)); });
    }
  }
}

template <class T>
ELEMWISE_INLINE void copy_rows(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  write_rows<kVectorBytes, T>(
      to, rows, cols * kSize<T>, [&](int64_t row, auto type) ELEMWISE_LAMBDA {
        const char* const at = from.data + row * from.row_stride;
        return [at](int64_t offset) ELEMWISE_LAMBDA { return load<decltype(type)>(at + offset); };
      });
}

template <class T, int kTimes, int kPart>
struct Stretch {
  static constexpr T source(size_t lane) { return (kPart * kLanes<Vec<T>> + lane) / kTimes; }
};

// Repeats each of `count` contiguous elements as many times as there are parts.
template <class T, int... kPart>
void stretch(char* to, const char* from, int64_t count, std::integer_sequence<int, kPart...>) {
  constexpr int kTimes = sizeof...(kPart);
  for_each_block(count, kLanes<Vec<T>>, [&](int64_t start) ELEMWISE_LAMBDA {
    const auto x = load<Vec<T>>(from + start * kSize<T>);
    char* const at = to + start * kTimes * kSize<T>;
    (store(at + kPart * kVectorBytes, shuffle<Stretch<T, kTimes, kPart>>(x, x)), ...);
  });
}

template <class T, int kTimes = 8>
bool try_stretch(char* to, const char* from, int64_t count, int64_t times) {
  if (times == kTimes) stretch<T>(to, from, count, std::make_integer_sequence<int, kTimes>());
  if constexpr (kTimes > 2) {
    if (times < kTimes) return try_stretch<T, kTimes - 1>(to, from, count, times);
  }
  return times == kTimes;
}

template <class T>
void repeat_rows(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  const bool gapless = from.row_stride == kSize<T> && to.row_stride == cols * kSize<T>;
  if (gapless && rows >= kLanes<Vec<T>> && try_stretch<T>(to.data, from.data, rows, cols)) return;
  write_rows<kVectorBytes, T>(
      to, rows, cols * kSize<T>, [&](int64_t row, auto type) ELEMWISE_LAMBDA {
        const auto piece = type + load<T>(from.data + row * from.row_stride);
        return [piece](int64_t) ELEMWISE_LAMBDA { return piece; };
      });
}

// Interleaves the low or high halves of each 16-byte segment: one instruction on every set.
template <class T, int kHalf>
struct Zip {
  static constexpr int kSegment = 16 / sizeof(T);
  static constexpr T source(size_t lane) {
    const size_t within = lane % kSegment;
    return lane - within + kHalf * kSegment / 2 + within / 2 + lane % 2 * kLanes<Vec<T>>;
  }
};

// For a source that is contiguous down its columns. Each segment of a register holds a square of
// its own, and log2(side) rounds of interleaving transpose them all.
template <class T>
void transpose(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  using V = Vec<T>;
  constexpr int kSide = 16 / sizeof(T);
  constexpr int kColumnsAhead = kLanes<V> > 16 ? kLanes<V> : 16;
  for_each_block(cols, kLanes<V>, [&](int64_t col) ELEMWISE_LAMBDA {
    // Each column is a stream too short for the processor to follow. The next tile of a row wants
    // the columns after the last, so the requests rightly run on past it.
    const auto ahead =
        reinterpret_cast<uintptr_t>(from.data) + (col + kColumnsAhead) * from.col_stride;
    for (int i = 0; i < kLanes<V>; ++i) {
      for (int64_t at = 0; at < rows * kSize<T> + 63; at += 64) {
        __builtin_prefetch(reinterpret_cast<char*>(ahead + i * from.col_stride + at));
      }
    }
    for_each_block(rows, kSide, [&](int64_t row) ELEMWISE_LAMBDA {
      const char* const corner = from.data + col * from.col_stride + row * kSize<T>;
      V lines[kSide];
      ELEMWISE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        lines[i] = V(load_segments(corner + i * from.col_stride, kSide * from.col_stride));
      }
      ELEMWISE_UNROLL
      for (int round = 1; round < kSide; round *= 2) {
        V zipped[kSide];
        ELEMWISE_UNROLL
        for (int i = 0; i < kSide / 2; ++i) {
          zipped[2 * i] = shuffle<Zip<T, 0>>(lines[i], lines[i + kSide / 2]);
          zipped[2 * i + 1] = shuffle<Zip<T, 1>>(lines[i], lines[i + kSide / 2]);
        }
        ELEMWISE_UNROLL
        for (int i = 0; i < kSide; ++i) lines[i] = zipped[i];
      }
      ELEMWISE_UNROLL
      for (int i = 0; i < kSide; ++i) {
        store(to.data + (row + i) * to.row_stride + col * kSize<T>, lines[i]);
      }
    });
  });
}

// A step known at compile time lets the compiler load whole vectors and shuffle them. 0 stands for
// the matrix's own stride.
template <class T, int kToStep, int kFromStep>
ELEMWISE_OUTLINE void copy_elements(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  const int64_t to_step = kToStep ? kToStep : to.col_stride / kSize<T>;
  const int64_t from_step = kFromStep ? kFromStep : from.col_stride / kSize<T>;
  for (int64_t row = 0; row < rows; ++row) {
    T* __restrict const out = reinterpret_cast<T*>(to.data + row * to.row_stride);
    const T* __restrict const in = reinterpret_cast<const T*>(from.data + row * from.row_stride);
    ELEMWISE_INDEPENDENT
    ELEMWISE_PRAGMA(GCC unroll 4)
    for (int64_t col = 0; col < cols; ++col) out[col * to_step] = in[col * from_step];
  }
}

// Assembles 16 bytes at a time, since stores are scarcer than loads.
template <class T, size_t... kLane>
void gather_rows(Matrix to, Matrix from, int64_t rows, int64_t cols,
                 std::index_sequence<kLane...>) {
  constexpr int64_t kElementsAhead = 128;
  for (int64_t row = 0; row < rows; ++row) {
    char* const out = to.data + row * to.row_stride;
    const char* const in = from.data + row * from.row_stride;
    for_each_block(cols, sizeof...(kLane), [&](int64_t col) ELEMWISE_LAMBDA {
      const char* const at = in + col * from.col_stride;
      prefetch_lines<1>(at, kElementsAhead * from.col_stride);
      store(out + col * kSize<T>, Vec<T, 16>{load<T>(at + int64_t{kLane} * from.col_stride)...});
    });
  }
}

// Within each 16-byte segment, the even lanes of one vector and then the odd lanes of another.
template <class T>
struct EvenThenOdd {
  static constexpr int kSegment = 16 / sizeof(T);
  static constexpr T source(size_t lane) {
    const size_t twice = lane % kSegment * 2, start = lane - lane % kSegment;
    return start + (twice < kSegment ? twice : kLanes<Vec<T>> + twice - kSegment + 1);
  }
};

// The first half of every segment, and then the second.
struct HalvesApart {
  static constexpr uint64_t source(size_t lane) {
    return 2 * lane % kLanes<F64> + 2 * lane / kLanes<F64>;
  }
};

// The second load starts an element early, so that it ends with the last one that is wanted.
template <class T>
ELEMWISE_INLINE Vec<T> load_every_second(const char* from) {
  const char* const later = from + kVectorBytes - kSize<T>;
  if constexpr (sizeof(T) <= 2) {
    using Pairs = std::conditional_t<sizeof(T) == 1, I16, I32>;
    constexpr int kBits = 8 * sizeof(T);
    const Pairs raised = Pairs(load<Unsigned<Pairs>>(from) << kBits);
    return Vec<T>(narrow<std::make_signed_t<T>>(raised >> kBits, load<Pairs>(later) >> kBits));
  } else {
    const auto mixed =
        Vec<uint64_t>(shuffle<EvenThenOdd<T>>(load<Vec<T>>(from), load<Vec<T>>(later)));
    return Vec<T>(shuffle<HalvesApart>(mixed, mixed));
  }
}

template <class T>
void gather_every_second(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  const int64_t ahead = cpu::prefetch_distance(rows, cols * kSize<T>, from.row_stride);
  for (int64_t row = 0; row < rows; ++row) {
    char* const out = to.data + row * to.row_stride;
    const char* const in = from.data + row * from.row_stride;
    for_each_block(cols, kLanes<Vec<T>>, [&](int64_t col) ELEMWISE_LAMBDA {
      prefetch_lines<2 * kVectorBytes>(in + 2 * col * kSize<T>, ahead);
      store(out + col * kSize<T>, load_every_second<T>(in + 2 * col * kSize<T>));
    });
  }
}

// For a source whose rows run backwards.
template <class T, int kBytes = kVectorBytes>
ELEMWISE_OUTLINE void reverse_rows(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  using V = Vec<T, kBytes>;
  if constexpr (kBytes > 16) {
    if (cols < kLanes<V>) return reverse_rows<T, kBytes / 2>(to, from, rows, cols);
  }
  const auto each_row = [&](auto goes_up) ELEMWISE_LAMBDA {
    for (int64_t row = 0; row < rows; ++row) {
      char* const out = to.data + row * to.row_stride;
      const char* const in = from.data + row * from.row_stride;
      for_each_block(cols, kLanes<V>, [&](int64_t start) ELEMWISE_LAMBDA {
        const int64_t col = goes_up ? cols - kLanes<V> - start : start;
        const char* const at = in - (col + kLanes<V> - 1) * kSize<T>;
        prefetch_lines<kBytes>(at, goes_up ? 1024 : -1024);
        store(out + col * kSize<T>, reversed(load<V>(at)));
      });
    }
  };
  // Where each row follows the one before, reading it from its end makes one stream of them all.
  from.row_stride > 0 && from.row_stride <= 2 * cols* kSize<T> ? each_row(std::true_type())
                                                               : each_row(std::false_type());
}

// The widest vector of which one instruction makes any permutation.
template <class T>
using Permutable = Vec<T, sizeof(T) * kVectorBytes >= 128 ? kVectorBytes : 16>;

// How a vector is made of several short rows without gaps. Its lanes past those rows are spare.
template <class T>
struct Permutation {
  static constexpr int kCount = kLanes<Permutable<T>>;

  T sources[kCount] = {};
  int rows = 0, spanned_rows = 0;  // without the spare lanes, and with them
  int start = 0;                   // of the vector that is read, from the first row's first element

  constexpr Permutation() = default;
  constexpr Permutation(int cols, int row_step, int col_step)
      : rows(kCount / cols), spanned_rows((kCount - 1) / cols + 1) {
    // It starts with the first row or, if the others lie before that, ends with it.
    start = (col_step < 0 ? 1 - cols : 0) + (row_step < 0 ? cols - kCount : 0);
    for (int i = 0; i < rows * cols; ++i)
      sources[i] = i / cols * row_step + i % cols * col_step - start;
  }
};

// By the number of columns less one, and by whether the rows and the columns run backwards.
template <class T>
struct Permutations {
  Permutation<T> all[Permutation<T>::kCount][2][2];

  constexpr Permutations() {
    for (int cols = 1; cols <= Permutation<T>::kCount; ++cols) {
      for (int way = 0; way < 4; ++way)
        all[cols - 1][way / 2][way % 2] = {cols, way / 2 ? -cols : cols, way % 2 ? -1 : 1};
    }
  }
};

// For short rows without gaps that run backwards or follow each other backwards, as the pixels of a
// flipped image do. It gives how many it has done. The last few are left, since the spare lanes of
// a vector would there lie outside the matrices.
template <class T>
ELEMWISE_OUTLINE int64_t permute_rows(char* to, const char* from, int64_t row_stride,
                                      int64_t col_stride, int64_t rows, int64_t cols) {
  using V = Permutable<T>;
  static constexpr Permutations<T> kKnown;
  const Permutation<T>& permutation = kKnown.all[cols - 1][row_stride < 0][col_stride < 0];
  const V order = load<V>(permutation.sources);
  const int64_t start = permutation.start * kSize<T>, together = permutation.rows,
                last = rows - permutation.spanned_rows;
  int64_t row = 0;
  for (; row <= last; row += together) {
    const char* const at = from + (row * row_stride + start);
    prefetch_lines<1>(at, cols * kSize<T> * rows);  // the next line of an image
    store(to + row * cols * kSize<T>, permute(load<V>(at), order));
  }
  return row;
}

// Gives the same elements with the rows in the opposite order.
ELEMWISE_INLINE Matrix upside_down(Matrix x, int64_t rows) {
  return {x.data + (rows - 1) * x.row_stride, -x.row_stride, x.col_stride};
}

// T is an unsigned integer of the element's size.
template <class T>
void copy_kernel(Matrix to, Matrix from, int64_t rows, int64_t cols) {
  if (to.col_stride == kSize<T>) {
    const int64_t bytes = cols * kSize<T>;
    if (cols <= kLanes<Permutable<T>> && rows >= 16 && to.row_stride == bytes &&
        (from.row_stride < 0 || from.col_stride < 0) && __builtin_llabs(from.row_stride) == bytes &&
        __builtin_llabs(from.col_stride) == kSize<T>) {
      const int64_t done =
          permute_rows<T>(to.data, from.data, from.row_stride, from.col_stride, rows, cols);
      if ((rows -= done) == 0) return;
      to.data += done * to.row_stride;
      from.data += done * from.row_stride;
    }
    if (from.col_stride == kSize<T>) return copy_rows<T>(to, from, rows, cols);
    if (from.col_stride == 0) return repeat_rows<T>(to, from, rows, cols);
    if (from.col_stride == -kSize<T> && bytes >= 16) return reverse_rows<T>(to, from, rows, cols);
    if (rows * kSize<T> >= 16 && cols >= kLanes<Vec<T>>) {
      if (from.row_stride == kSize<T>) return transpose<T>(to, from, rows, cols);
      if (from.row_stride == -kSize<T>)
        return transpose<T>(upside_down(to, rows), upside_down(from, rows), rows, cols);
    }
  }
  if (cols < kLanes<Vec<T>> && cols < rows) {
    const Matrix turned_to{to.data, to.col_stride, to.row_stride};
    const Matrix turned_from{from.data, from.col_stride, from.row_stride};
    return copy_kernel<T>(turned_to, turned_from, cols, rows);
  }
  if (to.col_stride != kSize<T>) return copy_elements<T, 0, 0>(to, from, rows, cols);
  switch (from.col_stride / kSize<T>) {
    case 2:
      if (cols < kLanes<Vec<T>>) return copy_elements<T, 0, 0>(to, from, rows, cols);
      return gather_every_second<T>(to, from, rows, cols);
    case 3:
      return copy_elements<T, 1, 3>(to, from, rows, cols);
    case 4:
      return copy_elements<T, 1, 4>(to, from, rows, cols);
    default:
      if (cols * kSize<T> < 16) return copy_elements<T, 0, 0>(to, from, rows, cols);
      return gather_rows<T>(to, from, rows, cols, std::make_index_sequence<16 / sizeof(T)>());
  }
}

template <class T, int kHalf>
struct Alternate {
  static constexpr T source(size_t lane) {
    return (kHalf * kLanes<Vec<T>> + lane) / 2 + lane % 2 * kLanes<Vec<T>>;
  }
};

template <class T>
void zip_kernel(Matrix to, Matrix from, int64_t second, int64_t rows, int64_t cols) {
  using V = Vec<T>;
  if (cols < kLanes<V>) {
    copy_kernel<T>(to, from, rows, cols);
    to.data += kSize<T>;
    from.data += second;
    return copy_kernel<T>(to, from, rows, cols);
  }
  const int64_t ahead = cpu::prefetch_distance(rows, cols * kSize<T>, to.row_stride);
  for (int64_t row = 0; row < rows; ++row) {
    char* const out = to.data + row * to.row_stride;
    const char* const in = from.data + row * from.row_stride;
    for_each_block(cols, kLanes<V>, [&](int64_t col) ELEMWISE_LAMBDA {
      const V even = load<V>(in + col * kSize<T>), odd = load<V>(in + second + col * kSize<T>);
      char* const at = out + 2 * col * kSize<T>;
      prefetch_lines<2 * kVectorBytes, /*kForWriting=*/true>(at, ahead);
      store_in_order(at, U8(shuffle<Alternate<T, 0>>(even, odd)));
      store_in_order(at + kVectorBytes, U8(shuffle<Alternate<T, 1>>(even, odd)));
    });
  }
}

#define X(T)                                                      \
  template void copy_kernel<T>(Matrix, Matrix, int64_t, int64_t); \
  template void zip_kernel<T>(Matrix, Matrix, int64_t, int64_t, int64_t);
X(uint8_t)
X(uint16_t)
X(uint32_t)
X(uint64_t)
#undef X

}  // namespace elemwise::ELEMWISE_TARGET
