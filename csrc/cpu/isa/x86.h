// Primitives that AVX2 and AVX-512 build alike, from shuffle_bytes and round_to_int32.
#pragma once

#include "math/quantization.h"

namespace elemwise::ELEMWISE_TARGET {

// The conversion gives INT32_MIN for NaN and for overflow, so the rare vector that saturates at
// the low end is done again with care.
ELEMWISE_INLINE I16 round_to_int16(F32 a, F32 b) {
  const I16 quick = narrow<int16_t>(round_to_int32(a), round_to_int32(b));
  if (!ELEMWISE_UNLIKELY(any(quick == INT16_MIN))) return quick;
  const F32 top = splat<F32>(INT16_MAX);
  return narrow<int16_t>(round_to_int32(lesser(nan_to_zero(a), top)),
                         round_to_int32(lesser(nan_to_zero(b), top)));
}

// A byte shuffle looks in 16 entries, and gives 0 for a negative index. Subtracting 16 at a time,
// an index in slice k therefore picks from slices 0 to k, and these hold differences that add up,
// under XOR, to the entry. Each half of the table is searched so.
class ByteTable {
 public:
  ELEMWISE_INLINE explicit ByteTable(const uint8_t* entries) {
    const auto slice = [&](int k) ELEMWISE_LAMBDA {
      return load_segments(reinterpret_cast<const char*>(entries) + 16 * k, 0);
    };
    for (int k = 0; k < 16; ++k) differences_[k] = k % 8 == 0 ? slice(k) : slice(k) ^ slice(k - 1);
  }

  ELEMWISE_INLINE U8 operator()(U8 x) const {
    U8 index = x & 0x7f, low{}, high{};
    ELEMWISE_UNROLL
    for (int k = 0; k < 8; ++k, index -= 16) {
      low ^= shuffle_bytes(differences_[k], index);
      high ^= shuffle_bytes(differences_[8 + k], index);
    }
    return I8(x) < 0 ? high : low;
  }

 private:
  U8 differences_[16];
};

}  // namespace elemwise::ELEMWISE_TARGET
