// Gathers float32 steps into chains. A step joins the chain that holds all of its users, unless it
// is constant along a dimension that they are not: such a step is done once, apart.
#include "cpu/lowering.h"

namespace elemwise::cpu {
namespace {

constexpr NodeId kUnused = -1, kShared = -2;

bool can_chain(const Program& program, const Node& node) {
  if (!node.is_step() || !has_stages(node.op)) return false;
  if (info(node.op).family != Family::Logic && node.type != DType::kFloat32) return false;
  const auto loads = [&](NodeId arg) { return loads_as_float32(program.nodes[arg].dtype); };
  return std::all_of(node.args, node.args + node.arity(), loads);
}

// A chain as it grows backwards from its last step.
struct Growing {
  int link_count, input_count;
  NodeId inputs[kMaxKernelInputs + 2];

  // False if the step does not fit.
  bool absorb(const Program& program, NodeId id) {
    Growing grown = *this;
    NodeId* end = std::remove(grown.inputs, grown.inputs + input_count, id);
    const Node& node = program.nodes[id];
    for (int i = 0; i < node.arity(); ++i) {
      const bool is_constant = program.nodes[node.args[i]].kind == Node::Kind::kConstant;
      if (!is_constant && std::find(grown.inputs, end, node.args[i]) == end) *end++ = node.args[i];
    }
    grown.input_count = static_cast<int>(end - grown.inputs);
    if (grown.input_count > kMaxKernelInputs || ++grown.link_count > Chain::kMaxLinks) return false;
    *this = grown;
    return true;
  }
};

}  // namespace

void Lowering::find_chains() {
  const auto count = static_cast<NodeId>(program_.nodes.size());
  const auto chains_up = [&](const Node& node) { return can_chain(program_, node); };
  if (std::count_if(program_.nodes.begin(), program_.nodes.end(), chains_up) < 2) return;
  // Until a node is reached, its entry is the chain of its users.
  for (NodeId id = 0; id < count; ++id) chain_ends_.push_back(kUnused);
  for (NodeId output : program_.outputs) chain_ends_[output] = kShared;
  SmallVector<Growing, 32> chains(count);
  for (NodeId id = count - 1; id >= 0; --id) {
    const Node& node = program_.nodes[id];
    NodeId& end = chain_ends_[id];
    if (!can_chain(program_, node)) {
      end = kShared;
    } else if (end < 0 || varying_[id] != varying_[end] || !chains[end].absorb(program_, id)) {
      chains[end = id].absorb(program_, id);
    }
    for (int i = 0; i < node.arity(); ++i) {
      NodeId& users = chain_ends_[node.args[i]];
      users = users == kUnused || users == end ? end : kShared;
    }
  }
  for (NodeId id = 0; id < count; ++id) {
    if (chain_ends_[id] == id && chains[id].link_count == 1) chain_ends_[id] = kShared;
  }
}

void Lowering::select_chain(NodeId end, Instruction& call) {
  Chain& chain = lowered_.chains.emplace_front();
  chain.stages = &kernels_.stages();
  chain.link_count = 0;
  NodeId members[Chain::kMaxLinks];
  call.use("chain", {run_chain, chain.stages->block});
  call.immediate.chain = &chain;
  bool is_plain_stream = program_.outputs.size() == 1;
  for (NodeId id = 0; id <= end; ++id) {
    if (chain_ends_[id] != end) continue;
    const Node& node = program_.nodes[id];
    Chain::Link link{node.op, node.dtype, {}, {}};
    for (int i = 0; i < info(link.op).arity; ++i) {
      const NodeId arg = node.args[i];
      const Node& source = program_.nodes[arg];
      if (source.kind == Node::Kind::kConstant) {
        link.args[i] = Chain::kConstant;
        const uint64_t bits = source.number().to_element(DType::kFloat32);
        std::memcpy(&link.constants[i], &bits, sizeof(float));
      } else if (chain_ends_[arg] == end) {
        link.args[i] =
            Chain::kFirstLink + (std::find(members, members + chain.link_count, arg) - members);
      } else {
        link.args[i] = std::find(call.args, call.args + call.arity, arg) - call.args;
        if (link.args[i] == call.arity) call.add(arg);
      }
    }
    call.cost += cost_of(link.op);
    is_plain_stream &= info(link.op).cost == Cost::Cheap;
    members[chain.link_count] = id;
    chain.links[chain.link_count++] = link;
  }
  merge_gates(chain);
  chain.input_count = call.arity;
  // The results of steps are in the cache already.
  for (int i = 0; i < call.arity; ++i) {
    chain.prefetches[i] =
        !program_.nodes[call.args[i]].is_step() && !(kFollowsStreams && is_plain_stream);
  }
}

}  // namespace elemwise::cpu
