// Lowers a task so that each round of its reductions takes launches of its own, and later ones read
// its results.
#include <map>
#include <numeric>
#include <utility>

#include "cuda/lower.h"
#include "cuda/traits.h"

namespace elemwise::cuda {
namespace {

// A block holds this many positions of rows that lie side by side.
constexpr int64_t kLongestPiece = 256, kShortestPiece = 16;
// Steps of this weight are not worth a launch of their own.
constexpr int kLittleWeight = 4;

// Gives the reductions of whole rows that wait for no other.
std::vector<NodeId> first_round(const Program& program) {
  std::vector<NodeId> found;
  std::vector<bool> waits;
  for (const Node& node : program.nodes) {
    bool does = false;
    for (int i = 0; i < node.arity(); ++i) does |= waits[node.args[i]];
    if (reduces_row(node) && !does) found.push_back(waits.size());
    waits.push_back(does || reduces_row(node));
  }
  return found;
}

// Gives a task in which some reductions read their terms from memory. Each node's position grows
// by their number.
Task reducing(const Task& task, const std::vector<NodeId>& reductions,
              const std::vector<Operand>& terms) {
  Task other = task;
  other.program = {};
  for (const Operand& input : terms) other.add_input(input);
  const int added = terms.size();
  for (Node node : task.program.nodes) {
    for (int i = 0; i < node.arity(); ++i) node.args[i] += added;
    other.program.append(node);
  }
  for (NodeId output : task.program.outputs) other.program.outputs.push_back(output + added);
  for (int i = 0; i < added; ++i) other.program.nodes[reductions[i] + added].args[0] = i;
  return other;
}

// Replaces some nodes by inputs.
void read_results(Task& task, const std::vector<NodeId>& nodes,
                  const std::vector<Operand>& results) {
  for (size_t i = 0; i < nodes.size(); ++i) {
    task.program.nodes[nodes[i]] = {Node::Kind::kInput, results[i].dtype, int(task.inputs.size())};
    task.inputs.push_back(results[i]);
  }
}

// Marks the outputs that a launch over whole rows can write. It has only the spans that those
// need, so leaving one out may rule out others.
std::vector<bool> written_with_whole_rows(const Task& task) {
  std::vector<bool> is_kept(task.outputs.size(), true), before;
  while (std::exchange(before, is_kept) != is_kept) {
    Task whole = task.without_outputs();
    for (size_t i = 0; i < is_kept.size(); ++i) {
      if (is_kept[i]) whole.add_output(task.program.outputs[i], task.outputs[i]);
    }
    whole.prune();
    for (size_t i = 0; i < is_kept.size(); ++i)
      is_kept[i] =
          is_kept[i] && (task.outputs[i].is_summed || whole.shares_within_span(task.outputs[i]));
  }
  return is_kept;
}

}  // namespace

int64_t piece_length(const Task& task) {
  int votes = 0;
  for (const Operand& input : task.inputs) {
    if (input.is_iota() || input.strides[0] == 0) continue;
    votes += input.spacing(0) == 1 ? -1 : input.contiguous_dim() < task.row_rank;
  }
  const int64_t length = std::gcd(task.sizes[0], kLongestPiece);
  return votes > 0 && length >= kShortestPiece && !task.program.has_spans() ? length : 0;
}

void Lowering::lower_by_rounds(Task task) {
  const bool has_rows_across = std::any_of(task.inputs.begin(), task.inputs.end(),
                                           [](const Operand& x) { return x.spacing(0) > 1; });
  while (task.reduces_rows()) {
    if (reduce_first_round(task)) return;
    task.prune();
  }
  // A thread then meets a new row at nearly each element.
  if (has_rows_across && !task.program.has_spans() && Traits(task).row_weight > kLittleWeight)
    store_values_of_rows(task);
  write_outputs(task);
}

// One launch reduces the parts of each row, and another their results. True if that second one
// could write the task's outputs too.
bool Lowering::reduce_first_round(Task& task) {
  const std::vector<NodeId> round = first_round(task.program);
  const auto& nodes = task.program.nodes;
  Task first = task.without_outputs();
  for (NodeId id : round) first.add_output(id, {{}, nodes[id].dtype, Dims(task.rank())});
  first.prune();
  Dims sizes = task.sizes;
  const std::vector<Operand> partials = piece_length(first) != 0
                                            ? reduce_pieces(std::move(first), sizes)
                                            : reduce_parts(std::move(first), sizes);
  if (!partials[0].varies(0, task.row_rank)) {
    read_results(task, round, partials);
    return false;
  }
  const bool is_last =
      std::count_if(nodes.begin(), nodes.end(), reduces_row) == int(round.size()) &&
      !task.program.has_spans() &&
      std::none_of(task.outputs.begin(), task.outputs.end(),
                   [&](const Operand& x) { return x.varies(0, task.row_rank); });
  Task second = reducing(is_last ? task : task.without_outputs(), round, partials);
  second.sizes = sizes;
  if (!is_last) {
    for (NodeId id : round)
      second.add_output(id + round.size(), scratch(nodes[id].dtype, task.sizes, task.row_rank));
    read_results(task, round, second.outputs);
  }
  second.prune();
  second.simplify();
  lower(std::move(second));
  return is_last;
}

// These two give the results of the task's reductions for each part of a row. They change `sizes`
// to those of a loop over the parts.
std::vector<Operand> Lowering::reduce_parts(Task task, Dims& sizes) {
  std::fill_n(sizes.begin(), task.row_rank, 1);
  if (std::any_of(task.program.nodes.begin(), task.program.nodes.end(), packs_row)) {
    for (Operand& output : task.outputs) output = scratch(output.dtype, sizes);
    lower(task);  // its rows of 2 become spans
    return task.outputs;
  }
  for (Operand& output : task.outputs) output.role = Role::kOfParts;
  const Layout layout = choose_layout(task, device_);
  sizes[0] = layout.parts;
  std::vector<Operand> partials;
  for (Operand& output : task.outputs) {
    output = partials.emplace_back(scratch(output.dtype, sizes));
    output.role = Role::kOfParts;
  }
  stages.push_back({std::move(task), layout});
  return partials;
}

std::vector<Operand> Lowering::reduce_pieces(Task task, Dims& sizes) {
  const int64_t length = piece_length(task);
  sizes[0] /= length;
  std::vector<Operand> partials;
  for (Operand& output : task.outputs) {
    output = partials.emplace_back(scratch(output.dtype, sizes));
    output.strides.insert(output.strides.begin(), 0);
  }
  for (Operand& input : task.inputs)
    input.strides.insert(input.strides.begin() + 1, input.strides[0] * length);
  task.sizes = sizes;
  task.sizes.insert(task.sizes.begin(), length);
  task.row_rank = 1;
  task.order_by_memory();
  lower(std::move(task));
  return partials;
}

// Computes once for each row the steps that do not change along it, and that others read.
void Lowering::store_values_of_rows(Task& task) {
  const auto& nodes = task.program.nodes;
  std::vector<bool> varies;
  std::vector<NodeId> stored;
  for (const Node& node : nodes) {
    bool does =
        node.kind == Node::Kind::kInput && task.inputs[node.operand].varies(0, task.row_rank);
    for (int i = 0; i < node.arity(); ++i) does |= varies[node.args[i]];
    for (int i = 0; does && i < node.arity(); ++i) {
      const NodeId arg = node.args[i];
      if (!varies[arg] && nodes[arg].is_step() &&
          std::count(stored.begin(), stored.end(), arg) == 0)
        stored.push_back(arg);
    }
    varies.push_back(does);
  }
  if (stored.empty()) return;
  Task of_rows = task.without_outputs();
  for (NodeId id : stored)
    of_rows.add_output(id, scratch(nodes[id].dtype, task.sizes, task.row_rank));
  read_results(task, stored, of_rows.outputs);
  task.prune();
  of_rows.prune();
  write_outputs(of_rows);
}

// Writes the outputs of a task that has rows and no longer reduces them. Those of one shape share
// a launch. The largest come first, since a smaller one may replace an input that they read.
void Lowering::write_outputs(const Task& task) {
  std::map<std::pair<int64_t, Dims>, Task> by_shape;
  const std::vector<bool> keeps_row = written_with_whole_rows(task);
  for (size_t i = 0; i < task.outputs.size(); ++i) {
    Task shaped = task.without_outputs();
    for (int dim = 0; dim < task.row_rank && !keeps_row[i]; ++dim)
      shaped.sizes[dim] = task.outputs[i].strides[dim] == 0 ? 1 : task.sizes[dim];
    by_shape.try_emplace({-shaped.length(), shaped.sizes}, shaped)
        .first->second.add_output(task.program.outputs[i], task.outputs[i]);
  }
  for (auto& [shape, shaped] : by_shape) {
    shaped.prune();
    if (shaped.program.has_spans()) {
      shaped.sizes = task.sizes;
      shaped.has_sums() ? sum_down_columns(std::move(shaped)) : emit(std::move(shaped));
      continue;
    }
    shaped.row_rank = 0;
    shaped.order_by_memory();
    lower(std::move(shaped));
  }
}

}  // namespace elemwise::cuda
