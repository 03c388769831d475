// Loading and storing a block: the few registers that one turn of a kernel's loop handles. The
// dtype of a view is a run-time branch, taken once per block, which keeps the number of kernels at
// ops times compute types.
#pragma once

#include "math/conversion.h"

namespace elemwise::ELEMWISE_TARGET {

using cpu::KernelArgs;
using cpu::View;

// Bool is computed as uint8.
template <class T>
using Register = Vec<std::conditional_t<kIsSame<T, bool>, uint8_t, T>>;

template <class V>
struct Block {
  static constexpr int kRegisters = sizeof(Lane<V>) >= 4 ? 4 : kLanes<V> < cpu::kMaxBlock ? 2 : 1;
  static constexpr int kElements = kRegisters * kLanes<V>;

  V part[kRegisters];

  template <class Make>
  static ELEMWISE_INLINE Block of(Make make) {
    Block block;
    ELEMWISE_UNROLL
    for (int i = 0; i < kRegisters; ++i) block.part[i] = make(i);
    return block;
  }
};

// Calls body(start) for blocks that cover [0, count), the last one moved back to fit.
template <class Body>
ELEMWISE_INLINE void for_each_block(int64_t count, int64_t block, Body body) {
  const int64_t last = count - block;
  for (int64_t start = 0;; start = last) {
    do {
      body(start);
      start += block;
    } while (start <= last);
    if (start == count) return;
  }
}

// Processors prefetch a stream of stores less eagerly than one of loads.
template <int kBytes>
ELEMWISE_INLINE void prefetch_output(const char* block) {
  constexpr uintptr_t kDistance = 1024;
  ELEMWISE_UNROLL
  for (int line = 0; line < kBytes; line += 64) {
    __builtin_prefetch(
        reinterpret_cast<char*>(reinterpret_cast<uintptr_t>(block) + kDistance + line), 1);
  }
}

// Keeps the instruction scheduler from reordering stores, which are slower out of address order.
ELEMWISE_INLINE void store_in_order(char* to, U8 bytes) {
  typedef U8 Unaligned __attribute__((aligned(1)));
  *reinterpret_cast<volatile Unaligned*>(to) = bytes;
}

ELEMWISE_INLINE F32 to_float32(I32 x) { return __builtin_convertvector(x, F32); }

// One element of a dtype that is not float32 but loads as it.
ELEMWISE_OUTLINE inline float load_one(const char* from, DType dtype) {
  if (dtype == DType::kBFloat16) return bit_cast<float>(uint32_t{load<uint16_t>(from)} << 16);
  if (dtype == DType::kFloat16) return from_float16<float>(load<uint16_t>(from));
  if (dtype == DType::kInt8) return load<int8_t>(from);
  return dtype == DType::kUInt8 ? load<uint8_t>(from) : *from != 0;
}

// Walks the rows of a kernel's input.
template <class T>
class Reader {
  using V = Register<T>;

 public:
  ELEMWISE_INLINE Reader(const View& view)
      : data_(view.data),
        row_stride_(view.row_stride),
        dtype_(view.dtype),
        repeated_(view.repeated) {
    if (repeated_) load_value();
  }

  ELEMWISE_INLINE void next_row() {
    data_ += row_stride_;
    if (repeated_ && row_stride_ != 0) load_value();
  }

