// The ways in which a product's kernels read one vector of stored bytes as `kCount` of floats.
#pragma once

#include "cpu/product_kernels.h"
#include "math/conversion.h"
#include "math/minifloats.h"

namespace elemwise::ELEMWISE_TARGET::products {

inline constexpr int kWidth = kLanes<F32>;

#if ELEMWISE_VECTOR_BYTES == 64 || defined(__aarch64__)
inline constexpr int kRegisters = 32;
#else
inline constexpr int kRegisters = 16;
#endif

// Products need not have the same bits everywhere, so a set without an FMA does not emulate one.
ELEMWISE_INLINE F32 mul_add(F32 a, F32 b, F32 c) {
#ifdef ELEMWISE_LANEWISE
  return a * b + c;
#else
  return fma(a, b, c);
#endif
}

// Keeps x86's compilers from loading a vector anew for each instruction that reads it.
ELEMWISE_INLINE F32 in_register(F32 x) {
#ifdef __x86_64__
  asm("" : "+v"(x));
#endif
  return x;
}

template <int kFirst>
struct EverySecond {
  static constexpr uint32_t source(size_t lane) { return 2 * lane + kFirst; }
};

// Loads fewer bytes than a vector has, and takes the others from `rest`.
ELEMWISE_INLINE U8 load_first(const char* from, int64_t bytes, U8 rest) {
#if ELEMWISE_VECTOR_BYTES == 64
  return U8(_mm512_mask_loadu_epi8(__m512i(rest), (uint64_t{1} << bytes) - 1, from));
#else
  memcpy(&rest, from, bytes);
  return rest;
#endif
}

ELEMWISE_INLINE F32 to_floats(I32 x) { return __builtin_convertvector(x, F32); }

// The part of a reader that only knows where its bytes lie.
template <int kVectors>
struct InOrder {
  static constexpr int kCount = kVectors;

  const char* from = nullptr;

  ELEMWISE_INLINE void start(const char* bytes) { from = bytes; }
  ELEMWISE_INLINE const char* part(int i) const { return from + i * (kVectorBytes / kCount); }
};

template <DType kDType>
struct Floats : InOrder<4 / size_of(kDType)> {
  ELEMWISE_INLINE F32 operator[](int i) const {
    if constexpr (kDType == DType::kFloat32) return load<F32>(this->from);
    return kDType == DType::kFloat16 ? load_float16(this->part(i)) : load_bfloat16(this->part(i));
  }
};

// Float32, with the precision of a half.
template <DType kDType>
struct Rounded : InOrder<1> {
  ELEMWISE_INLINE F32 operator[](int) const {
    if constexpr (kDType == DType::kBFloat16) return nearest_bfloat16(load<F32>(from));
    uint16_t halves[kWidth];
    store_float16(halves, load<F32>(from));
    return load_float16(halves);
  }
};

template <class T>
struct Whole : InOrder<4 / sizeof(T)> {
  ELEMWISE_INLINE F32 operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return to_floats(load<I32>(this->from));
    } else {
      return to_floats(load_widened(reinterpret_cast<const T*>(this->part(i))));
    }
  }
};

struct E8M0 : Whole<uint8_t> {
  ELEMWISE_INLINE F32 operator[](int i) const { return decode_e8m0(Whole::operator[](i)); }
};

// The codes become those of float16, which the processor converts. See cpu::kE4M3Factor.
template <DType kDType>
struct Float8 {
  static constexpr int kCount = 4;

  Vec<uint16_t> halves[2];

  ELEMWISE_INLINE void start(const char* bytes) {
    ELEMWISE_UNROLL
    for (int i = 0; i < 2; ++i) {
      const auto codes = Vec<uint16_t>(widened(bytes + i * (kVectorBytes / 2)));
      if constexpr (kDType == DType::kE5M2) {
        halves[i] = codes << 8;
      } else {
        // The top bit of the exponent is set only by the carry out of NaN's code.
        const auto moved = codes << 7 & 0xbfff;
        halves[i] = moved | ((moved + 0x80) & 0x4000);
      }
    }
  }

  ELEMWISE_INLINE F32 operator[](int i) const {
    return load_float16(reinterpret_cast<const char*>(halves) + i * (kVectorBytes / 2));
  }

  static ELEMWISE_INLINE I16 widened(const char* bytes) {
#if ELEMWISE_VECTOR_BYTES == 64
    return I16(_mm512_cvtepi8_epi16(load<__m256i>(bytes)));
#elif ELEMWISE_VECTOR_BYTES == 32
    return I16(_mm256_cvtepi8_epi16(load<__m128i>(bytes)));
#else
    return __builtin_convertvector(load<Vec<int8_t, 8>>(bytes), I16);
#endif
  }
};

// Looks codes of 4 bits up, and gives them in lane order.
struct Nibbles {
  static constexpr int kCount = cpu::kNibblesInALane;

#if ELEMWISE_VECTOR_BYTES == 64
  F32 table;
  U32 codes;

  ELEMWISE_INLINE void set_levels(const int8_t* levels) { table = to_floats(load_widened(levels)); }
  ELEMWISE_INLINE void start(const char* bytes) { codes = load<U32>(bytes); }
  // The look-up reads only the lowest 4 bits of each lane.
  ELEMWISE_INLINE F32 operator[](int i) const { return permute(table, codes >> 4 * i); }
#else
  U8 table;
  U32 levels[2];  // bytes, of the low halves and of the high ones

