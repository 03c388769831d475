// Primitives that AVX2 and AVX-512 build alike from a few of their own.
#pragma once

#include "math/quantization.h"

namespace elemwise::ELEMWISE_TARGET {

// Undoes the interleaving of packing `kSources` vectors, each of which gave one T per segment.
template <class T, int kSources>
struct Unpacked {
  static constexpr int kSegments = kVectorBytes / 16;
  static constexpr T source(size_t lane) { return lane % kSegments * kSources + lane / kSegments; }
};

template <class T, class V>
ELEMWISE_INLINE Vec<T> narrow(V a, V b) {
  const auto packed = Vec<int64_t>(pack<T>(a, b));
  return Vec<T>(shuffle<Unpacked<int64_t, 2>>(packed, packed));
}

// Packs work within 16-byte segments, so the order is mended once, at the end. The conversion gives
// INT32_MIN for NaN and for overflow; the rare block that saturates at the low end is done again.
ELEMWISE_INLINE I8 round_to_int8(const F32* x, const I32* offset, I16 bias) {
  I16 low = pack<int16_t>(round_to_int32(x[0]), round_to_int32(x[1]));
  I16 high = pack<int16_t>(round_to_int32(x[2]), round_to_int32(x[3]));
  if (ELEMWISE_UNLIKELY(any(lesser(low, high) == INT16_MIN))) {
    I32 tamed[4];
    ELEMWISE_UNROLL
    for (int i = 0; i < 4; ++i)
      tamed[i] = round_to_int32(lesser(nan_to_zero(x[i]), splat<F32>(INT16_MAX)));
    low = pack<int16_t>(tamed[0], tamed[1]);
    high = pack<int16_t>(tamed[2], tamed[3]);
  }
  low = add_saturated(low, pack<int16_t>(offset[0], offset[1]) + bias);
  high = add_saturated(high, pack<int16_t>(offset[2], offset[3]) + bias);
  const I32 packed = I32(pack<int8_t>(low, high));
  return I8(shuffle<Unpacked<int32_t, 4>>(packed, packed));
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
