// The state of lowering one program, which lower.cpp and lower_chains.cpp share.
#pragma once

#include "cpu/lower.h"
#include "passes/shapes.h"

namespace elemwise::cpu {

class Lowering {
 public:
  Lowering(const Program& program, const Loop& loop, const KernelSet& kernels, Lowered& lowered);

  void emit_outputs();

 private:
  int emit(NodeId root);

  // Each of these chooses a kernel. The instruction's arguments are still nodes.
  void select(NodeId id, Instruction& call);
  void select_quantized(NodeId quantize, Instruction& call);
  void select_chain(NodeId end, Instruction& call);

  void find_chains();
  bool ends_chain(NodeId id) const {
    return size_t(id) < chain_ends_.size() && chain_ends_[id] == id;
  }
  NodeId constant(int64_t value, DType dtype);

  Program program_;
  const KernelSet& kernels_;
  Lowered& lowered_;
  // By node.
  VaryingDims varying_;
  SmallVector<int, 32> emitted_;        // its instruction plus one, or 0
  SmallVector<NodeId, 32> chain_ends_;  // the last step of its chain, or negative
};

}  // namespace elemwise::cpu
