// Runs a pass in which some outputs are sums over the dimensions along which they have a stride of
// 0, as the gradients of broadcast operands are.
#pragma once

#include <ATen/core/Tensor.h>

#include "ir/loop.h"
#include "torch/call.h"

namespace elemwise {

// `loop` is not simplified yet, and `targets` has the tensor behind each output. The CPU adds
// float32 terms up tile by tile, in float64. It stores other terms, and PyTorch sums them. CUDA's
// runner does all of the work itself.
void run_summed(const Call& call, c10::Device device, const Program& program, Loop& loop,
                c10::ArrayRef<const at::Tensor*> targets);

}  // namespace elemwise
