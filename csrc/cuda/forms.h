// Finds how a kernel can reach its operands.
#pragma once

#include "cuda/task.h"

namespace elemwise::cuda {

// Gives the form of an operand for runs of this length.
Form form_of(const Task& task, const Operand& operand, int run);

// Whether the operand's runs are aligned and contiguous, so that they move in the fewest packets.
bool moves_in_packets(const Task& task, const Operand& operand, int run);

}  // namespace elemwise::cuda
