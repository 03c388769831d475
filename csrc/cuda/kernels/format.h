// Between raw chunks and values. A kernel is compiled for the sizes of its operands' elements, or
// for any size; the dtype within a size is a branch that a whole grid takes alike.
#pragma once

#include "cuda/kernels/chunk.h"
#include "math/conversion.h"

namespace elemwise::cuda {

inline constexpr int kAnySize = 0;

// Bool is computed as uint8.
template <class T>
using Computed = Conditional<kIsSame<T, bool>, uint8_t, T>;

template <class T, int kCount>
struct Values {
  Computed<T> at[kCount];

  ELEMWISE_INLINE auto operator[](int i) const { return at[i]; }

  template <class Make>
  static ELEMWISE_INLINE Values of(Make make) {
    Values values;
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) values.at[i] = make(i);
    return values;
  }
};

ELEMWISE_INLINE float widen_float16(uint16_t bits) {
#ifdef __CUDA_ARCH__
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
#else
  return from_float16<float>(bits);
#endif
}

ELEMWISE_INLINE float widen_bfloat16(uint16_t bits) {
  return bit_cast<float>(uint32_t{bits} << 16);
}

ELEMWISE_INLINE uint16_t narrow_float16(float x) {
#ifdef __CUDA_ARCH__
  uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return uint16_t(round_to_float16(x));
#endif
}

ELEMWISE_INLINE uint16_t narrow_bfloat16(float x) {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
  uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
#else
  return uint16_t(round_to_bfloat16(x) >> 16);
#endif
}

// The first `kCount` elements of a chunk of `dtype`, converted to T.
template <class T, int kCount, int kSize, int kHeld>
ELEMWISE_INLINE Values<T, kCount> decode(const Chunk<kSize, kHeld>& chunk, DType dtype) {
  const auto as = [&](auto value_of) {
    return Values<T, kCount>::of([&](int i) { return convert<T>(value_of(chunk.get(i))); });
  };
  using Bits = Raw<kSize>;
  if constexpr (kSize == 1) {
    if (dtype == DType::kUInt8) return as([](Bits x) { return x; });
    if (dtype == DType::kBool) return as([](Bits x) { return x != 0; });
  } else if constexpr (kSize == 2) {
    if (dtype == DType::kBFloat16) return as([](Bits x) { return widen_bfloat16(x); });
    if (dtype == DType::kFloat16) return as([](Bits x) { return widen_float16(x); });
  } else if constexpr (kSize == 4) {
    if (dtype == DType::kFloat32) return as([](Bits x) { return bit_cast<float>(x); });
  } else {
    if (dtype == DType::kFloat64) return as([](Bits x) { return bit_cast<double>(x); });
  }
  return as([](Bits x) { return Signed<Bits>(x); });
}

// `values` are in the compute type of `dtype`, or are integers that it holds.
template <int kSize, class T, int kCount>
ELEMWISE_INLINE Chunk<kSize, kCount> encode(const Values<T, kCount>& values, DType dtype) {
  const auto from = [&](auto bits_of) {
    Chunk<kSize, kCount> chunk{};
    ELEMWISE_UNROLLED
    for (int i = 0; i < kCount; ++i) chunk.set(i, Raw<kSize>(bits_of(values[i])));
    return chunk;
  };
  if constexpr (kIsSame<T, float> && kSize == 2) {
    if (dtype == DType::kFloat16) return from([](float x) { return narrow_float16(x); });
    return from([](float x) { return narrow_bfloat16(x); });
  } else if constexpr (kIsSame<T, bool>) {
    return from([](uint8_t x) { return x != 0; });
  } else {
    return from([](T x) { return to_bits(x); });
  }
}

template <int kValue>
struct Int {
  static constexpr int value = kValue;
};

// Calls function(Int<size>) for the size of `dtype`, which is `kSize` unless that is kAnySize.
template <int kSize, class Function>
ELEMWISE_INLINE auto with_size(DType dtype, Function function) {
  if constexpr (kSize != kAnySize) {
    return function(Int<kSize>());
  } else {
    const int size = size_of(dtype);
    if (size == 4) return function(Int<4>());
    if (size == 2) return function(Int<2>());
    return size == 1 ? function(Int<1>()) : function(Int<8>());
  }
}

