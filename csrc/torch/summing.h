// A backward program that also sums gradients over broadcast dimensions, tile by tile, so that they
// are never written at full size.
#pragma once

#include <ATen/core/Tensor.h>

#include "torch/fused.h"

namespace elemwise {

// Output i has the shape `wanted[i]`, or is yet to be summed to it. There are no outputs at all,
// and nothing has run, where this would not be faster than summing afterwards.
std::vector<at::Tensor> run_and_sum(const FusedCall& fused, c10::ArrayRef<c10::IntArrayRef> wanted);

}  // namespace elemwise
