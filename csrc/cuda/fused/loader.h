// Turns recipes into running kernels.
#pragma once

#include "cuda/fused/recipe.h"

namespace elemwise::cuda {

// On the current device. `parameters` has the bytes of the recipe's Kernel.
void launch_fused(const Recipe& recipe, bool wide, const void* parameters, uint32_t blocks,
                  int shared_bytes, void* stream);

}  // namespace elemwise::cuda
