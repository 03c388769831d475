// The interface between the tile engine, compiled once, and the kernels, compiled for each
// instruction set.
#pragma once

#include <stdint.h>

#include "ir/op.h"
#include "ir/quant_range.h"

namespace elemwise {
struct LookUp;
struct Scan;
}  // namespace elemwise

namespace elemwise::cpu {

inline constexpr int kMaxKernelInputs = 8;
// No kernel's block has more elements.
inline constexpr int kMaxBlock = 64;

// Rows of contiguous elements.
struct View {
  char* data;
  int64_t row_stride;  // in bytes
  DType dtype;
  bool repeated;  // each row is a single element, standing for all of its columns
};

union Immediate {
  QuantRange range;
  const uint8_t* table;
};

struct KernelArgs {
  int64_t rows, cols;
  Immediate immediate;
  View out;
  View in[kMaxKernelInputs];
};

// A kernel works in whole blocks and needs cols >= block. A ragged row ends with a block that
// overlaps the one before, so the tail runs the body's code; `out` must then not be an input.
struct Kernel {
  bool (*run)(const KernelArgs&);  // false if it failed; see may_fail
  int block;
};

// Float32 kernels convert these dtypes as they load, and the two halves as they store.
constexpr bool loads_as_float32(DType dtype) {
  return size_of(dtype) == 1 || compute_type(dtype) == DType::kFloat32;
}

// Whether the kernel of `op` in the compute type `type` converts `from` as it loads. In other types
// than float32, each further dtype would add much to the build, so only the common ones are taken.
constexpr bool loads(Op op, DType from, DType type) {
  if (type == DType::kFloat32) return loads_as_float32(from);
  if (from == type || op == Op::cast || info(op).cost == Cost::Costly) return false;
  if (op == Op::where) return from == DType::kBool;
  return (from == DType::kInt32 && type == DType::kInt64) ||
         (from == DType::kFloat32 && type == DType::kFloat64);
}

// How far ahead of its place a walk over rows should prefetch, in bytes. Short rows may lie far
// apart, and what follows one in memory is then not what comes next.
constexpr int64_t prefetch_distance(int64_t rows, int64_t row_bytes, int64_t row_stride) {
  constexpr int64_t kBytes = 1024;
  if (rows == 1 || row_bytes > kBytes) return kBytes;
  return row_stride * (kBytes >> (63 - __builtin_clzll(row_bytes)));
}

// A matrix of raw elements with strides in bytes.
struct Matrix {
  char* data;
  int64_t row_stride, col_stride;
};
using CopyKernel = void (*)(Matrix to, Matrix from, int64_t rows, int64_t cols);
// Copies two matrices, the second `second` bytes after `from`, to the even and odd elements of
// rows. `to` describes the even ones.
using ZipKernel = void (*)(Matrix to, Matrix from, int64_t second, int64_t rows, int64_t cols);

// Row r is cut at byte first_cut + r * element_size, which may lie outside it. One side is copied
// and the other is filled. `out` may be `in`.
struct TriangleArgs {
  char* out;
  const char* in;
  int64_t out_row_stride, in_row_stride;
  int64_t rows, row_bytes, first_cut, element_size;
  uint64_t fill;  // the element, repeated
  bool fill_left;
};

// What a reducing kernel computes. Each gives one element of the compute type for a row.
enum Reducer : int8_t {
  kSum,
  kSumOfSquares,
  kSumOfProducts,
  kMoments,  // both the sum and the sum of squares
  kLargest,
  kLargestMagnitude,
  kLeast,
  kPack,
  kReducerCount
};
constexpr bool adds_up(Reducer reducer) { return reducer <= kMoments; }

// A reducing kernel's rows are no longer than this.
inline constexpr int64_t kReducedStretch = 1024;

struct ReduceArgs {
  int64_t rows, cols;
  char* totals[2];  // only kMoments has a second
  View terms;
  // Of the compute type. A sum of products has its factors here. Any other sum has no data, or an
  // offset for each row, which it first subtracts from each term.
  View others;
};
using ReduceKernel = void (*)(const ReduceArgs&);

// The first two dimensions of the loop of a scan or a look-up. Columns run along dimension 0.
struct Plane {
  Matrix operands[3];
  int64_t rows, cols;
};

// A scan's kernel needs this much working memory, aligned for any vector.
inline constexpr int64_t kScanMemoryBytes = 48 << 10;

// The indices from `begin` to `end`, which are those whose terms one thread adds.
struct IndexRange {
  int64_t begin, end;
};

// What the generator of kernels knows of an instruction set.
struct GeneratedCode {
  int vector_bytes = 0;    // 0 if no code is generated for it
  int least_masked_size;   // of the elements that a masked load or store should take
  const char* attributes;  // of a function, for LLVM
};

struct KernelSet {
  const char* name;
  const KernelSet* half_as_wide;             // or null. Every set gives the same bits
  Kernel map[kOpCount][kDTypeCount];         // by compute type
  Kernel convert[kDTypeCount][kDTypeCount];  // [from][to], between the native dtypes
  // For a few ops; `cast` stands for none. Each operand is (int8, uint8 or float32 values, float32
  // scale, int32 zero point), and the result's inverse scale and zero point come last.
  Kernel quantized[kOpCount];
  Kernel dequantize;  // of one such operand
  Kernel lookup;
  CopyKernel copy[4];            // by log2 of the element size
  ZipKernel zip[4];              // likewise
  CopyKernel sum;                // adds rows of float32 to rows of float64, or each to one float64
  CopyKernel iota[kDTypeCount];  // from an iota to contiguous rows
  ReduceKernel reduce[kReducerCount][kDTypeCount];  // for int64 and the floats; kPack for bytes
  void (*triangle)(const TriangleArgs&);
  void (*scan)(const Scan&, const Plane&, char* memory);
  // It takes the terms row by row. False if an index was out of the table's range.
  bool (*scatter_add)(const LookUp&, const Plane&, IndexRange own);
  GeneratedCode generated;
  // A thread calls this before it returns to code that is not ours; see isa/vector.h.
  void (*clear_upper_halves)();
};

// The kernels that a job may use.
struct Engine {
  Engine(const KernelSet& kernels, bool generates = false)
      : kernels(kernels), generates(generates) {}

  const KernelSet& kernels;
  bool generates;  // as well as those that are precompiled
};

extern const KernelSet kBaseline;
#if defined(__x86_64__)
extern const KernelSet kAvx2, kAvx512;
#elif defined(__aarch64__)
extern const KernelSet kNeon;
#endif

// Whether the processor follows plain streams so well that software prefetches slow them.
extern const bool kFollowsStreams;

// The widest set that the processor has and that `limit`, a value of ATEN_CPU_CAPABILITY or null,
// allows.
const KernelSet& select_kernels(const char* limit);

}  // namespace elemwise::cpu
