// The element types, without torch. Every property of a dtype follows from the table here.
#pragma once

#include <stdint.h>

// Columns: the enumerator, the C++ type, the size in bytes, and PyTorch's name in Python and in
// C++. Rows are in the order of promotion. The halves are storage formats of float32, and their
// C++ types exist only in generated CUDA source.
// clang-format off
#define ELEMWISE_INTEGRAL_DTYPES(X)              \
  X(kBool,     bool,     1, "bool",     Bool)    \
  X(kUInt8,    uint8_t,  1, "uint8",    Byte)    \
  X(kInt8,     int8_t,   1, "int8",     Char)    \
  X(kInt16,    int16_t,  2, "int16",    Short)   \
  X(kInt32,    int32_t,  4, "int32",    Int)     \
  X(kInt64,    int64_t,  8, "int64",    Long)
#define ELEMWISE_HALF_DTYPES(X)                  \
  X(kFloat16,  Float16,  2, "float16",  Half)    \
  X(kBFloat16, BFloat16, 2, "bfloat16", BFloat16)
#define ELEMWISE_FLOAT_DTYPES(X)                 \
  X(kFloat32,  float,    4, "float32",  Float)   \
  X(kFloat64,  double,   8, "float64",  Double)
// These have no arithmetic. A program only decodes, encodes and copies their bytes.
#define ELEMWISE_CODED_DTYPES(X)                                 \
  X(kE4M3,     uint8_t,  1, "float8_e4m3fn",    Float8_e4m3fn)   \
  X(kE5M2,     uint8_t,  1, "float8_e5m2",      Float8_e5m2)     \
  X(kE8M0,     uint8_t,  1, "float8_e8m0fnu",   Float8_e8m0fnu)  \
  X(kE2M1Pair, uint8_t,  1, "float4_e2m1fn_x2", Float4_e2m1fn_x2)
// clang-format on

#define ELEMWISE_NATIVE_DTYPES(X) ELEMWISE_INTEGRAL_DTYPES(X) ELEMWISE_FLOAT_DTYPES(X)
#define ELEMWISE_DTYPES(X) \
  ELEMWISE_INTEGRAL_DTYPES(X) ELEMWISE_HALF_DTYPES(X) ELEMWISE_FLOAT_DTYPES(X)
#define ELEMWISE_ALL_DTYPES(X) ELEMWISE_DTYPES(X) ELEMWISE_CODED_DTYPES(X)

namespace elemwise {

enum class DType : uint8_t {
#define X(name, ...) name,
  ELEMWISE_ALL_DTYPES(X)
#undef X
};

#define X(...) +1
inline constexpr int kDTypeCount = 0 ELEMWISE_DTYPES(X);  // those that kernels know
inline constexpr int kAllDTypeCount = 0 ELEMWISE_ALL_DTYPES(X);
#undef X

// Columns are packed into words, because CUDA code cannot index a constant array at run time.
#define X(name, ...) | 1u << int(DType::name)
inline constexpr uint32_t kHalfDTypes = 0 ELEMWISE_HALF_DTYPES(X);
inline constexpr uint32_t kFloatDTypes = kHalfDTypes ELEMWISE_FLOAT_DTYPES(X);
#undef X
#define X(name, T, bytes, ...) | uint64_t{bytes} << 4 * int(DType::name)
inline constexpr uint64_t kDTypeSizes = 0 ELEMWISE_ALL_DTYPES(X);
#undef X

constexpr bool is_float(DType dtype) { return kFloatDTypes >> int(dtype) & 1; }
constexpr bool is_half(DType dtype) { return kHalfDTypes >> int(dtype) & 1; }
constexpr bool is_integer(DType dtype) { return dtype != DType::kBool && dtype <= DType::kInt64; }
constexpr bool is_coded(DType dtype) { return int(dtype) >= kDTypeCount; }
constexpr int size_of(DType dtype) { return kDTypeSizes >> 4 * int(dtype) & 15; }

constexpr const char* name_of(DType dtype) {
#define X(name, T, bytes, text, ...) dtype == DType::name ? text:
  return ELEMWISE_ALL_DTYPES(X) nullptr;
#undef X
}

// The type in which results of `dtype` are computed.
constexpr DType compute_type(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

// What kernels take elements of `dtype` for.
constexpr DType uncoded(DType dtype) { return is_coded(dtype) ? DType::kUInt8 : dtype; }

// An integer type for moving elements of `dtype` without looking at them.
constexpr DType raw_type(DType dtype) {
  if (!is_float(dtype)) return dtype;
  return is_half(dtype) ? DType::kInt16 : dtype == DType::kFloat32 ? DType::kInt32 : DType::kInt64;
}

// For bool and the integer types.
constexpr int64_t max_of(DType dtype) {
  if (dtype == DType::kBool) return 1;
  return dtype == DType::kUInt8 ? 255 : INT64_MAX >> (64 - 8 * size_of(dtype));
}
constexpr int64_t min_of(DType dtype) { return dtype <= DType::kUInt8 ? 0 : -max_of(dtype) - 1; }

}  // namespace elemwise
