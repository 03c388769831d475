// Gathers float32 steps into chains. Steps share a chain if they vary along the same dimensions, so
// that one which is constant along some is done once, and if no other kernel has to run between
// them.
#include "cpu/lowering.h"

namespace elemwise::cpu {
namespace {

bool can_chain(const Program& program, const Node& node) {
  if (!node.is_step() || !has_stages(node.op)) return false;
  if (node.op == Op::cast && is_integer(node.dtype) && size_of(node.dtype) == 1)
    return compute_type(program.nodes[node.args[0]].dtype) == DType::kFloat32;
  if (info(node.op).family != Family::Logic && node.type != DType::kFloat32) return false;
  const auto loads = [&](NodeId arg) { return loads_as_float32(program.nodes[arg].dtype); };
  return std::all_of(node.args, node.args + node.arity(), loads);
}

// Whether a step's own kernel works on bytes, or on the bits of a half.
bool is_better_alone(const Program& program, const Node& node) {
  const bool moves_bits = node.op == Op::cast || node.op == Op::neg || node.op == Op::abs;
  return node.type != DType::kFloat32 || chooses_halves(program, node) ||
         (moves_bits && is_half(node.dtype) && program.nodes[node.args[0]].dtype == node.dtype);
}

// What is known of a node once all of its users have been seen.
struct Usage {
  static constexpr int kUnused = -1, kShared = -2;

  int depth = -1;       // the most changes of kernel on a way to an output
  int chain = kUnused;  // the one that holds all of its users
  bool can_chain = false, is_output = false, has_chained_user = false;
};

// Puts a chain's steps in an order in which most are used by the next, and so stay in registers.
class LinkOrder {
 public:
  LinkOrder(const Program& program, const Group& group) : group_(group) {
    for (int member = group.member_count - 1; member >= 0; --member) {
      const Node& node = program.nodes[group.members[member]];
      Step& step = steps_[member];
      step.height = 0;
      step.link = -1;
      for (int i = 0; i < 3; ++i) {
        const bool is_step = i < node.arity() && program.nodes[node.args[i]].is_step();
        const int source =
            is_step ? position_in(group.members, group.member_count, node.args[i]) : -1;
        step.sources[i] = source;
        if (source >= 0) step.height = std::max<int8_t>(step.height, steps_[source].height + 1);
      }
    }
  }

  // Calls add(node id, the link of each argument or -1) for a step, after those that it needs.
  template <class Add>
  void visit(int member, const Add& add) {
    Step& step = steps_[member];
    if (step.link >= 0) return;
    // The shortest come last, since the others wait in memory meanwhile.
    for (;;) {
      int tallest = -1;
      for (int source : step.sources) {
        if (source < 0 || steps_[source].link >= 0) continue;
        if (tallest < 0 || steps_[source].height > steps_[tallest].height) tallest = source;
      }
      if (tallest < 0) break;
      visit(tallest, add);
    }
    int links[3];
    for (int i = 0; i < 3; ++i) links[i] = step.sources[i] < 0 ? -1 : steps_[step.sources[i]].link;
    add(group_.members[member], links);
    step.link = link_count_++;
  }

 private:
  struct Step {
    int8_t sources[3];  // members, or -1
    int8_t height, link;
  };

