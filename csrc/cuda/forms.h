// Finds how a kernel can reach its operands.
#pragma once

#include "cuda/task.h"

namespace elemwise::cuda {

// Gives the form of an operand for runs of this length.
Form form_of(const Task& task, const Operand& operand, int run);

// Gives the number of consecutive rows whose elements lie side by side in an operand.
int64_t adjacent_rows(const Task& task, const Operand& operand);

// Whether an operand is contiguous from row to row, so that a thread can move its elements in so
// many adjacent rows together.
bool has_columns_in_packets(const Task& task, const Operand& operand, int rows);

// Whether the operand's runs are aligned and contiguous, so that they move in the fewest packets.
bool moves_in_packets(const Task& task, const Operand& operand, int run);

}  // namespace elemwise::cuda
