// A block: the few registers that one turn of a kernel's loop handles.
#pragma once

#include "math/conversion.h"

namespace elemwise::ELEMWISE_TARGET {

using cpu::KernelArgs;
using cpu::Matrix;
using cpu::View;

template <class T>
inline constexpr int64_t kSize = sizeof(T);

// Bool is computed as uint8.
template <class T>
using Register = Vec<std::conditional_t<kIsSame<T, bool>, uint8_t, T>>;

template <class T>
constexpr DType dtype_of() {
#define X(dtype, Native, ...) kIsSame<T, Native> ? DType::dtype:
  return ELEMWISE_NATIVE_DTYPES(X) DType{};
#undef X
}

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

// The lines may lie past the end of the operand.
template <int kBytes, bool kForWriting = false>
ELEMWISE_INLINE void prefetch_lines(const char* block, uintptr_t distance) {
  const uintptr_t ahead = reinterpret_cast<uintptr_t>(block) + distance;
  ELEMWISE_UNROLL
  for (int line = 0; line < kBytes; line += 64)
    __builtin_prefetch(reinterpret_cast<char*>(ahead + line), kForWriting);
}

enum class Repeats { kAny, kNone, kAllButFirst };

// What a loop may assume of its views. The branches of the general form are much of a cheap op's
// time, so the common forms get loops of their own. The dtypes are of the inputs that are not
// repeated and of the output; only float32 kernels look at them.
template <Repeats kRepeatsOfForm, DType kInOfForm = DType::kFloat32, DType kOutOfForm = kInOfForm>
struct Form {
  static constexpr bool kKnowsDTypes = true;
  static constexpr Repeats kRepeats = kRepeatsOfForm;
  static constexpr DType kIn = kInOfForm, kOut = kOutOfForm;
  // A block's registers then take turns to hold the even and the odd elements of one in memory, so
  // that no element has to move to another lane.
  static constexpr bool kIsInterleaved = kIn == DType::kBFloat16 && kOut == kIn;
};

struct AnyForm : Form<Repeats::kAny> {
  static constexpr bool kKnowsDTypes = false;
};

}  // namespace elemwise::ELEMWISE_TARGET
