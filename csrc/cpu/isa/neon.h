// The vector primitives for 64-bit Arm.
#pragma once

#include <arm_neon.h>

#include "cpu/isa/prelude.h"

#define ELEMWISE_TARGET neon
#define ELEMWISE_VECTOR_BYTES 16

#include "cpu/isa/vector.h"

namespace elemwise::neon {

ELEMWISE_INLINE F32 fma(F32 a, F32 b, F32 c) { return vfmaq_f32(c, a, b); }
ELEMWISE_INLINE F64 fma(F64 a, F64 b, F64 c) { return vfmaq_f64(c, a, b); }
ELEMWISE_INLINE F32 sqrt(F32 x) { return vsqrtq_f32(x); }
ELEMWISE_INLINE F64 sqrt(F64 x) { return vsqrtq_f64(x); }
ELEMWISE_INLINE F32 floor(F32 x) { return vrndmq_f32(x); }
ELEMWISE_INLINE F64 floor(F64 x) { return vrndmq_f64(x); }
ELEMWISE_INLINE F32 ceil(F32 x) { return vrndpq_f32(x); }
ELEMWISE_INLINE F64 ceil(F64 x) { return vrndpq_f64(x); }
ELEMWISE_INLINE F32 round_even(F32 x) { return vrndnq_f32(x); }
ELEMWISE_INLINE F64 round_even(F64 x) { return vrndnq_f64(x); }

template <class Mask, class = std::enable_if_t<sizeof(Mask) == kVectorBytes>>
ELEMWISE_INLINE bool any(Mask mask) {
  return vmaxvq_u32(uint32x4_t(mask)) != 0;
}

template <class T>
ELEMWISE_INLINE I32 load_widened(const T* from) {
  if constexpr (sizeof(T) == 1) {
    const uint32x2_t bytes = vdup_n_u32(load<uint32_t>(from));
    const int16x8_t words =
        kIsSigned<T> ? vmovl_s8(int8x8_t(bytes)) : int16x8_t(vmovl_u8(uint8x8_t(bytes)));
    return vmovl_s16(vget_low_s16(words));
  } else {
    return kIsSigned<T> ? I32(vmovl_s16(load<int16x4_t>(from)))
                        : I32(vmovl_u16(load<uint16x4_t>(from)));
  }
}

template <class T, class V>
ELEMWISE_INLINE Vec<T> narrow(V a, V b) {
  if constexpr (sizeof(T) == 2) {
    return vqmovn_high_s32(vqmovn_s32(a), b);
  } else {
    return vqmovn_high_s16(vqmovn_s16(a), b);
  }
}

ELEMWISE_INLINE F32 load_bfloat16(const void* from) {
  return F32(load_widened(static_cast<const uint16_t*>(from)) << 16);
}

ELEMWISE_INLINE F64 to_float64(F32 x, int half) {
  return half == 0 ? vcvt_f64_f32(vget_low_f32(x)) : vcvt_high_f64_f32(x);
}

ELEMWISE_INLINE F32 load_float16(const void* from) { return vcvt_f32_f16(load<float16x4_t>(from)); }

ELEMWISE_INLINE void store_float16(void* to, F32 x) { store(to, vcvt_f16_f32(x)); }

ELEMWISE_INLINE U8 load_segments(const char* from, int64_t) { return load<U8>(from); }

ELEMWISE_INLINE I8 round_to_int8(const F32* x, const I32* offset, I16 bias) {
  const auto shifted = [&](int i)
                           ELEMWISE_LAMBDA { return vqaddq_s32(vcvtnq_s32_f32(x[i]), offset[i]); };
  return narrow<int8_t>(vqaddq_s16(narrow<int16_t>(shifted(0), shifted(1)), bias),
                        vqaddq_s16(narrow<int16_t>(shifted(2), shifted(3)), bias));
}

// An instruction looks in 64 entries, and leaves the lanes whose index lies beyond them.
class ByteTable {
 public:
  ELEMWISE_INLINE explicit ByteTable(const uint8_t* entries) {
    for (int i = 0; i < 4; ++i) quarters_[i] = vld1q_u8_x4(entries + 64 * i);
  }

  ELEMWISE_INLINE U8 operator()(U8 x) const {
    U8 result = vqtbl4q_u8(quarters_[0], x);
    ELEMWISE_UNROLL
    for (int i = 1; i < 4; ++i) result = vqtbx4q_u8(result, quarters_[i], x -= 64);
    return result;
  }

 private:
  uint8x16x4_t quarters_[4];
};

}  // namespace elemwise::neon
