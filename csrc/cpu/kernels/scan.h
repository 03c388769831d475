// The kernel of the scans. It combines a row's elements one after another, so its vectors run
// across rows, and a row's result does not depend on the others.
#pragma once

#include "cpu/kernels/scan_step.h"
#include "cpu/kernels/scan_tiles.h"
#include "cpu/kernels/whole_products.h"
#include "math/exponential.h"

namespace elemwise::ELEMWISE_TARGET {

// A tile stays in the first-level cache beside those of the other operands.
inline constexpr int64_t kTileElements = 1024, kWidestLine = 512;
// More rows than this at once are more streams than a processor follows.
inline constexpr int64_t kRowsInSquares = 16;
inline constexpr int64_t kTileOfOneRow = 256;

struct ScanMemory {
  double values[kTileElements], factors[kTileElements];
  double carried[kWidestLine];  // for each row, the value at the position before the tile
  // Only a log-sum-exp has these, its running maxima. A line of the last tile's comes before them.
  double peaks[kWidestLine + kTileElements], last_peaks[kWidestLine];
};
static_assert(sizeof(ScanMemory) <= cpu::kScanMemoryBytes);

// Scans `kCount` vectors or numbers of each line. Several hide the latency of a step.
template <class Step, class V, int kCount>
ELEMWISE_INLINE void scan_lanes(double* values, const double* factors, double* carried,
                                int64_t width, int64_t cols) {
  V state[kCount];
  ELEMWISE_UNROLL
  for (int i = 0; i < kCount; ++i) state[i] = load<V>(carried + i * kLanes<V>);
  for (int64_t line = 0; line < cols * width; line += width) {
    ELEMWISE_UNROLL
    for (int i = 0; i < kCount; ++i) {
      const int64_t at = line + i * kLanes<V>;
      store(values + at, state[i] = Step::apply(state[i], load<V>(values + at), factors + at));
    }
  }
  ELEMWISE_UNROLL
  for (int i = 0; i < kCount; ++i) store(carried + i * kLanes<V>, state[i]);
}

// Moves the lanes of the second vector up, and fills the gap from the end of the first.
template <int kShift>
struct Raised {
  static constexpr uint64_t source(size_t lane) { return kWideLanes + lane - kShift; }
};

struct LastLane {
  static constexpr uint64_t source(size_t) { return kWideLanes - 1; }
};

template <class Step, int kShift = 1, class V>
ELEMWISE_INLINE V scan_within(V x) {
  if constexpr (kShift == kWideLanes) {
    return x;
  } else {
    const V before = shuffle<Raised<kShift>>(splat<V>(Step::neutral()), x);
    return scan_within<Step, 2 * kShift>(Step::apply(before, x));
  }
}

// Scans one row with vectors along it, as far as that gives the bits of one step after another.
// Sums of narrower floats are mostly exact in float64, and then it does. Gives the count done.
template <class Step>
ELEMWISE_INLINE int64_t scan_along(double* values, double* carried, int64_t cols) {
  using V = typename Step::Lanes;
  V before = splat<V>(load<Lane<V>>(carried));
  int64_t col = 0;
  for (; col + kWideLanes <= cols; col += kWideLanes) {
    const V x = load<V>(values + col), own = scan_within<Step>(x), all = Step::apply(before, own);
    if constexpr (!Step::kIsExact) {
      if (any(to_bits(Step::apply(shuffle<Raised<1>>(before, all), x)) != to_bits(all))) break;
    }
    store(values + col, all);
    before = Step::apply(before, shuffle<LastLane>(own, own));
  }
  store(carried, before[0]);
  return col;
}

template <Scan::Op kOp, class T>
void scan_values(double* values, const double* factors, double* carried, const TileShape& shape) {
  using Step = ScanStep<kOp, T>;
  const int64_t width = shape.width, cols = shape.cols;
  if (width == 1) {
    int64_t done = 0;
    if constexpr (Step::kIsExact || kOp == Scan::Op::kSum)
      done = scan_along<Step>(values, carried, cols);
    return scan_lanes<Step, T, 1>(values + done, factors + done, carried, 1, cols - done);
  }
  constexpr int kTogether = kRowsInSquares / kWideLanes;
  int64_t at = 0;
  for (; at + kRowsInSquares <= width; at += kRowsInSquares)
    scan_lanes<Step, Vec<T>, kTogether>(values + at, factors + at, carried + at, width, cols);
  for (; at < width; at += kWideLanes)
    scan_lanes<Step, Vec<T>, 1>(values + at, factors + at, carried + at, width, cols);
}

template <Scan::Op kOp, class T>
void scan_tile(ScanMemory& memory, const TileShape& shape, bool is_first) {
  for (int64_t i = 0; is_first && i < shape.width; i += kWideLanes)
    store(memory.carried + i, splat<Vec<T>>(ScanStep<kOp, T>::neutral()));
  if (kOp == Scan::Op::kRecurrence && is_first) memset(memory.factors, 0, shape.width * sizeof(T));
  scan_values<kOp, T>(memory.values, memory.factors, memory.carried, shape);
}

// The result is peak + log1p(rest), where `rest` sums e^(x - peak) over all but the peak itself.
// That is a recurrence, whose terms and factors take one exponential each, outside its chain.
inline void log_sum_exp_tile(ScanMemory& memory, const TileShape& shape, bool is_first) {
  const int64_t width = shape.width, count = width * shape.cols;
  double *const values = memory.values, *const peaks = memory.peaks + kWidestLine;
  for (int64_t i = 0; is_first && i < width; i += kWideLanes)
    store(memory.last_peaks + i, -infinity<F64>());
  memcpy(peaks - width, memory.last_peaks, width * sizeof(double));
  for (int64_t i = 0; i < count; i += kWideLanes) store(peaks + i, load<F64>(values + i));
  scan_values<Scan::Op::kMaximum, double>(peaks, memory.factors, memory.last_peaks, shape);
  for (int64_t i = 0; i < count; i += kWideLanes) {
    const F64 x = load<F64>(values + i), peak = load<F64>(peaks + i - width);
    const F64 term = exp_up_to_zero(select(x == peak, F64{}, -magnitude(x - peak)));
    store(values + i, term);
    store(memory.factors + i, select(x > peak, term, splat<F64>(1)));
  }
  scan_tile<Scan::Op::kRecurrence, double>(memory, shape, is_first);
  for (int64_t i = 0; i < count; i += kWideLanes)
    store(values + i, load<F64>(peaks + i) + log1p(load<F64>(values + i)));
}

using TileScanner = void (*)(ScanMemory&, const TileShape&, bool is_first);

template <class T>
ELEMWISE_INLINE TileScanner tile_scanner(Scan::Op op) {
  switch (op) {
    case Scan::Op::kSum:
      return scan_tile<Scan::Op::kSum, T>;
    case Scan::Op::kProduct:
      return scan_tile<Scan::Op::kProduct, T>;
    case Scan::Op::kMaximum:
      return scan_tile<Scan::Op::kMaximum, T>;
    case Scan::Op::kMinimum:
      return scan_tile<Scan::Op::kMinimum, T>;
    case Scan::Op::kLogSumExp:
      return log_sum_exp_tile;
    default:
      return scan_tile<Scan::Op::kRecurrence, double>;
  }
}

// Gives the number of rows in a tile.
ELEMWISE_INLINE int64_t rows_in_tile(const cpu::Plane& plane) {
  const bool keeps_all = plane.operands[0].col_stride != 0;
  const Matrix& guide = plane.operands[keeps_all ? 0 : 1];
  if (plane.rows <= 2 && plane.rows < kWideLanes) return 1;
  if (__builtin_llabs(guide.row_stride) < __builtin_llabs(guide.col_stride)) return kWidestLine;
  int64_t rows = kRowsInSquares;
  while (2 * rows * plane.cols <= kTileElements && rows < kWidestLine) rows *= 2;
  return rows;
}

inline void scan_in_tiles(const Scan& scan, const cpu::Plane& plane, ScanMemory& memory) {
  const TileScanner scanner =
      is_float(scan.terms) ? tile_scanner<double>(scan.op) : tile_scanner<int64_t>(scan.op);
  const bool keeps_all = plane.operands[0].col_stride != 0;
  const int64_t most_rows = rows_in_tile(plane);
  for (int64_t row = 0; row < plane.rows; row += most_rows) {
    const int64_t rows = lesser(most_rows, plane.rows - row);
    const int64_t width = rows == 1 ? 1 : (rows + kWideLanes - 1) & -kWideLanes;
    const int64_t most_cols = rows == 1 ? kTileOfOneRow : kTileElements / width;
    // Lanes that no row fills must hold no subnormal, which would be slow.
    if (rows % kWideLanes != 0) {
      const int64_t used = (lesser(most_cols, plane.cols) * width + kWideLanes - 1) & -kWideLanes;
      memset(memory.values, 0, used * sizeof(double));
      if (scan.op == Scan::Op::kRecurrence) memset(memory.factors, 0, used * sizeof(double));
    }
    for (int64_t col = 0; col < plane.cols; col += most_cols) {
      const TileShape shape{rows, lesser(most_cols, plane.cols - col), width};
      const bool is_last = col + shape.cols == plane.cols;
      const auto move = [&](auto mover, double* tile, const TileShape& part,
                            int index) ELEMWISE_LAMBDA {
        const auto [data, row_stride, col_stride] = plane.operands[index];
        mover(tile, part, data + (row * row_stride + col * col_stride), row_stride, col_stride,
              is_last ? rows * row_stride - col * col_stride : most_cols * col_stride);
      };
      move(tile_mover<false>(scan.terms), memory.values, shape, 1);
      if (scan.op == Scan::Op::kRecurrence)
        move(tile_mover<false>(scan.factors), memory.factors, shape, 2);
      scanner(memory, shape, col == 0);
      const int64_t skipped = keeps_all ? 0 : shape.cols - 1;
      if (keeps_all || is_last) {
        move(tile_mover<true>(scan.result), memory.values + skipped * width,
             {rows, shape.cols - skipped, width}, 0);
      }
    }
  }
}

// Scans one row after another, where they lie.
template <Scan::Op kOp, DType kDType>
void scan_singly(const cpu::Plane& plane) {
  using Step = ScanStep<kOp, double>;
  using Memory = Stored<kDType>;
  constexpr bool kHasFactors = kOp == Scan::Op::kRecurrence;
  const Matrix result = plane.operands[0], terms = plane.operands[1],
               factors = plane.operands[kHasFactors ? 2 : 1];
  for (int64_t row = 0, rows = plane.rows, cols = plane.cols; row < rows; ++row) {
    const auto at = [&](const Matrix& x, int64_t col) ELEMWISE_LAMBDA {
      return x.data + (row * x.row_stride + col * x.col_stride);
    };
    double state = Step::neutral();
    for (int64_t col = 0; col < cols; ++col) {
      const double factor = kHasFactors && col != 0 ? Memory::load_one(at(factors, col)) : 0;
      state = Step::apply(state, double{Memory::load_one(at(terms, col))}, &factor);
      Memory::store_one(at(result, col), typename Memory::T(state));
    }
  }
}

// Says whether tiles would have too few rows for vectors across them, or too few positions to be
// transposed. Along one row, they can only take the sums of narrower floats in vectors.
ELEMWISE_INLINE bool is_best_singly(const Scan& scan, const cpu::Plane& plane) {
  constexpr int64_t kFewElements = 64;
  if (plane.rows * plane.cols <= kFewElements) return true;
  if (rows_in_tile(plane) == 1) return scan.op != Scan::Op::kSum || scan.terms == DType::kFloat64;
  const Matrix& result = plane.operands[0];
  return plane.cols * size_of(scan.terms) < kVectorBytes && result.col_stride != 0 &&
         __builtin_llabs(result.col_stride) < __builtin_llabs(result.row_stride);
}

// False if it has no kernel for the scan.
template <DType kDType>
ELEMWISE_INLINE bool try_singly(const Scan& scan, const cpu::Plane& plane) {
  if (scan.result != kDType || scan.terms != kDType) return false;
  if (scan.op == Scan::Op::kSum) return scan_singly<Scan::Op::kSum, kDType>(plane), true;
  if (scan.op == Scan::Op::kProduct) return scan_singly<Scan::Op::kProduct, kDType>(plane), true;
  if (scan.op != Scan::Op::kRecurrence || scan.factors != kDType) return false;
  return scan_singly<Scan::Op::kRecurrence, kDType>(plane), true;
}

void scan_kernel(const Scan& scan, const cpu::Plane& plane, char* memory) {
  if (has_whole_products(scan, plane)) return multiply_whole_rows(scan, plane, memory);
  if (is_best_singly(scan, plane) &&
      (try_singly<DType::kFloat32>(scan, plane) || try_singly<DType::kFloat64>(scan, plane)))
    return;
  scan_in_tiles(scan, plane, *reinterpret_cast<ScanMemory*>(memory));
}

}  // namespace elemwise::ELEMWISE_TARGET
