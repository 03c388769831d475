// Loading blocks. The dtype of a view is a run-time branch, taken once per block, which keeps the
// number of kernels at ops times compute types.
#pragma once

#include "cpu/kernels/block.h"

namespace elemwise::ELEMWISE_TARGET {

ELEMWISE_INLINE F32 to_float32(I32 x) { return __builtin_convertvector(x, F32); }

// One element of a dtype that is not float32 but loads as it.
ELEMWISE_OUTLINE inline float load_one(const char* from, DType dtype) {
  if (dtype == DType::kBFloat16) return bit_cast<float>(uint32_t{load<uint16_t>(from)} << 16);
  if (dtype == DType::kFloat16) return from_float16<float>(load<uint16_t>(from));
  if (dtype == DType::kInt8) return load<int8_t>(from);
  return dtype == DType::kUInt8 ? load<uint8_t>(from) : *from != 0;
}

// Register `part` of a row that starts at `from`.
template <DType kDType>
ELEMWISE_INLINE F32 load_as_float32(const char* from, int part) {
  from += part * kLanes<F32> * size_of(kDType);
  if constexpr (kDType == DType::kFloat32) {
    return load<F32>(from);
  } else if constexpr (kDType == DType::kFloat16) {
    return load_float16(from);
  } else if constexpr (kDType == DType::kBFloat16) {
    return load_bfloat16(from);
  } else if constexpr (kDType == DType::kInt8) {
    return to_float32(load_widened(reinterpret_cast<const int8_t*>(from)));
  } else {
    const I32 bytes = load_widened(reinterpret_cast<const uint8_t*>(from));
    return to_float32(kDType == DType::kBool ? lesser(bytes, splat<I32>(1)) : bytes);
  }
}

// A register of elements that are half as wide in memory.
template <class V, class Narrow>
ELEMWISE_INLINE V load_from_narrower(const char* from) {
  return __builtin_convertvector(load<Vec<Narrow, kVectorBytes / 2>>(from), V);
}

// A register of bools, as 0 and 1.
template <class V>
ELEMWISE_INLINE V load_bools(const char* from) {
  using Bits = Unsigned<V>;
  Bits bytes;
  if constexpr (sizeof(Lane<V>) == 1) {
    bytes = load<Bits>(from);
  } else if constexpr (sizeof(Lane<V>) == 2) {
    bytes = load_from_narrower<Bits, uint8_t>(from);
  } else if constexpr (sizeof(Lane<V>) == 4) {
    bytes = Bits(load_widened(reinterpret_cast<const uint8_t*>(from)));
  } else {
    const auto all = load<typename Integers<kLanes<V>>::Unsigned>(from);
    bytes = splat<Bits>(all) & splat<Bits>(0xff) << 8 * lane_numbers<Bits>();
  }
  return V(Bits(bytes != 0) & Bits(splat<V>(1)));
}

// Walks the rows of an input of the kernel of `kOp`.
template <class T, Op kOp, class Assumed>
class Reader {
  using V = Register<T>;
  using Narrow = Conditional<kIsFloat<V>, float, int32_t>;
  static constexpr bool kLoadsBools = cpu::loads(kOp, DType::kBool, dtype_of<T>()),
                        kLoadsNarrow = cpu::loads(kOp, dtype_of<Narrow>(), dtype_of<T>());

 public:
  ELEMWISE_INLINE Reader(const View& view)
      : data_(view.data),
        row_stride_(view.row_stride),
        element_size_(size_of(view.dtype)),
        dtype_(view.dtype),
        repeated_(view.repeated) {
    if (repeated_) load_value();
  }

  ELEMWISE_INLINE void next_row() {
    data_ += row_stride_;
    if (repeated_ && row_stride_ != 0) load_value();
  }

  // A costly formula fills the processor's window, which so never reaches the next block's loads.
  ELEMWISE_INLINE void prefetch(int64_t start) const {
    if (!repeated_) prefetch_lines<sizeof(Block<V>)>(data_ + start * element_size_, 2048);
  }

