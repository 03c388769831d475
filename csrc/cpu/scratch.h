// Each thread's working memory.
#pragma once

#include <cstring>
#include <memory>

#include "cpu/kernels.h"
#include "ir/ceil_div.h"

namespace elemwise::cpu {

// Its size is fixed, and only the part in use is ever touched.
struct alignas(64) Scratch {
  static constexpr int64_t kTileBytes = 1 << 19;
  static constexpr int64_t kPadBytes = 8 * kMaxBlock;  // one block of any dtype
  static constexpr int64_t kTailRows = 16, kPads = kMaxKernelInputs + 1;

  char pads[kPads][kPadBytes];
  char tails[kTailRows][kPadBytes];
  char tiles[kTileBytes];

  // One row of an input, lengthened from `cols` to `block` elements in a pad.
  View padded(int pad, const View& in, int64_t row, int64_t cols, int block) {
    // In every dtype this byte makes an ordinary number: no zero divisor, no slow subnormal.
    constexpr int kPadding = 0x3f;
    char* const data = in.data + row * in.row_stride;
    if (!in.repeated) {
      std::memset(pads[pad], kPadding, block * size_of(in.dtype));
      std::memcpy(pads[pad], data, cols * size_of(in.dtype));
    }
    return {in.repeated ? data : pads[pad], 0, in.dtype, in.repeated};
  }

  void unpad(int pad, const View& out, int64_t row, int64_t cols) const {
    std::memcpy(out.data + row * out.row_stride, pads[pad], cols * size_of(out.dtype));
  }

  static Scratch& of_this_thread() {
    static thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
    return *scratch;
  }
};

// Gives memory for the buffers of a batch. It stays with the thread, since fresh memory would be
// slow to map at each call.
char* working_memory(int64_t bytes);

}  // namespace elemwise::cpu
