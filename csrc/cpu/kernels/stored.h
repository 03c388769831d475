// Loads and stores the floats of one dtype, singly or a register at a time.
#pragma once

#include "cpu/kernels/read.h"
#include "cpu/kernels/write.h"

namespace elemwise::ELEMWISE_TARGET {

template <DType kDType>
struct Stored {
  using T = Conditional<kDType == DType::kFloat64, double, float>;
  using V = Vec<T>;
  static constexpr int64_t kSize = size_of(kDType);

  static ELEMWISE_INLINE T load_one(const char* from) {
    if constexpr (kDType == DType::kBFloat16) {
      return bit_cast<float>(uint32_t{load<uint16_t>(from)} << 16);
    } else if constexpr (kDType == DType::kFloat16) {
      return from_float16<float>(load<uint16_t>(from));
    } else {
      return load<T>(from);
    }
  }

  static ELEMWISE_INLINE void store_one(char* to, T x) {
    if constexpr (kDType == DType::kBFloat16) {
      store(to, uint16_t(round_to_bfloat16(x) >> 16));
    } else if constexpr (kDType == DType::kFloat16) {
      store(to, uint16_t(round_to_float16(x)));
    } else {
      store(to, x);
    }
  }

  static ELEMWISE_INLINE V load_all(const char* from) {
    if constexpr (is_half(kDType)) {
      return load_as_float32<kDType>(from, 0);
    } else {
      return load<V>(from);
    }
  }

  static ELEMWISE_INLINE void store_all(char* to, V x) {
    if constexpr (kDType == DType::kBFloat16) {
      const I16 twice = to_bfloat16(x, x);
      memcpy(to, &twice, sizeof twice / 2);
    } else if constexpr (kDType == DType::kFloat16) {
      store_float16(to, x);
    } else {
      store(to, x);
    }
  }
};

// Calls `use` with a dtype as a constant. Any but the narrower floats counts as float64.
template <class Use>
ELEMWISE_INLINE auto with_float_dtype(DType dtype, Use use) {
  if (dtype == DType::kFloat32) return use(std::integral_constant<DType, DType::kFloat32>());
  if (dtype == DType::kBFloat16) return use(std::integral_constant<DType, DType::kBFloat16>());
  if (dtype == DType::kFloat16) return use(std::integral_constant<DType, DType::kFloat16>());
  return use(std::integral_constant<DType, DType::kFloat64>());
}

}  // namespace elemwise::ELEMWISE_TARGET
