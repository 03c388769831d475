// The vector primitives for AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#include "cpu/isa/prelude.h"

#define ELEMWISE_TARGET avx2
#define ELEMWISE_VECTOR_BYTES 32
// Each source file that includes this ends with ELEMWISE_END_TARGET.
ELEMWISE_BEGIN_TARGET("avx2,fma,f16c")

#include "cpu/isa/vector.h"

namespace elemwise::avx2 {

ELEMWISE_INLINE F32 fma(F32 a, F32 b, F32 c) { return _mm256_fmadd_ps(a, b, c); }
ELEMWISE_INLINE F64 fma(F64 a, F64 b, F64 c) { return _mm256_fmadd_pd(a, b, c); }
ELEMWISE_INLINE F32 sqrt(F32 x) { return _mm256_sqrt_ps(x); }
ELEMWISE_INLINE F64 sqrt(F64 x) { return _mm256_sqrt_pd(x); }
ELEMWISE_INLINE F32 floor(F32 x) { return _mm256_floor_ps(x); }
ELEMWISE_INLINE F64 floor(F64 x) { return _mm256_floor_pd(x); }
ELEMWISE_INLINE F32 ceil(F32 x) { return _mm256_ceil_ps(x); }
ELEMWISE_INLINE F64 ceil(F64 x) { return _mm256_ceil_pd(x); }
ELEMWISE_INLINE F32 round_even(F32 x) { return _mm256_round_ps(x, _MM_FROUND_NO_EXC); }
ELEMWISE_INLINE F64 round_even(F64 x) { return _mm256_round_pd(x, _MM_FROUND_NO_EXC); }
ELEMWISE_INLINE F32 lesser(F32 a, F32 b) { return _mm256_min_ps(a, b); }
ELEMWISE_INLINE F64 lesser(F64 a, F64 b) { return _mm256_min_pd(a, b); }
ELEMWISE_INLINE F32 greater(F32 a, F32 b) { return _mm256_max_ps(a, b); }
ELEMWISE_INLINE F64 greater(F64 a, F64 b) { return _mm256_max_pd(a, b); }

template <class Mask, class = std::enable_if_t<sizeof(Mask) == kVectorBytes>>
ELEMWISE_INLINE bool any(Mask mask) {
  return ELEMWISE_UNLIKELY(_mm256_movemask_epi8(__m256i(mask)) != 0);
}

template <class T>
ELEMWISE_INLINE I32 load_widened(const T* from) {
  if constexpr (sizeof(T) == 1) {
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(from));
    return I32(kIsSigned<T> ? _mm256_cvtepi8_epi32(bytes) : _mm256_cvtepu8_epi32(bytes));
  } else {
    const __m128i words = load<__m128i>(from);
    return I32(kIsSigned<T> ? _mm256_cvtepi16_epi32(words) : _mm256_cvtepu16_epi32(words));
  }
}

template <class T, class V>
ELEMWISE_INLINE Vec<T> pack(V a, V b) {
  const __m256i x = __m256i(a), y = __m256i(b);
  return Vec<T>(sizeof(T) == 2 ? _mm256_packs_epi32(x, y) : _mm256_packs_epi16(x, y));
}

// One shuffle within segments, where widening would cross them and then need a shift.
ELEMWISE_INLINE F32 load_bfloat16(const void* from) {
  const U32 sources = U32{0, 1, 2, 3, 4, 5, 6, 7} * 0x02020000 + 0x01008080;
  return F32(
      _mm256_shuffle_epi8(_mm256_broadcastsi128_si256(load<__m128i>(from)), __m256i(sources)));
}

ELEMWISE_INLINE F64 to_float64(F32 x, int half) {
  return _mm256_cvtps_pd(half == 0 ? _mm256_castps256_ps128(x) : _mm256_extractf128_ps(x, 1));
}

ELEMWISE_INLINE F32 load_float16(const void* from) { return _mm256_cvtph_ps(load<__m128i>(from)); }

ELEMWISE_INLINE void store_float16(void* to, F32 x) {
  store(to, _mm256_cvtps_ph(x, _MM_FROUND_TO_NEAREST_INT));
}

ELEMWISE_INLINE U8 load_segments(const char* from, int64_t stride) {
  const __m256i low = _mm256_castsi128_si256(load<__m128i>(from));
  return U8(_mm256_inserti128_si256(low, load<__m128i>(from + stride), 1));
}

ELEMWISE_INLINE I32 round_to_int32(F32 x) { return I32(_mm256_cvtps_epi32(x)); }

ELEMWISE_INLINE I16 add_saturated(I16 a, I16 b) {
  return I16(_mm256_adds_epi16(__m256i(a), __m256i(b)));
}

ELEMWISE_INLINE U8 shuffle_bytes(U8 table, U8 index) {
  return U8(_mm256_shuffle_epi8(__m256i(table), __m256i(index)));
}

}  // namespace elemwise::avx2

#include "cpu/isa/x86.h"