  // `Assumed` is a form from map.h, and `input` this view's position.
  template <class Assumed>
  ELEMWISE_INLINE Block<V> read(int64_t start, size_t input) const {
    if (Assumed::repeated(input, ELEMWISE_UNLIKELY(repeated_))) {
      return Block<V>::of([&](int) ELEMWISE_LAMBDA { return value_; });
    }
    if constexpr (kIsSame<T, float>) {
      const DType dtype = Assumed::in(dtype_);
      if (ELEMWISE_UNLIKELY(dtype != DType::kFloat32)) return converted(start, dtype);
    }
    return each<Lane<V>>(start, [](auto* at) ELEMWISE_LAMBDA { return normalized(load<V>(at)); });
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

  template <class Stored, class Load>
  ELEMWISE_INLINE Block<V> each(int64_t start, Load load_part) const {
    const Stored* from = reinterpret_cast<const Stored*>(data_) + start;
    return Block<V>::of([&](int i) ELEMWISE_LAMBDA { return load_part(from + i * kLanes<V>); });
  }

  ELEMWISE_INLINE Block<V> converted(int64_t start, DType dtype) const {
    const auto integer = [](auto* at) ELEMWISE_LAMBDA { return to_float32(load_widened(at)); };
    if (dtype == DType::kBFloat16) {
      return each<uint16_t>(start,
                            [](auto* at) ELEMWISE_LAMBDA { return F32(load_widened(at) << 16); });
    }
    if (dtype == DType::kFloat16) {
      return each<uint16_t>(start, [](auto* at) ELEMWISE_LAMBDA { return load_float16(at); });
    }
    if (dtype == DType::kInt8) return each<int8_t>(start, integer);
    if (dtype == DType::kUInt8) return each<uint8_t>(start, integer);
    return each<uint8_t>(start, [](auto* at) ELEMWISE_LAMBDA {
      return to_float32(lesser(load_widened(at), splat<I32>(1)));
    });
  }

  const char* data_;
  int64_t row_stride_;
  DType dtype_;
  bool repeated_;
  V value_{};
};

ELEMWISE_INLINE void store_bfloat16(uint16_t* to, const Block<F32>& block) {
  const auto rounded = [&](int i)
                           ELEMWISE_LAMBDA { return I32(round_to_bfloat16(block.part[i])) >> 16; };
  store(to, narrow<int16_t>(rounded(0), rounded(1)));
  store(to + kLanes<I16>, narrow<int16_t>(rounded(2), rounded(3)));
}

template <class T, class V>
ELEMWISE_INLINE void store_values(char* row, DType dtype, int64_t start, const Block<V>& block) {
  if constexpr (kIsSame<T, float>) {
    if (ELEMWISE_UNLIKELY(dtype != DType::kFloat32)) {
      uint16_t* to = reinterpret_cast<uint16_t*>(row) + start;
      prefetch_output<sizeof block / 2>(reinterpret_cast<char*>(to));
      if (dtype == DType::kBFloat16) return store_bfloat16(to, block);
      ELEMWISE_UNROLL
      for (int i = 0; i < Block<V>::kRegisters; ++i)
        store_float16(to + i * kLanes<V>, block.part[i]);
      return;
    }
  }
  prefetch_output<sizeof block>(row + start * sizeof(T));
  ELEMWISE_UNROLL
  for (int i = 0; i < Block<V>::kRegisters; ++i) {
    V value = block.part[i];
    if constexpr (kIsSame<T, bool>) value = lesser(value, splat<V>(1));
    store_in_order(row + start * sizeof(T) + i * sizeof(V), U8(value));
  }
}

// Stores masks as bools. All bytes of a mask's lane are equal, so narrowing 16-bit lanes halves
// lanes of any width.
template <class Mask>
ELEMWISE_INLINE void store_masks(char* to, const Block<Mask>& block) {
  prefetch_output<Block<Mask>::kElements>(to);
  I8 parts[Block<Mask>::kRegisters];
  int count = Block<Mask>::kRegisters;
  ELEMWISE_UNROLL
  for (int i = 0; i < count; ++i) parts[i] = I8(block.part[i]);
  ELEMWISE_UNROLL
  for (int width = sizeof(Lane<Mask>); width > 1; width /= 2) {
    const int second = count > 1;
    count = (count + 1) / 2;
    ELEMWISE_UNROLL
    for (int i = 0; i < count; ++i) {
      parts[i] = narrow<int8_t>(I16(parts[2 * i]), I16(parts[2 * i + second]));
    }
  }
  constexpr int kElements = Block<Mask>::kElements;
  constexpr int kBytes = kElements < kVectorBytes ? kElements : kVectorBytes;
  ELEMWISE_UNROLL
  for (int i = 0; i < count; ++i) {
    const I8 bools = parts[i] & 1;
    memcpy(to + i * kBytes, &bools, kBytes);
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
