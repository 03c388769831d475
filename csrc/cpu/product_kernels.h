// The interface between a product's job, compiled once, and its kernels, compiled for each
// instruction set.
//
// A kernel walks several rows of weights side by side, since memory serves several streams faster
// than one. It takes them in *steps* of one vector of stored bytes. Weights of 4 bits are used
// where they lie: each lane of a step has 8 that follow each other, and vector i has the i-th of
// each lane. The floats that go with such a step are in that *lane order* too.
#pragma once

#include "cpu/convolution_kernels.h"
#include "ir/dtype.h"

namespace elemwise::cpu {

// The rows of x that there are kernels for.
inline constexpr int kKernelRows[] = {1, 2, 4, 6, 8}, kKernelCount = 5;
inline constexpr int kMostStreams = 16;
inline constexpr int kNibblesInALane = 8;
inline constexpr int kFewestColumnVectors = 2;  // that `down_columns` takes at a time
inline constexpr int kRoomBytes = kFewestColumnVectors * 64;
inline constexpr int kLongestStep = 128;  // in weights

// Columns: the name, the levels (see cpu/kernels/weights.h), and what their blocks have.
// clang-format off
#define ELEMWISE_READINGS(X)                                 \
  X(kFloat32,           Floats<DType::kFloat32>,   kNothing) \
  X(kFloat32AsFloat16,  Rounded<DType::kFloat16>,  kNothing) \
  X(kFloat32AsBFloat16, Rounded<DType::kBFloat16>, kNothing) \
  X(kFloat16,           Floats<DType::kFloat16>,   kNothing) \
  X(kBFloat16,          Floats<DType::kBFloat16>,  kNothing) \
  X(kInt8,              Whole<int8_t>,             kNothing) \
  X(kScaledInt8,        Whole<int8_t>,             kScale)   \
  X(kShiftedInt8,       Whole<int8_t>,             kBoth)    \
  X(kShiftedUInt8,      Whole<uint8_t>,            kBoth)    \
  X(kScaledE4M3,        Float8<DType::kE4M3>,      kScale)   \
  X(kScaledE5M2,        Float8<DType::kE5M2>,      kScale)   \
  X(kScaledNibbles,     Nibbles,                   kScale)   \
  X(kShiftedNibbles,    Nibbles,                   kBoth)
// clang-format on

// How a kernel reads weights.
enum class Reading : uint8_t {
#define X(name, ...) name,
  ELEMWISE_READINGS(X)
#undef X
};

#define X(...) +1
inline constexpr int kReadingCount = 0 ELEMWISE_READINGS(X);
#undef X

enum class BlockHas : uint8_t { kNothing, kScale, kBoth };  // or a zero point too

constexpr BlockHas block_has(Reading reading) {
#define X(name, Levels, has) reading == Reading::name ? BlockHas::has:
  return ELEMWISE_READINGS(X) BlockHas::kNothing;
#undef X
}

// Kernels read E4M3 as float16 with the same exponent field, whose values are this much smaller.
inline constexpr float kE4M3Factor = 256;

// The most columns of a panel, and of one that is decoded first.
inline constexpr int64_t kMostCols = 16384, kMostDecodedCols = 1024;

// What a stream reads, apart from the weights as they are stored.
struct alignas(64) StreamBuffers {
  // A whole vector can be loaded at each block's value.
  static constexpr int64_t kBlocks = kMostCols / kNibblesInALane + 2 * kLongestStep;

  float scales[kBlocks], zero_points[kBlocks];
  float decoded[kMostDecodedCols + kLongestStep];
};

// Some rows of weights in each stream. All that is not weights is padded to whole steps.
struct Panel {
  struct Stream {
    const char* data;
    // Only of `along_rows`: a sum for each row, and the first rows, which another stream adds.
    float* sums;
    int64_t repeated;
    const float* x;  // only of `down_columns`; the rows of x take turns
  };

  Stream streams[kMostStreams];
  StreamBuffers* buffers;           // one for each stream
  int stream_count;                 // only of `down_columns`
  int64_t rows, bytes, row_stride;  // of the weights, in bytes
  int64_t rows_with_room;           // the first rows, past which kRoomBytes may be read
  int64_t blocks_in_a_row;          // the stride of the scales and zero points
  // The block of each vector of a row, or for 4 bits of each lane. Scales start at `first_block`.
  const int32_t* blocks;
  int32_t first_block;
  int8_t levels[16];    // of the codes of 4 bits
  const float* x;       // only of `along_rows`; its rows take turns, a vector at a time
  float* sums;          // only of `down_columns`
  int64_t sums_stride;  // in floats, from one row of x to the next
};

inline constexpr int kVectorsInATile = 4;  // of columns

// Some columns of 4-bit weights, whose rows follow each other without gaps. A row has its first
// half in the low bits of its bytes. Each weight is `(code - 8) * scale + offset`.
struct Tile {
  const uint8_t* data;
  int64_t rows, group_rows;
  const char* parameters;  // for each group of rows, each column's scale and then its offset
  DType dtype;
  int64_t group_stride;  // in bytes
  const float* x;        // its rows take turns
  float* sums;
  int64_t sums_stride;
};

struct PanelKernel {
  void (*add_to_sums)(const Panel&);
  int streams;
};

struct ProductKernels {
  int lanes;
  PanelKernel along_rows[kReadingCount][kKernelCount];
  PanelKernel down_columns[kReadingCount][kKernelCount];
  void (*down_tile[kKernelCount])(const Tile&);
  // Converts and multiplies. It may write up to a step more than `count`.
  void (*widen)(const char* from, DType dtype, int64_t stride, int64_t count, float factor,
                float* to);
  // Takes blocks of `length` levels, after a first that may be shorter. It pads as `widen` does.
  void (*scale_blocks)(const float* levels, int64_t count, int64_t first_length, int64_t length,
                       const float* zero_points, const float* scales, float* to);
  // Copies kLongestStep floats to vectors that lie `stride` floats apart.
  void (*spread)(const float* from, bool in_lane_order, float* to, int64_t stride);
  // Rounds to float32 or a half. It may read up to a vector more than `count`.
  void (*narrow)(const float* from, int64_t count, char* to, DType dtype, int64_t stride);
  ConvolutionKernels convolutions;
};

extern const ProductKernels kBaselineProducts, kAvx2Products, kAvx512Products, kNeonProducts;

// Takes the name of a KernelSet.
const ProductKernels& product_kernels_named(const char* instruction_set);

}  // namespace elemwise::cpu
