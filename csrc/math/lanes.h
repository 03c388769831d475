// What a formula may assume of its argument type V: a number, a compiler vector of numbers, or a
// vector that records what is done to it. This file has the primitives for numbers. cpu/isa/*.h and
// cpu/jit/recorded.h overload them for the other two.
#pragma once

// Each instruction set compiles the formulas in a namespace of its own, so that the linker cannot
// hand one set's copy of an inline function to another.
#ifndef ELEMWISE_TARGET
#define ELEMWISE_TARGET scalar
#endif

#include "math/portability.h"

namespace elemwise::ELEMWISE_TARGET {

template <class A, class B>
inline constexpr bool kIsSame = false;
template <class A>
inline constexpr bool kIsSame<A, A> = true;

// std::conditional_t, which NVRTC lacks.
template <bool kCondition, class IfTrue, class IfFalse>
struct Choice {
  using Type = IfTrue;
};
template <class IfTrue, class IfFalse>
struct Choice<false, IfTrue, IfFalse> {
  using Type = IfFalse;
};
template <bool kCondition, class IfTrue, class IfFalse>
using Conditional = typename Choice<kCondition, IfTrue, IfFalse>::Type;

template <int kBytes>
struct Integers;
template <>
struct Integers<1> {
  using Signed = int8_t;
  using Unsigned = uint8_t;
};
template <>
struct Integers<2> {
  using Signed = int16_t;
  using Unsigned = uint16_t;
};
template <>
struct Integers<4> {
  using Signed = int32_t;
  using Unsigned = uint32_t;
};
template <>
struct Integers<8> {
  using Signed = int64_t;
  using Unsigned = uint64_t;
};

// Specialised for vectors in cpu/isa/vector.h.
template <class V, class = void>
struct LaneTraits {
  using Lane = V;
  template <class T>
  using With = T;
};

template <class V>
using Lane = typename LaneTraits<V>::Lane;
// A register like V that holds lanes of type T.
template <class V, class T>
using With = typename LaneTraits<V>::template With<T>;
template <class V>
using Signed = With<V, typename Integers<sizeof(Lane<V>)>::Signed>;
template <class V>
using Unsigned = With<V, typename Integers<sizeof(Lane<V>)>::Unsigned>;

template <class V>
inline constexpr int kLanes = sizeof(V) / sizeof(Lane<V>);
template <class V>
inline constexpr bool kIsFloat32 = kIsSame<Lane<V>, float>;
template <class V>
inline constexpr bool kIsFloat = kIsFloat32<V> || kIsSame<Lane<V>, double>;
template <class V>
inline constexpr bool kIsSigned = Lane<V>(-1) < Lane<V>(0);

template <class To, class From>
ELEMWISE_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof to);
  return to;
}

// Subtracting zero broadcasts and, unlike adding it, keeps -0.
template <class V, class T>
ELEMWISE_INLINE V splat(T value) {
  const auto lane = static_cast<Lane<V>>(value);
  return static_cast<V>(lane - V{});
}

// Replaces the lanes of `result` that `mask` selects by a scalar function of the same lanes of
// `args`: the way out for inputs too rare to deserve vector code.
template <class V, class Mask, class Function, class... Args>
ELEMWISE_INLINE V patch_lanes(V result, Mask mask, Function function, Args... args) {
  if constexpr (kLanes<V> == 1) {
    return mask ? function(args...) : result;
  } else {
    for (int i = 0; i < kLanes<V>; ++i) {
      if (mask[i]) result[i] = function(args[i]...);
    }
    return result;
  }
}

ELEMWISE_INLINE bool any(bool mask) { return mask; }

// Formulas choose with this, since the type that records them cannot overload `?:`.
template <class Mask, class V>
ELEMWISE_INLINE V select(Mask mask, V if_true, V if_false) {
  return mask ? if_true : if_false;
}

// `lesser` and `greater` return `b` on a tie and when either is NaN, as x86 does.
template <class V>
ELEMWISE_INLINE V lesser(V a, V b) {
  return select(a < b, a, b);
}
template <class V>
ELEMWISE_INLINE V greater(V a, V b) {
  return select(a > b, a, b);
}

ELEMWISE_INLINE float fma(float a, float b, float c) { return ::fmaf(a, b, c); }
ELEMWISE_INLINE double fma(double a, double b, double c) { return ::fma(a, b, c); }
ELEMWISE_INLINE float sqrt(float x) { return ::sqrtf(x); }
ELEMWISE_INLINE double sqrt(double x) { return ::sqrt(x); }
ELEMWISE_INLINE float floor(float x) { return ::floorf(x); }
ELEMWISE_INLINE double floor(double x) { return ::floor(x); }
ELEMWISE_INLINE float ceil(float x) { return ::ceilf(x); }
ELEMWISE_INLINE double ceil(double x) { return ::ceil(x); }
ELEMWISE_INLINE float round_even(float x) { return ::rintf(x); }
ELEMWISE_INLINE double round_even(double x) { return ::rint(x); }

}  // namespace elemwise::ELEMWISE_TARGET
