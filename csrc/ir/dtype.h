// The element types, without torch.
#pragma once

#include <stdint.h>

namespace elemwise {

enum class DType : uint8_t {
  kBool,
  kUInt8,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kFloat16,
  kBFloat16,
  kFloat32,
  kFloat64,
};
inline constexpr int kDTypeCount = 10;

// The dtypes that are C++ types. The two others are storage formats of float32.
#define ELEMWISE_NATIVE_DTYPES(X) \
  X(kBool, bool)                  \
  X(kUInt8, uint8_t)              \
  X(kInt8, int8_t)                \
  X(kInt16, int16_t)              \
  X(kInt32, int32_t)              \
  X(kInt64, int64_t)              \
  X(kFloat32, float)              \
  X(kFloat64, double)

constexpr bool is_float(DType dtype) { return dtype >= DType::kFloat16; }
constexpr bool is_integer(DType dtype) { return dtype != DType::kBool && !is_float(dtype); }
constexpr bool is_half(DType dtype) {
  return dtype == DType::kFloat16 || dtype == DType::kBFloat16;
}

constexpr int size_of(DType dtype) {
  if (dtype <= DType::kInt8) return 1;
  if (dtype == DType::kInt16 || is_half(dtype)) return 2;
  return dtype == DType::kInt32 || dtype == DType::kFloat32 ? 4 : 8;
}

// The type in which results of `dtype` are computed.
constexpr DType compute_type(DType dtype) { return is_half(dtype) ? DType::kFloat32 : dtype; }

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
