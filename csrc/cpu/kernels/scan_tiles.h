// Moves the operands of a scan into and out of its *tiles*. A tile holds float64 or int64, and has
// a *line* for each of a few positions, in which the elements of a few rows lie side by side.
//
// The instruction set adds to_float32(low, high), which rounds two vectors of float64 into one.
#pragma once

#include "cpu/kernels/reversed.h"
#include "cpu/kernels/stored.h"

namespace elemwise::ELEMWISE_TARGET {

inline constexpr int kWideLanes = kLanes<F64>;

struct TileShape {
  int64_t rows, cols;
  int64_t width;  // of a line: 1 for one row, and otherwise whole vectors
};

// Exchanges the lanes of one vector that have `kBit` with those of another that lack it.
template <class V, int kBit, bool kIsSecond>
struct Exchanged {
  static constexpr Lane<Unsigned<V>> source(size_t lane) {
    return (lane & kBit ? kLanes<V> : 0) + (kIsSecond ? lane | kBit : lane & ~kBit);
  }
};

// Transposes each square that lies in kWideLanes vectors. Those of float32 hold two.
template <int kBit = 1, class V>
ELEMWISE_INLINE void transpose_squares(V* x) {
  if constexpr (kBit < kWideLanes) {
    ELEMWISE_UNROLL
    for (int i = 0; i < kWideLanes; ++i) {
      if (i & kBit) continue;
      const V a = x[i], b = x[i + kBit];
      x[i] = shuffle<Exchanged<V, kBit, false>>(a, b);
      x[i + kBit] = shuffle<Exchanged<V, kBit, true>>(a, b);
    }
    transpose_squares<2 * kBit>(x);
  }
}

// These store and load a vector as one or two of float64, which lie `gap` elements apart.
ELEMWISE_INLINE void store_wide(double* to, int64_t, F64 x) { store(to, x); }
ELEMWISE_INLINE void store_wide(double* to, int64_t gap, F32 x) {
  store(to, to_float64(x, 0));
  store(to + gap, to_float64(x, 1));
}

template <class V>
ELEMWISE_INLINE V load_wide(const double* from, int64_t gap) {
  if constexpr (kIsSame<V, F64>) {
    return load<F64>(from);
  } else {
    return to_float32(load<F64>(from), load<F64>(from + gap));
  }
}

// Loads the tile from an operand, or with `kStores` stores it there. Int64 is moved as float64.
template <DType kDType, bool kStores>
class TileMover {
  using Memory = Stored<kDType>;
  using V = typename Memory::V;
  static constexpr int64_t kSize = Memory::kSize;

 public:
  // The operand's next tile lies `ahead` bytes further on. A Matrix would be passed on the stack,
  // which stalls the processor.
  static void move(double* tile, const TileShape& given, char* data, int64_t row_stride,
                   int64_t col_stride, int64_t ahead) {
    const TileShape shape{given.rows, given.cols, given.width};
    const Matrix operand{data, row_stride, col_stride};
    if (shape.width == 1) return line(tile, operand.data, operand.col_stride, shape.cols, ahead);
    if (is_dense(operand.col_stride) && !is_dense(operand.row_stride) && operand.row_stride != 0 &&
        shape.cols >= kLanes<V>)
      return squares(tile, shape, operand, ahead);
    for (int64_t col = 0; col < shape.cols; ++col) {
      line(tile + col * shape.width, operand.data + col * operand.col_stride, operand.row_stride,
           shape.rows, ahead);
    }
  }

 private:
  static ELEMWISE_INLINE bool is_dense(int64_t step) { return step == kSize || step == -kSize; }

  template <bool kIsReversed>
  static ELEMWISE_INLINE void dense_line(double* wide, char* data, int64_t count, int64_t ahead) {
    const auto in_order = [&](V x) ELEMWISE_LAMBDA { return kIsReversed ? reversed(x) : x; };
    for_each_block(count, kLanes<V>, [&](int64_t i) ELEMWISE_LAMBDA {
      char* const at = data + (kIsReversed ? 1 - kLanes<V> - i : i) * kSize;
      prefetch_lines<1, kStores>(at, ahead);
      if constexpr (kStores) {
        Memory::store_all(at, in_order(load_wide<V>(wide + i, kWideLanes)));
      } else {
        store_wide(wide + i, kWideLanes, in_order(Memory::load_all(at)));
      }
    });
  }

  static ELEMWISE_INLINE void line(double* wide, char* data, int64_t step, int64_t count,
                                   int64_t ahead) {
    if (count >= kLanes<V> && step == kSize) return dense_line<false>(wide, data, count, ahead);
    if (count >= kLanes<V> && step == -kSize) return dense_line<true>(wide, data, count, ahead);
    if (!kStores && step == 0) {
      const F64 value = F64(splat<Unsigned<F64>>(to_bits(double{Memory::load_one(data)})));
      for (int64_t i = 0; i < count; i += kWideLanes) store(wide + i, value);
      return;
    }
    for (int64_t i = 0; i < count; ++i) {
      if constexpr (kStores) {
        Memory::store_one(data + i * step, typename Memory::T(wide[i]));
      } else {
        wide[i] = Memory::load_one(data + i * step);
      }
    }
  }

  // The lanes past the last row are loaded with copies of it.
  static ELEMWISE_INLINE void squares(double* tile, TileShape shape, Matrix operand,
                                      int64_t ahead) {
    int64_t pitch = shape.width;
    if (operand.col_stride < 0) {
      operand.data -= (shape.cols - 1) * kSize;
      tile += (shape.cols - 1) * pitch;
      pitch = -pitch;
    }
    for (int64_t first = 0; first < shape.rows; first += kWideLanes) {
      const int64_t last = shape.rows - 1 - first;
      char* starts[kWideLanes];
      ELEMWISE_UNROLL
      for (int64_t i = 0; i < kWideLanes; ++i)
        starts[i] = operand.data + (first + lesser(i, last)) * operand.row_stride;
      for_each_block(shape.cols, kLanes<V>, [&](int64_t col) ELEMWISE_LAMBDA {
        double* const corner = tile + (col * pitch + first);
        V x[kWideLanes];
        ELEMWISE_UNROLL
        for (int i = 0; i < kWideLanes; ++i) {
          prefetch_lines<1, kStores>(starts[i] + col * kSize, ahead);
          x[i] = kStores ? load_wide<V>(corner + i * pitch, kWideLanes * pitch)
                         : Memory::load_all(starts[i] + col * kSize);
        }
        transpose_squares(x);
        // Those copies come first, so that the row itself is stored last.
        ELEMWISE_UNROLL
        for (int i = kWideLanes - 1; i >= 0; --i) {
          kStores ? Memory::store_all(starts[i] + col * kSize, x[i])
                  : store_wide(corner + i * pitch, kWideLanes * pitch, x[i]);
        }
      });
    }
  }
};

template <bool kStores>
ELEMWISE_INLINE auto tile_mover(DType dtype) {
  return with_float_dtype(
      dtype, [&](auto known) ELEMWISE_LAMBDA { return TileMover<known.value, kStores>::move; });
}

}  // namespace elemwise::ELEMWISE_TARGET