  // Cases are ruled out by `if constexpr`: inlining them for the optimizer to remove would double
  // the time that a build takes.
  template <size_t kInput>
  ELEMWISE_INLINE Block<V> read(int64_t start) const {
    if constexpr (Assumed::kRepeats == Repeats::kAny) {
      if (ELEMWISE_UNLIKELY(repeated_)) return repeated();
    }
    if constexpr (Assumed::kRepeats == Repeats::kAllButFirst && kInput > 0) {
      return repeated();
    } else if constexpr (kIsSame<T, float>) {
      if constexpr (!Assumed::kKnowsDTypes) {
        if (ELEMWISE_UNLIKELY(dtype_ != DType::kFloat32)) return converted(start);
      }
      return from<Assumed::kIn>(start);
    } else {
      if constexpr (kLoadsBools && !Assumed::kKnowsDTypes) {
        if (dtype_ == DType::kBool)
          return each(start, 1, [&](const char* at) ELEMWISE_LAMBDA { return load_bools<V>(at); });
      }
      if constexpr (kLoadsNarrow && !Assumed::kKnowsDTypes) {
        if (dtype_ == dtype_of<Narrow>())
          return each(start, sizeof(Narrow), [&](const char* at) ELEMWISE_LAMBDA {
            return load_from_narrower<V, Narrow>(at);
          });
      }
      return each(start, sizeof(T),
                  [&](const char* at) ELEMWISE_LAMBDA { return normalized(load<V>(at)); });
    }
  }

 private:
  ELEMWISE_INLINE void load_value() {
    Lane<V> value;
    if constexpr (kIsSame<T, float>) {
      value = ELEMWISE_UNLIKELY(dtype_ != DType::kFloat32) ? load_one(data_, dtype_)
                                                           : load<float>(data_);
      if (Assumed::kIsInterleaved && value != value) value = not_a_number<float>();  // a quiet one
    } else if (kLoadsBools && dtype_ == DType::kBool) {
      value = *data_ != 0;
    } else if (kLoadsNarrow && dtype_ == dtype_of<Narrow>()) {
      value = load<Narrow>(data_);
    } else {
      value = load<Lane<V>>(data_);
    }
    value_ = normalized(splat<V>(value));
  }

  template <class Load>
  ELEMWISE_INLINE Block<V> each(int64_t start, int size, Load one) const {
    const char* const at = data_ + start * size;
    return Block<V>::of([&](int i) ELEMWISE_LAMBDA { return one(at + i * kLanes<V> * size); });
  }

  // A bool tensor that views other data can hold any byte.
  static ELEMWISE_INLINE V normalized(V x) {
    if constexpr (kIsSame<T, bool>) x = lesser(x, splat<V>(1));
    return x;
  }

  ELEMWISE_INLINE Block<V> repeated() const {
    return Block<V>::of([&](int) ELEMWISE_LAMBDA { return value_; });
  }

  template <DType kDType>
  ELEMWISE_INLINE Block<V> from(int64_t start) const {
    const char* const at = data_ + start * size_of(kDType);
    return Block<V>::of([&](int i) ELEMWISE_LAMBDA {
      if constexpr (Assumed::kIsInterleaved) {
        const U32 pairs = load<U32>(at + i / 2 * sizeof(U32));
        return F32(i % 2 == 0 ? pairs << 16 : pairs & 0xffff0000);
      } else {
        return load_as_float32<kDType>(at, i);
      }
    });
  }

  ELEMWISE_INLINE Block<V> converted(int64_t start) const {
    if (dtype_ == DType::kBFloat16) return from<DType::kBFloat16>(start);
    if (dtype_ == DType::kFloat16) return from<DType::kFloat16>(start);
    if (dtype_ == DType::kInt8) return from<DType::kInt8>(start);
    return dtype_ == DType::kUInt8 ? from<DType::kUInt8>(start) : from<DType::kBool>(start);
  }

  const char* data_;
  int64_t row_stride_, element_size_;
  DType dtype_;
  bool repeated_;
  V value_{};
};

}  // namespace elemwise::ELEMWISE_TARGET