  const Group& group_;
  Step steps_[Chain::kMaxLinks];
  int link_count_ = 0;
};

}  // namespace

bool Group::absorb(const Program& program, NodeId id, bool is_result) {
  const Node& node = program.nodes[id];
  if (member_count == Chain::kMaxLinks || result_count + is_result > Chain::kMaxResults ||
      input_count + node.arity() > Chain::kMaxInputs)
    return false;
  members[member_count++] = id;
  if (is_result) results[result_count++] = id;
  if (const int at = position_in(inputs, input_count, id); at >= 0)
    inputs[at] = inputs[--input_count];
  for (int i = 0; i < node.arity(); ++i) {
    const NodeId arg = node.args[i];
    if (program.nodes[arg].kind != Node::Kind::kConstant &&
        position_in(inputs, input_count, arg) < 0)
      inputs[input_count++] = arg;
  }
  return true;
}

void Lowering::find_chains() {
  const auto count = static_cast<NodeId>(program_.nodes.size());
  const auto chains_up = [&](const Node& node) { return can_chain(program_, node); };
  const Node* const first = std::find_if(program_.nodes.begin(), program_.nodes.end(), chains_up);
  if (program_.nodes.end() - first < 2) return;
  SmallVector<Usage, 32> usage(count);
  for (NodeId id = 0; id < count; ++id) {
    usage[id].can_chain = chains_up(program_.nodes[id]);
    group_of_.push_back(-1);
  }
  for (NodeId id : program_.outputs) {
    usage[id].depth = 0;
    usage[id].chain = Usage::kShared;
    usage[id].is_output = true;
  }

  for (NodeId id = count - 1; id >= 0; --id) {
    const Node& node = program_.nodes[id];
    const Usage& own = usage[id];
    if (own.depth < 0 || !node.is_step()) continue;
    const auto continues = [&](NodeId arg) {
      return own.can_chain && usage[arg].can_chain && varying_[arg] == varying_[id];
    };
    // A step with no neighbour may yet be absorbed by a quantized kernel, unless it is an output.
    if (own.has_chained_user || std::any_of(node.args, node.args + node.arity(), continues) ||
        (own.can_chain && own.is_output && !is_better_alone(program_, node))) {
      int group = static_cast<int>(groups_.size()) - 1;
      while (group >= 0 &&
             (groups_[group].depth != own.depth || groups_[group].varying != varying_[id]))
        --group;
      if (group < 0 || !groups_[group].absorb(program_, id, own.chain != group)) {
        group = groups_.size();
        groups_.emplace_back(own.depth, varying_[id]).absorb(program_, id, true);
      }
      group_of_[id] = group;
    }
    for (int i = 0; i < node.arity(); ++i) {
      Usage& arg = usage[node.args[i]];
      const bool is_chained = continues(node.args[i]);
      const bool is_sole = arg.chain == Usage::kUnused || arg.chain == group_of_[id];
      arg.depth = std::max(arg.depth, own.depth + !is_chained);
      arg.chain = is_chained && is_sole ? group_of_[id] : Usage::kShared;
      arg.has_chained_user |= is_chained;
    }
  }
  for (Group& group : groups_) {
    if (group.member_count == 1) group_of_[group.members[0]] = -1;
    std::reverse(group.results, group.results + group.result_count);
    const auto is_output = [&](NodeId id) { return usage[id].is_output; };
    NodeId* const end = group.results + group.result_count;
    if (NodeId* output = std::find_if(group.results, end, is_output); output != end)
      std::swap(*output, group.results[0]);
  }
}

void Lowering::select_chain(const Group& group, Instruction& call) {
  Chain& chain = lowered_.chains.emplace_front(kernels_.stages());
  call.use("chain", {nullptr, chain.stages->half});
  call.chain = &chain;
  call.dtype = program_.nodes[group.results[0]].dtype;
  bool is_costly = false;
  const auto add_link = [&](NodeId id, const int* links) {
    const Node& node = program_.nodes[id];
    Chain::Link& link = chain.links.emplace_back();
    link.op = node.op;
    link.dtype = node.dtype;
    link.result = position_in(group.results, group.result_count, id);
    for (int i = 0; i < node.arity(); ++i) {
      const NodeId arg = node.args[i];
      const Node& source = program_.nodes[arg];
      if (source.kind == Node::Kind::kConstant) {
        link.args[i] = Chain::kConstant;
        const uint64_t bits = source.number().to_element(DType::kFloat32);
        std::memcpy(&link.constants[i], &bits, sizeof(float));
      } else if (links[i] >= 0) {
        link.args[i] = Chain::kFirstLink + links[i];
      } else {
        if (position_in(call.args, call.arity, arg) < 0) call.add(arg);
        link.args[i] = position_in(call.args, call.arity, arg);
      }
    }
    call.cost += cost_of(link.op);
    is_costly |= info(link.op).cost == Cost::Costly;
  };
  LinkOrder order(program_, group);
  for (int member = group.member_count - 1; member >= 0; --member) {
    if (position_in(group.results, group.result_count, group.members[member]) >= 0)
      order.visit(member, add_link);
  }
  merge_links(chain);
  chain.input_count = call.arity;
  chain.result_count = group.result_count;
  // On operands in the cache, prefetching only takes time from cheap stages, or from many streams.
  const bool has_one_output = program_.outputs.size() == 1, is_large = outgrows_cache();
  chain.prefetches_inputs = has_one_output ? is_costly || (is_large && !kFollowsStreams) : is_large;
  chain.prefetches_results = is_large && !kFollowsStreams;
}

bool Lowering::outgrows_cache() const {
  constexpr int64_t kCachedBytes = 24 << 20;
  int64_t bytes = 0;  // for each element
  for (NodeId output : program_.outputs) bytes += size_of(program_.nodes[output].dtype);
  for (size_t id = 0; id < program_.nodes.size(); ++id) {
    const Node& node = program_.nodes[id];
    if (node.kind == Node::Kind::kInput && varying_[id] == loop_.all_dims())
      bytes += size_of(node.dtype);
  }
  return loop_.element_count() > kCachedBytes / bytes;
}

}  // namespace elemwise::cpu