template <class T, class Index>
ELEMWISE_INLINE T constant_of(const GridOperand<Index>& operand) {
  return bit_cast<T>(Raw<sizeof(T)>(operand.constant));
}

template <class T>
ELEMWISE_INLINE T load_one(const char* at, DType dtype) {
  return with_size<kAnySize>(dtype, [&](auto size) {
    Chunk<decltype(size)::value, 4> chunk{};
    chunk.set(0, load_raw<decltype(size)::value>(at));
    return decode<T, 1>(chunk, dtype)[0];
  });
}

// Zero points and diagonals are integers, which spares their kernels the code for floats.
template <int kSize>
ELEMWISE_INLINE int64_t integer_of(Raw<kSize> bits, DType dtype) {
  return kSize == 1 && dtype == DType::kUInt8 ? int64_t(bits) : int64_t(Signed<Raw<kSize>>(bits));
}

ELEMWISE_INLINE int64_t load_integer(const char* at, DType dtype) {
  return with_size<kAnySize>(dtype, [&](auto size) {
    return integer_of<decltype(size)::value>(load_raw<decltype(size)::value>(at), dtype);
  });
}

// Four elements of any size, in the first words. Only the loads branch on the size: a whole
// load_chunk for each size would multiply the time that a kernel takes to compile.
template <class Index>
ELEMWISE_INLINE Chunk<8, 4> load_any_chunk(const Site<Index>& site,
                                           const GridOperand<Index>& operand) {
  using Result = Chunk<8, 4>;
  const auto from_aligned = [&](const char* at) {
    return with_size<kAnySize>(operand.dtype, [&](auto size) {
      return Result::from_words(Chunk<decltype(size)::value, 4>::from_aligned(at));
    });
  };
  const int bytes = size_of(operand.dtype);
  if (operand.access == Access::kVector && site.count == 4)
    return from_aligned(address(site, operand, bytes));
  if (operand.access == Access::kConstant || site.count == 0) return {};
  if (operand.access == Access::kStaged) return from_aligned(staged_address(site, bytes));

  const auto offsets = Cursor<Index>(site, operand).next();
  return with_size<kAnySize>(operand.dtype, [&](auto size) {
    return Result::from_words(gather<decltype(size)::value>(operand.data, offsets, site.count));
  });
}

// An operand's chunk while its load is in flight: nothing waits for it until values() is called.
template <int kSize, int kCount>
struct Fetched {
  Chunk<kSize == kAnySize ? 8 : kSize, kCount> held;

  template <class Index>
  static ELEMWISE_INLINE Fetched at(const Site<Index>& site, const GridOperand<Index>& operand) {
    if constexpr (kSize == kAnySize) {
      return {load_any_chunk(site, operand)};
    } else {
      return {load_chunk<kSize, kCount>(site, operand)};
    }
  }

  template <class T, class Index>
  ELEMWISE_INLINE Values<T, kCount> values(const GridOperand<Index>& operand) const {
    if (operand.access == Access::kConstant) {
      const auto constant = constant_of<Computed<T>>(operand);
      return Values<T, kCount>::of([&](int) { return constant; });
    }
    return with_size<kSize>(operand.dtype, [&](auto size) {
      return decode<T, kCount>(Chunk<decltype(size)::value, kCount>::from_words(held),
                               operand.dtype);
    });
  }
};

// Stores values that are in the compute type of the output's dtype.
template <int kSize, class T, int kCount, class Index>
ELEMWISE_INLINE void store_values(const Site<Index>& site, const GridOperand<Index>& out,
                                  const Values<T, kCount>& values) {
  if constexpr (kSize != kAnySize) {
    store_chunk(site, out, encode<kSize>(values, out.dtype));
  } else if (kIsSame<T, float> && is_half(out.dtype)) {
    store_values<kIsSame<T, float> ? 2 : int(sizeof(T))>(site, out, values);
  } else {
    store_values<sizeof(T)>(site, out, values);
  }
}

}  // namespace elemwise::cuda
