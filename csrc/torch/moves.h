// Runs program text that has moves.
#pragma once

#include "torch/fused.h"

namespace elemwise {

// Bit i of `weak` says that input i stands for a number.
using MoveRunner = std::vector<at::Tensor> (*)(const ParsedText& program, at::TensorList inputs,
                                               int64_t weak);

// The Python package sets one that plans the program's passes.
void set_move_runner(MoveRunner runner);

std::vector<at::Tensor> run_with_moves(const ParsedText& program, at::TensorList inputs,
                                       int64_t weak);

// Needs no plan, and so no Python: each move is a view of PyTorch's, and a result of other
// statements is stored before a move reads it.
std::vector<at::Tensor> run_unplanned(const ParsedText& program, at::TensorList inputs,
                                      int64_t weak);

}  // namespace elemwise
