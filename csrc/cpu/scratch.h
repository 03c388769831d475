// Each thread's working memory. Its size is fixed, and only the part in use is ever touched.
#pragma once

#include <memory>

#include "cpu/kernels.h"

namespace elemwise::cpu {

struct alignas(64) Scratch {
  static constexpr int64_t kTileBytes = 1 << 19;
  static constexpr int64_t kPadBytes = 8 * kMaxBlock;  // one block of any dtype
  static constexpr int64_t kTailRows = 16;

  char pads[kMaxKernelInputs + 1][kPadBytes];
  char tails[kTailRows][kPadBytes];
  char tiles[kTileBytes];

  static Scratch& of_this_thread() {
    static thread_local const std::unique_ptr<Scratch> scratch(new Scratch);
    return *scratch;
  }
};

}  // namespace elemwise::cpu
