// The compiler's vector types, one register wide: g++ scalarizes much of anything wider.
//
// Each instruction set adds, besides overloads of the primitives in math/lanes.h:
//   any(mask)                 on x86 it is marked unlikely, or vectors are spilled for rare calls
//   load_widened(p)           int32 lanes from int8, uint8, int16 or uint16 elements
//   narrow<T>(a, b)           the lanes of a, then b, saturated to T: signed and half as wide
//   load_bfloat16, load_float16, store_float16
//   to_float64(x, half)       the lower or upper half of the lanes
//   load_segments(p, stride)  16 bytes from each of p, p + stride, ...
//   round_to_int8(x, z, b)    four vectors rounded to even (NaN to 0), plus z and b, saturated
//   ByteTable                 made from 256 entries, and called on a vector of indices
#pragma once

#include "math/lanes.h"

namespace elemwise::ELEMWISE_TARGET {

inline constexpr int kVectorBytes = ELEMWISE_VECTOR_BYTES;

template <class T, int kBytes>
struct VectorOf {
  typedef T type __attribute__((vector_size(kBytes)));
};
template <class T, int kBytes = kVectorBytes>
using Vec = typename VectorOf<T, kBytes>::type;

template <class V>
struct LaneTraits<V, std::void_t<decltype(V{}[0])>> {
  using Lane = std::decay_t<decltype(V{}[0])>;
  template <class T>
  using With = Vec<T, sizeof(V)>;
};

using F32 = Vec<float>;
using F64 = Vec<double>;
using I8 = Vec<int8_t>;
using U8 = Vec<uint8_t>;
using I16 = Vec<int16_t>;
using I32 = Vec<int32_t>;
using U32 = Vec<uint32_t>;

// While the upper halves of x86's wide registers are in use, SSE code such as MKL's can run at a
// sixth of its speed. The compiler does not clear them after a call that passes vectors.
inline void clear_upper_halves() {
#if defined(__x86_64__) && ELEMWISE_VECTOR_BYTES > 16
  __builtin_ia32_vzeroupper();
#endif
}

template <class V>
ELEMWISE_INLINE V load(const void* from) {
  V value;
  memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
ELEMWISE_INLINE void store(void* to, V value) {
  memcpy(to, &value, sizeof value);
}

template <class V, size_t... kLane>
ELEMWISE_INLINE V lane_numbers(std::index_sequence<kLane...>) {
  return V{kLane...};
}

template <class V>
ELEMWISE_INLINE V lane_numbers() {
  return lane_numbers<V>(std::make_index_sequence<kLanes<V>>());
}

// Lane i of the result is lane Pattern::source(i) of a followed by b.
template <class Pattern, class V, size_t... kLane>
ELEMWISE_INLINE V shuffle(V a, V b, std::index_sequence<kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source(kLane)...);
#else
  return __builtin_shuffle(a, b, Unsigned<V>{Pattern::source(kLane)...});
#endif
}

template <class Pattern, class V>
ELEMWISE_INLINE V shuffle(V a, V b) {
  return shuffle<Pattern>(a, b, std::make_index_sequence<kLanes<V>>());
}

// Lane i of the result is lane indices[i] of the table, modulo the number of lanes.
template <class V, class Indices>
ELEMWISE_INLINE V permute(V table, Indices indices) {
#ifdef __clang__
  return __builtin_shufflevector(table, indices);
#else
  return __builtin_shuffle(table, indices);
#endif
}

}  // namespace elemwise::ELEMWISE_TARGET
