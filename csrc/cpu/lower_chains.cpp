// Gathers float32 steps into chains. A step joins the chain that holds all of its users, unless it
// is constant along a dimension that they are not: such a step is done once, apart.
#include "cpu/lowering.h"
#include "passes/short_forms.h"

namespace elemwise::cpu {
namespace {

constexpr NodeId kUnused = -1, kShared = -2;

bool is_step(const Node& node) { return node.kind == Node::Kind::kStep; }

bool can_chain(const Program& program, const Node& node) {
  if (!is_step(node) || !has_stages(short_form(program, node))) return false;
  if (info(node.op).family != Family::Logic) return node.type == DType::kFloat32;
  const auto loads = [&](NodeId arg) { return loads_as_float32(program.nodes[arg].dtype); };
  return std::all_of(node.args, node.args + info(node.op).arity, loads);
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
    for (int i = 0; i < info(node.op).arity; ++i) {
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
  SmallVector<uint64_t, 32> varying(count);
  for (NodeId id = 0; id < count; ++id) {
    const Node& node = program_.nodes[id];
    if (node.kind == Node::Kind::kInput) varying[id] = varying_dims(loop_, node.operand);
    for (int i = 0; is_step(node) && i < info(node.op).arity; ++i)
      varying[id] |= varying[node.args[i]];
  }

  // Until a node is reached, its entry is the chain of its users.
  for (NodeId id = 0; id < count; ++id) chain_ends_.push_back(kUnused);
  for (NodeId output : program_.outputs) chain_ends_[output] = kShared;
  SmallVector<Growing, 32> chains(count);
  for (NodeId id = count - 1; id >= 0; --id) {
    const Node& node = program_.nodes[id];
    NodeId& end = chain_ends_[id];
    if (!can_chain(program_, node)) {
      end = kShared;
    } else if (end < 0 || varying[id] != varying[end] || !chains[end].absorb(program_, id)) {
      chains[end = id].absorb(program_, id);
    }
    for (int i = 0; is_step(node) && i < info(node.op).arity; ++i) {
      NodeId& users = chain_ends_[node.args[i]];
      users = users == kUnused || users == end ? end : kShared;
    }
  }
  for (NodeId id = 0; id < count; ++id) {
    if (chain_ends_[id] == id && chains[id].link_count == 1) chain_ends_[id] = kShared;
  }
}

int Lowering::lower_chain(NodeId end) {
  Chain& chain = emit_.new_chain();
  chain.stages = &emit_.kernels.stages();
  chain.link_count = 0;
  NodeId members[Chain::kMaxLinks];
  int inputs[kMaxKernelInputs], input_count = 0, cost = 0;
  bool is_plain_stream = program_.outputs.size() == 1;
  for (NodeId id = 0; id <= end; ++id) {
    if (chain_ends_[id] != end) continue;
    const Node& node = program_.nodes[id];
    Chain::Link link{short_form(program_, node), node.dtype, {}, {}};
    for (int i = 0; i < info(link.op).arity; ++i) {
      const NodeId arg = node.args[i];
      const Node& source = program_.nodes[arg];
      if (source.kind == Node::Kind::kConstant) {
        link.args[i] = Chain::kConstant;
        const uint64_t bits =
            Number::load(&source.element, source.dtype).to_element(DType::kFloat32);
        std::memcpy(&link.constants[i], &bits, sizeof(float));
      } else if (chain_ends_[arg] == end) {
        link.args[i] =
            Chain::kFirstLink + (std::find(members, members + chain.link_count, arg) - members);
      } else {
        const int value = emit_.argument(value_of(arg), DType::kFloat32);
        link.args[i] = std::find(inputs, inputs + input_count, value) - inputs;
        if (link.args[i] == input_count) inputs[input_count++] = value;
      }
    }
    cost += cost_of(link.op);
    is_plain_stream &= info(link.op).cost == Cost::Cheap;
    members[chain.link_count] = id;
    chain.links[chain.link_count++] = link;
  }
  merge_gates(chain);
  chain.input_count = input_count;
  // The results of steps are in the cache already.
  for (int i = 0; i < input_count; ++i)
    chain.prefetches[i] = !emit_.at(inputs[i]).is_step() && !(kFollowsStreams && is_plain_stream);
  const int result =
      emit_.call({run_chain, chain.stages->block}, program_.nodes[end].dtype, inputs, input_count);
  emit_.at(result).immediate.chain = &chain;
  emit_.at(result).cost = cost;
  return result;
}

}  // namespace elemwise::cpu
