// The vector primitives for any processor: 16-byte compiler vectors and no intrinsics. Without a
// hardware FMA the C library supplies one, slowly, so that results keep the same bits.
#pragma once

#include "cpu/isa/prelude.h"

#define ELEMWISE_TARGET baseline
#define ELEMWISE_VECTOR_BYTES 16

#include "cpu/isa/vector.h"

namespace elemwise::baseline {

// Not inlined: each is several library calls, and a polynomial has dozens of them.
#define ELEMWISE_LANEWISE(V)                                          \
  ELEMWISE_OUTLINE inline V fma(V a, V b, V c) {                      \
    for (int i = 0; i < kLanes<V>; ++i) a[i] = fma(a[i], b[i], c[i]); \
    return a;                                                         \
  }                                                                   \
  ELEMWISE_LANEWISE_UNARY(V, sqrt)                                    \
  ELEMWISE_LANEWISE_UNARY(V, floor)                                   \
  ELEMWISE_LANEWISE_UNARY(V, ceil)                                    \
  ELEMWISE_LANEWISE_UNARY(V, round_even)
#define ELEMWISE_LANEWISE_UNARY(V, function)                   \
  ELEMWISE_OUTLINE inline V function(V x) {                    \
    for (int i = 0; i < kLanes<V>; ++i) x[i] = function(x[i]); \
    return x;                                                  \
  }
ELEMWISE_LANEWISE(F32)
ELEMWISE_LANEWISE(F64)

template <class Mask, class = std::enable_if_t<sizeof(Mask) == kVectorBytes>>
ELEMWISE_INLINE bool any(Mask mask) {
  const auto halves = Vec<uint64_t>(mask);
  return (halves[0] | halves[1]) != 0;
}

template <class T>
ELEMWISE_INLINE I32 load_widened(const T* from) {
  return __builtin_convertvector(load<Vec<T, 4 * sizeof(T)>>(from), I32);
}

ELEMWISE_INLINE F32 load_bfloat16(const void* from) {
  return F32(load_widened(static_cast<const uint16_t*>(from)) << 16);
}

ELEMWISE_INLINE F64 to_float64(F32 x, int half) { return F64{x[2 * half], x[2 * half + 1]}; }

struct EvenLanes {
  static constexpr uint8_t source(size_t lane) { return 2 * lane; }
};

template <class T, class V>
ELEMWISE_INLINE Vec<T> narrow(V a, V b) {
  constexpr T kMax = T(Unsigned<T>(-1) >> 1);
  const V low = splat<V>(T(~kMax)), high = splat<V>(kMax);
  return shuffle<EvenLanes>(Vec<T>(lesser(greater(a, low), high)),
                            Vec<T>(lesser(greater(b, low), high)));
}

ELEMWISE_INLINE U8 load_segments(const char* from, int64_t) { return load<U8>(from); }

}  // namespace elemwise::baseline

#include "math/conversion.h"
#include "math/quantization.h"

namespace elemwise::baseline {

ELEMWISE_OUTLINE inline F32 load_float16(const void* from) {
  return from_float16<F32>(U32(load_widened(static_cast<const uint16_t*>(from))));
}

ELEMWISE_OUTLINE inline void store_float16(void* to, F32 x) {
  store(to, __builtin_convertvector(round_to_float16(x), Vec<uint16_t, 8>));
}

ELEMWISE_INLINE I8 round_to_int8(const F32* x, const I32* offset, I16 bias) {
  const auto shifted = [&](int i) ELEMWISE_LAMBDA {
    const F32 bounded = limit(nan_to_zero(x[i]), splat<F32>(INT16_MIN), splat<F32>(INT16_MAX));
    const I32 rounded = I32(bounded + rounding_shift<F32>()) - I32(rounding_shift<F32>());
    return rounded + offset[i] + bias[0];
  };
  return narrow<int8_t>(narrow<int16_t>(shifted(0), shifted(1)),
                        narrow<int16_t>(shifted(2), shifted(3)));
}

class ByteTable {
 public:
  explicit ByteTable(const uint8_t* entries) : entries_(entries) {}

  ELEMWISE_INLINE U8 operator()(U8 x) const {
    for (int i = 0; i < kLanes<U8>; ++i) x[i] = entries_[x[i]];
    return x;
  }

 private:
  const uint8_t* entries_;
};

}  // namespace elemwise::baseline
