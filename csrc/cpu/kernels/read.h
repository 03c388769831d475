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

// Walks the rows of a kernel's input.
template <class T>
class Reader {
  using V = Register<T>;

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
  template <class Assumed, size_t kInput>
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
      const char* const at = data_ + start * sizeof(T);
      return Block<V>::of([&](int i)
                              ELEMWISE_LAMBDA { return normalized(load<V>(at + i * sizeof(V))); });
    }
  }

 private:
  ELEMWISE_INLINE void load_value() {
    const bool converts = kIsSame<T, float> && ELEMWISE_UNLIKELY(dtype_ != DType::kFloat32);
    value_ =
        normalized(converts ? splat<V>(load_one(data_, dtype_)) : splat<V>(load<Lane<V>>(data_)));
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
    return Block<V>::of([&](int i) ELEMWISE_LAMBDA { return load_as_float32<kDType>(at, i); });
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
