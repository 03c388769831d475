// The vector primitives for AVX-512 F, BW, DQ and VL.
#pragma once

// g++ 12 takes the deliberately undefined operands in its own AVX-512 header for mistakes.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop

#include "cpu/isa/prelude.h"

#define ELEMWISE_TARGET avx512
#define ELEMWISE_VECTOR_BYTES 64
// Each source file that includes this ends with ELEMWISE_END_TARGET.
ELEMWISE_BEGIN_TARGET("avx2,fma,f16c,avx512f,avx512bw,avx512dq,avx512vl")

#include "cpu/isa/vector.h"

namespace elemwise::avx512 {

ELEMWISE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm512_fmadd_ps(a, b, c); }
ELEMWISE_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm512_fmadd_pd(a, b, c); }
ELEMWISE_INLINE F32 sqrt(F32 x) { return _mm512_sqrt_ps(x); }
ELEMWISE_INLINE F32 floor(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_FLOOR); }
ELEMWISE_INLINE F64 floor(F64 x) { return _mm512_roundscale_pd(x, _MM_FROUND_FLOOR); }
ELEMWISE_INLINE F32 ceil(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_CEIL); }
ELEMWISE_INLINE F64 ceil(F64 x) { return _mm512_roundscale_pd(x, _MM_FROUND_CEIL); }
ELEMWISE_INLINE F32 round_even(F32 x) { return _mm512_roundscale_ps(x, _MM_FROUND_NO_EXC); }
ELEMWISE_INLINE F64 round_even(F64 x) { return _mm512_roundscale_pd(x, _MM_FROUND_NO_EXC); }
ELEMWISE_INLINE F32 lesser(F32 a, F32 b) { return _mm512_min_ps(a, b); }
ELEMWISE_INLINE F64 lesser(F64 a, F64 b) { return _mm512_min_pd(a, b); }
ELEMWISE_INLINE F32 greater(F32 a, F32 b) { return _mm512_max_ps(a, b); }
ELEMWISE_INLINE F64 greater(F64 a, F64 b) { return _mm512_max_pd(a, b); }

ELEMWISE_INLINE F32 times_power_of_two(F32 x, F32 n, Vec<uint32_t>) {
  return _mm512_scalef_ps(x, n);
}
ELEMWISE_INLINE F64 times_power_of_two(F64 x, F64 n, Vec<uint64_t>) {
  return _mm512_scalef_pd(x, n);
}

// Newton's steps take half the time of Intel's instruction. A root is correctly rounded if its
// residue is below its product with its last place, and any vector that fails that test goes to the
// instruction. The bound on the estimate lets 0 pass, and fails what is so small as to underflow.
ELEMWISE_INLINE F64 sqrt(F64 x) {
  const F64 estimate = lesser(F64(_mm512_rsqrt14_pd(x)), splat<F64>(0x1p400));
  F64 root = x * estimate, half_inverse = estimate * 0.5;
  const F64 error = fma(-root, half_inverse, splat<F64>(0.5));
  root = fma(root, error, root);
  half_inverse = fma(half_inverse, error, half_inverse);
  root = fma(fma(-root, root, x), half_inverse, root);
  root = fma(fma(-root, root, x), half_inverse, root);
  // Just below a power of two the last place is half as large, so that is the one to go by.
  const F64 lower = root * (1 - 0x1p-53);
  const F64 binade = F64(Vec<uint64_t>(lower) & 0x7ff0000000000000);
  const __mmask8 is_right = _mm512_cmp_pd_mask(_mm512_abs_pd(fma(-root, root, x)),
                                               root * 0x1.fffffp-53 * binade, _CMP_LE_OQ);
  return ELEMWISE_UNLIKELY(is_right != 0xff) ? F64(_mm512_sqrt_pd(x)) : root;
}

// Clang would first clear the upper bits of the indices, which the instruction ignores.
template <class Indices>
ELEMWISE_INLINE F32 permute(F32 table, Indices indices) {
  return _mm512_permutexvar_ps(__m512i(indices), table);
}

template <class Mask, class = std::enable_if_t<sizeof(Mask) == kVectorBytes>>
ELEMWISE_INLINE bool any(Mask mask) {
  return ELEMWISE_UNLIKELY(_mm512_movepi8_mask(__m512i(mask)) != 0);
}

template <class T>
ELEMWISE_INLINE I32 load_widened(const T* from) {
  if constexpr (sizeof(T) == 1) {
    const __m128i bytes = load<__m128i>(from);
    return I32(kIsSigned<T> ? _mm512_cvtepi8_epi32(bytes) : _mm512_cvtepu8_epi32(bytes));
  } else {
    const __m256i words = load<__m256i>(from);
    return I32(kIsSigned<T> ? _mm512_cvtepi16_epi32(words) : _mm512_cvtepu16_epi32(words));
  }
}

template <class T, class V>
ELEMWISE_INLINE Vec<T> pack(V a, V b) {
  const __m512i x = __m512i(a), y = __m512i(b);
  return Vec<T>(sizeof(T) == 2 ? _mm512_packs_epi32(x, y) : _mm512_packs_epi16(x, y));
}

ELEMWISE_INLINE F32 load_bfloat16(const void* from) {
  return F32(load_widened(static_cast<const uint16_t*>(from)) << 16);
}

ELEMWISE_INLINE F64 to_float64(F32 x, int half) {
  return _mm512_cvtps_pd(half == 0 ? _mm512_castps512_ps256(x) : _mm512_extractf32x8_ps(x, 1));
}

ELEMWISE_INLINE F32 load_float16(const void* from) { return _mm512_cvtph_ps(load<__m256i>(from)); }

ELEMWISE_INLINE void store_float16(void* to, F32 x) {
  store(to, _mm512_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ELEMWISE_INLINE U8 load_segments(const char* from, int64_t stride) {
  __m512i all = _mm512_castsi128_si512(load<__m128i>(from));
  all = _mm512_inserti32x4(all, load<__m128i>(from + stride), 1);
  all = _mm512_inserti32x4(all, load<__m128i>(from + 2 * stride), 2);
  return U8(_mm512_inserti32x4(all, load<__m128i>(from + 3 * stride), 3));
}

ELEMWISE_INLINE I32 round_to_int32(F32 x) { return I32(_mm512_cvtps_epi32(x)); }

ELEMWISE_INLINE I16 add_saturated(I16 a, I16 b) {
  return I16(_mm512_adds_epi16(__m512i(a), __m512i(b)));
}

ELEMWISE_INLINE U8 shuffle_bytes(U8 table, U8 index) {
  return U8(_mm512_shuffle_epi8(__m512i(table), __m512i(index)));
}

}  // namespace elemwise::avx512

#include "cpu/isa/x86.h"
