// The state of lowering one program, which lower.cpp and lower_chains.cpp share.
#pragma once

#include "cpu/lower.h"
#include "passes/shapes.h"

namespace elemwise::cpu {

// Or -1.
inline int position_in(const NodeId* ids, int count, NodeId id) {
  while (--count >= 0 && ids[count] != id) continue;
  return count;
}

// Whether a step is a `where` by bools, between halves of its own dtype or constants.
inline bool chooses_halves(const Program& program, const Node& node) {
  const auto is_half_or_constant = [&](NodeId id) {
    return program.nodes[id].dtype == node.dtype || program.nodes[id].kind == Node::Kind::kConstant;
  };
  return node.op == Op::where && is_half(node.dtype) &&
         program.nodes[node.args[0]].dtype == DType::kBool &&
         std::all_of(node.args + 1, node.args + 3, is_half_or_constant);
}

// The nodes of a chain, which grows backwards from its last step.
struct Group {
  int depth;
  uint64_t varying;
  int member_count = 0, input_count = 0, result_count = 0;
  NodeId members[Chain::kMaxLinks], inputs[Chain::kMaxInputs];
  // The first is an output if any is, since the others take their extent from it.
  NodeId results[Chain::kMaxResults];

  Group(int depth = 0, uint64_t varying = 0) : depth(depth), varying(varying) {}

  // False if the step does not fit.
  bool absorb(const Program& program, NodeId id, bool is_result);
};

class Lowering {
 public:
  Lowering(const Program& program, const Loop& loop, const KernelSet& kernels, Lowered& lowered);

  void emit_outputs();

 private:
  int emit(NodeId root);

  // Each of these chooses a kernel. The instruction's arguments are still nodes.
  void select(NodeId id, Instruction& call);
  void select_quantized(NodeId quantize, Instruction& call);
  void select_chain(const Group& group, Instruction& call);

  void find_chains();
  bool outgrows_cache() const;
  // Of the chain that holds a node, or null.
  const Group* group_of(NodeId id) const {
    return size_t(id) < group_of_.size() && group_of_[id] >= 0 ? &groups_[group_of_[id]] : nullptr;
  }
  NodeId constant(int64_t value, DType dtype);

  Program program_;
  const Loop& loop_;
  const KernelSet& kernels_;
  Lowered& lowered_;
  SmallVector<Group, 4> groups_;
  // By node.
  VaryingDims varying_;
  SmallVector<int, 32> emitted_;   // its instruction plus one, or 0
  SmallVector<int, 32> group_of_;  // negative if it is in no chain
};

}  // namespace elemwise::cpu
