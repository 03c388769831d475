// The scatter-add for torch.use_deterministic_algorithms(True).
#pragma once

#include "ir/look_up.h"

namespace elemwise::cuda {

// Gives the same bits in every run. It calls PyTorch's `index_put_`, which sorts the indices.
void scatter_add_in_order(const LookUp& look_up);

}  // namespace elemwise::cuda
