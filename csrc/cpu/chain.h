// Several float32 steps as one kernel, with their intermediates in registers.
#pragma once

#include "cpu/kernels.h"
#include "ir/small_vector.h"

namespace elemwise::cpu {

struct Chain {
  static constexpr int kMaxInputs = 24, kMaxResults = 12, kMaxLinks = 48;
  // Values are numbered: the kernel's inputs from 0, and then the links.
  static constexpr int kFirstLink = kMaxInputs, kConstant = -1;

  struct Link {
    Op op;
    DType dtype;  // float32, a half or a byte to round to, or bool
    int8_t args[3];
    float constants[3];  // where an argument is kConstant
    int8_t result = -1;  // which of the chain's it is, if any
    // A gate compares args[1] with constants[0] by `op`, and gives args[0] or constants[1].
    Gate gate = kNoGate;
    // Unless this is kNoMove, `op` adds or subtracts args[0] and args[1] * args[2].
    Move product = kNoMove;

    bool ends_in_bytes() const { return cpu::ends_in_bytes(op, dtype); }
    int arity() const { return product == kNoMove ? info(op).arity : 3; }
  };

  const StageSet* stages;
  int input_count = 0, result_count = 0;
  bool prefetches_inputs = false, prefetches_results = false;
  SmallVector<Link, 16> links;  // the last is a result

  explicit Chain(const StageSet& stages) : stages(&stages) {}
};

// Makes one link of two, where a stage does both.
void merge_links(Chain& chain);

}  // namespace elemwise::cpu