  ELEMWISE_INLINE void set_levels(const int8_t* given) {
    table = load_segments(reinterpret_cast<const char*>(given), 0);
  }

  ELEMWISE_INLINE void start(const char* bytes) {
    ELEMWISE_UNROLL
    for (int half = 0; half < 2; ++half) {
      const U8 codes = U8(load<U32>(bytes) >> 4 * half) & 15;
#if ELEMWISE_VECTOR_BYTES == 32
      levels[half] = U32(shuffle_bytes(table, codes));
#else
      levels[half] = U32(permute(table, codes));
#endif
    }
  }

  ELEMWISE_INLINE F32 operator[](int i) const {
    return to_floats(I32(levels[i % 2] << (24 - i / 2 * 8)) >> 24);
  }
#endif
};

template <class Levels>
void widen_as(const char* from, int64_t stride, int64_t count, float factor, float* to) {
  constexpr int kSize = 4 / Levels::kCount, kStep = kVectorBytes / kSize;
  const U8 padding = splat<U8>(0x3f);  // in E8M0, zeros would be slow subnormals
  for (int64_t done = 0; done < count; done += kStep) {
    const char* bytes = from + done * stride;
    const int64_t left = lesser<int64_t>(count - done, kStep);
    char gathered[kVectorBytes];
    if (stride == 0) {
      using Element = typename Integers<kSize>::Unsigned;
      store(gathered, splat<Vec<Element>>(load<Element>(bytes)));
      bytes = gathered;
    } else if (stride != kSize) {
      store(gathered, padding);
      for (int i = 0; i < left; ++i) memcpy(gathered + i * kSize, bytes + i * stride, kSize);
      bytes = gathered;
    } else if (left < kStep) {
      store(gathered, load_first(bytes, left * kSize, padding));
      bytes = gathered;
    }
    Levels levels;
    levels.start(bytes);
    ELEMWISE_UNROLL
    for (int i = 0; i < Levels::kCount; ++i) {
      const F32 found =
          kIsSame<Levels, Float8<DType::kE4M3>> ? levels[i] * cpu::kE4M3Factor : levels[i];
      store(to + done + i * kWidth, found * factor);
    }
  }
}

inline void widen(const char* from, DType dtype, int64_t stride, int64_t count, float factor,
                  float* to) {
  const auto convert = dtype == DType::kFloat32    ? widen_as<Floats<DType::kFloat32>>
                       : dtype == DType::kBFloat16 ? widen_as<Floats<DType::kBFloat16>>
                       : dtype == DType::kFloat16  ? widen_as<Floats<DType::kFloat16>>
                       : dtype == DType::kE4M3     ? widen_as<Float8<DType::kE4M3>>
                       : dtype == DType::kE5M2     ? widen_as<Float8<DType::kE5M2>>
                       : dtype == DType::kE8M0     ? widen_as<E8M0>
                       : dtype == DType::kInt8     ? widen_as<Whole<int8_t>>
                       : dtype == DType::kUInt8    ? widen_as<Whole<uint8_t>>
                                                   : widen_as<Whole<int32_t>>;
  convert(from, stride, count, factor, to);
}

inline void scale_blocks(const float* levels, int64_t count, int64_t first_length, int64_t length,
                         const float* zero_points, const float* scales, float* to) {
  for (int64_t i = 0; length == 1 && i < count; i += kWidth)
    store(to + i, (load<F32>(levels + i) - load<F32>(zero_points + i)) * load<F32>(scales + i));
  // Each block overwrites what the one before has written past its end.
  for (int64_t begin = 0, end = first_length; length > 1 && begin < count;
       begin = end, end += length) {
    const float zero_point = *zero_points++, scale = *scales++;
    for (int64_t i = begin; i < lesser(end, count); i += kWidth)
      store(to + i, (load<F32>(levels + i) - zero_point) * scale);
  }
}

template <DType kDType>
void narrow_to(const float* from, int64_t count, char* to, int64_t stride) {
  constexpr int kSize = size_of(kDType);
  for (int64_t done = 0; done < count; done += kWidth) {
    const F32 values = load<F32>(from + done);
    char bytes[kWidth * kSize];
    if constexpr (kDType == DType::kFloat32) {
      store(bytes, values);
    } else if constexpr (kDType == DType::kFloat16) {
      store_float16(bytes, values);
    } else {
      using Halves = Vec<uint16_t, kVectorBytes / 2>;
      store(bytes, __builtin_convertvector(round_to_bfloat16(values) >> 16, Halves));
    }
    if (stride == kSize && done + kWidth <= count) {
      memcpy(to + done * kSize, bytes, sizeof bytes);
      continue;
    }
    for (int i = 0; i < lesser<int64_t>(count - done, kWidth); ++i)
      memcpy(to + (done + i) * stride, bytes + i * kSize, kSize);
  }
}

inline void narrow(const float* from, int64_t count, char* to, DType dtype, int64_t stride) {
  const auto convert = dtype == DType::kFloat32   ? narrow_to<DType::kFloat32>
                       : dtype == DType::kFloat16 ? narrow_to<DType::kFloat16>
                                                  : narrow_to<DType::kBFloat16>;
  convert(from, count, to, stride);
}

}  // namespace elemwise::ELEMWISE_TARGET::products
