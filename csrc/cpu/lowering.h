// The state of lowering one program, which the files lower*.cpp share.
#pragma once

#include <optional>

#include "cpu/emitter.h"

namespace elemwise::cpu {

class Lowering {
 public:
  Lowering(const Program& program, const Loop& loop, const KernelSet& kernels, Lowered& lowered)
      : program_(program), loop_(loop), emit_(kernels, lowered), values_(program.nodes.size()) {}

  void bind_outputs();

 private:
  // Nodes are lowered when first asked for, so those that a single-pass kernel absorbs never are.
  int value_of(NodeId id);
  int lower_step(const Node& node);
  std::optional<int> as_sign_change(const Node& node);

  void find_chains();
  int lower_chain(NodeId end);

  int lower_dequantize(const Node& node);
  int lower_quantize(const Node& node);
  int quantize_in_one_pass(const Node& node);
  bool append_dequantized(const Node& node, int*& args);
  void append_real_operand(NodeId id, int*& args);
  int inverse_scale(NodeId id);
  bool is_zero(NodeId id) const;
  bool is_small(NodeId zero_point) const;

  const Program& program_;
  const Loop& loop_;
  Emitter emit_;
  SmallVector<std::optional<int>> values_;  // by node
  SmallVector<NodeId, 32> chain_ends_;      // by node: the last step of its chain, or negative
};

}  // namespace elemwise::cpu
