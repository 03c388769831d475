// What the bodies that map bytes through a table have in common. Each thread of a block works out
// one entry, in the body's own prepare().
#pragma once

#include "cuda/kernels/chunk.h"

namespace elemwise::cuda {

// Operand 0 is the output, and operand 1 the input.
struct Lookup {
  static constexpr int kTableBytes = kThreads, kStagedSize = 1, kElements = 16, kUnroll = 4;
  static_assert(kThreads == 256);

  using Fetch = Chunk<1, kElements>;

  template <class Index>
  static ELEMWISE_INLINE Fetch fetch(const Site<Index>& site, const GridOperand<Index>* operands) {
    return load_chunk<1, kElements>(site, operands[1]);
  }

  template <class Index>
  static ELEMWISE_INLINE void finish(const Site<Index>& site, const GridOperand<Index>* operands,
                                     const Fetch& fetched, const char* table) {
    Fetch result{};
    ELEMWISE_UNROLLED
    for (int i = 0; i < kElements; ++i) result.set(i, table[fetched.get(i)]);
    store_chunk(site, operands[0], result);
  }
};

}  // namespace elemwise::cuda
