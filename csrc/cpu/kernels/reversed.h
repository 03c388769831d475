// Reverses the lanes of a vector.
#pragma once

#include "cpu/kernels/block.h"

namespace elemwise::ELEMWISE_TARGET {

// Moves each lane to the position that differs from its own in some bits.
template <class V, int kBits>
struct Toggled {
  static constexpr Lane<Unsigned<V>> source(size_t lane) { return lane ^ kBits; }
};

// Narrow lanes can be moved quickly only within a 16-byte segment, so the segments follow.
template <class V>
ELEMWISE_INLINE V reversed(V x) {
  if constexpr (sizeof(Lane<V>) >= 4 || sizeof(V) == 16) {
    return shuffle<Toggled<V, kLanes<V> - 1>>(x, x);
  } else {
    using Words = With<V, uint64_t>;
    const Words within = Words(shuffle<Toggled<V, 16 / sizeof(Lane<V>) - 1>>(x, x));
    return V(shuffle<Toggled<Words, kLanes<Words> - 2>>(within, within));
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
