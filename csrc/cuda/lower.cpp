#include "cuda/lower.h"

#include <map>
#include <numeric>
#include <utility>

#include "cuda/forms.h"
#include "ir/ceil_div.h"
#include "passes/rounds.h"

namespace elemwise::cuda {
namespace {

constexpr int64_t kScratchAlignment = 256;

// The type in which an output's terms are added.
DType type_of_sum(DType dtype) { return is_float(dtype) ? compute_type(dtype) : DType::kInt64; }

NodeId cast(Program& program, NodeId value, DType dtype) {
  if (program.nodes[value].dtype == dtype) return value;
  return program.step(Op::cast, compute_type(dtype), dtype, {value});
}

// Gives the terms of a summed output, before they are rounded to a half.
NodeId terms_of(Task& task, int output) {
  Node node = task.program.nodes[task.program.outputs[output]];
  if (!node.is_step() || !is_half(node.dtype)) return task.program.outputs[output];
  node.dtype = DType::kFloat32;
  return task.program.append(node);
}

// A thread that took a row of 2 or 4 would load too little at a time. As spans, many fit in a run.
void turn_rows_into_spans(Task& task) {
  for (Node& node : task.program.nodes) {
    if (reduces_row(node)) node.span = task.length();
  }
}

class Lowering {
 public:
  explicit Lowering(const Device& device) : device_(device) {}

  Stages stages;

  void lower(Task task) {
    const int past_row = std::max(task.row_rank, 1);
    const auto sums_row = [&](const Operand& x) { return x.is_summed && !x.varies(0, past_row); };
    if (std::any_of(task.outputs.begin(), task.outputs.end(), sums_row))
      return sum_along_rows(std::move(task));
    if (task.reduces_rows() && (task.length() == 2 || task.length() == 4) && !task.has_sums()) {
      turn_rows_into_spans(task);
      return emit(std::move(task));
    }
    if (task.reduces_rows() ? !row_layout(task, device_) || sums_rows_side_by_side(task) ||
                                  sums_within_rows(task) || packs_row(task)
                            : task.row_rank != 0)
      return lower_by_rounds(std::move(task));
    task.has_sums() ? sum_down_columns(std::move(task)) : emit(std::move(task));
  }

 private:
  static bool packs_row(const Task& task) {
    return std::any_of(task.program.nodes.begin(), task.program.nodes.end(),
                       [](const Node& x) { return reduces_row(x) && x.op == Op::pack; });
  }

  // Whether a summed output varies along a row, but not along its start, as GroupNorm's weight
  // does.
  static bool sums_within_rows(const Task& task) {
    return !task.program.has_spans() &&
           std::any_of(task.outputs.begin(), task.outputs.end(),
                       [](const Operand& x) { return x.is_summed && x.strides[0] == 0; });
  }

  void emit(Task task) {
    const Layout layout = choose_layout(task, device_);
    stages.in_order.push_back({std::move(task), layout});
  }

  // Gives scratch memory that is dense over the dimensions from `first` on.
  Operand scratch(DType dtype, const Dims& sizes, int first = 0) {
    Operand operand{{Address::kScratch, stages.scratch_bytes, kPacketBytes}, dtype, Dims(first)};
    int64_t count = 1;
    for (size_t dim = first; dim < sizes.size(); count *= sizes[dim++])
      operand.strides.push_back(sizes[dim] == 1 ? 0 : count);
    stages.scratch_bytes += round_up(count * size_of(dtype), kScratchAlignment);
    return operand;
  }

  // Notes that `partials` must be added along the dimensions where `target` is broadcast. Sums of
  // one shape share a task.
  static void finish_sum(const Dims& sizes, const Operand& partials, Operand target,
                         std::vector<Task>& finishes) {
    Task task;
    task.sizes = sizes;
    target.is_summed = false;
    task.outputs = {target};
    task.inputs = {partials};
    task.inputs[0].role = Role::kMemory;
    std::vector<int> dims(sizes.size());
    std::iota(dims.begin(), dims.end(), 0);
    const auto is_summed = [&](int dim) { return target.strides[dim] == 0; };
    task.row_rank = std::stable_partition(dims.begin(), dims.end(), is_summed) - dims.begin();
    if (task.row_rank == 0) dims.insert(dims.begin(), dims.size()), task.row_rank = 1;
    task.select_dims(dims);
    task.simplify();
    auto alike = std::find_if(finishes.begin(), finishes.end(), [&](const Task& other) {
      return other.sizes == task.sizes && other.row_rank == task.row_rank;
    });
    if (alike == finishes.end()) {
      alike = finishes.insert(alike, task.without_outputs());
      alike->inputs.clear();
    }
    const DType type = type_of_sum(target.dtype);
    const NodeId sum = alike->program.step(Op::sum, type, type, {alike->add_input(task.inputs[0])});
    alike->add_output(cast(alike->program, sum, target.dtype), task.outputs[0]);
  }

  void lower_each(std::vector<Task>& tasks) {
    for (Task& task : tasks) lower(std::move(task));
  }

  // Turns the outputs that are summed along whole rows into reductions.
  void sum_along_rows(Task task) {
    task.row_rank = std::max(task.row_rank, 1);
    if (task.rank() == task.row_rank) task.simplify();
    std::vector<Task> finishes;
    for (size_t i = 0; i < task.outputs.size(); ++i) {
      Operand& output = task.outputs[i];
      if (!output.is_summed || output.varies(0, task.row_rank)) continue;
      const DType type = type_of_sum(output.dtype);
      const NodeId sum = task.program.step(Op::sum, type, type, {terms_of(task, i)});
      bool is_final = true;
      for (int dim = task.row_rank; dim < task.rank(); ++dim)
        is_final &= output.strides[dim] != 0 || task.sizes[dim] == 1;
      if (!is_final) {
        Dims sizes = task.sizes;
        std::fill_n(sizes.begin(), task.row_rank, 1);
        const Operand partials = scratch(type, sizes);
        finish_sum(sizes, partials, output, finishes);
        output = partials;
      }
      output.is_summed = false;
      task.program.outputs[i] = cast(task.program, sum, output.dtype);
    }
    task.prune();
    lower(std::move(task));
    lower_each(finishes);
  }

  // Puts next to the row the longest dimension along which the most outputs are summed.
  static void choose_columns(Task& task) {
    const auto merit = [&](int dim) {
      const auto sums_it = [&](const Operand& x) { return x.is_summed && x.strides[dim] == 0; };
      return std::pair(std::count_if(task.outputs.begin(), task.outputs.end(), sums_it),
                       task.sizes[dim]);
    };
    int best = task.row_rank;
    for (int dim = best; dim < task.rank(); ++dim) best = merit(dim) > merit(best) ? dim : best;
    task.swap_dims(task.row_rank, best);
  }

  // Each group sums the columns of its rows, and a second launch adds the groups' sums. An output
  // that is not summed along the chosen dimension has its terms stored.
  void sum_down_columns(Task task) {
    task.row_rank = std::max(task.row_rank, 1);
    if (task.rank() == task.row_rank) task.simplify();
    choose_columns(task);
    const std::vector<Operand> targets = task.outputs;
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!targets[i].is_summed) continue;
      const DType type = type_of_sum(targets[i].dtype);
      task.program.outputs[i] = cast(task.program, terms_of(task, i), type);
      task.outputs[i].dtype = type;
      if (targets[i].strides[task.row_rank] == 0) task.outputs[i].role = Role::kColumnSums;
    }
    task.prune();
    const Layout layout = choose_layout(task, device_);
    std::vector<Task> finishes;
    for (size_t i = 0; i < targets.size(); ++i) {
      if (!targets[i].is_summed) continue;
      const Role role = task.outputs[i].role;
      Dims sizes = task.sizes;
      if (role == Role::kColumnSums) sizes[task.row_rank] = layout.slices;
      task.outputs[i] = scratch(task.outputs[i].dtype, sizes);
      finish_sum(sizes, task.outputs[i], targets[i], finishes);
      task.outputs[i].role = role;
    }
    stages.in_order.push_back({std::move(task), layout});
    lower_each(finishes);
  }

  // Each round of reductions takes launches of its own, and later ones read its results.
  void lower_by_rounds(Task task) {
    while (task.reduces_rows()) {
      if (reduce_first_round(task)) return;
      task.prune();
    }
    write_outputs(task);
  }

  // Gives the reductions of whole rows that wait for no other.
  static std::vector<NodeId> first_round(const Program& program) {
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

  // One launch reduces the parts of each row, and another their results. True if that second one
  // could write the task's outputs too.
  bool reduce_first_round(Task& task) {
    const std::vector<NodeId> round = first_round(task.program);
    Task of_parts = task.without_outputs();
    for (NodeId id : round)
      of_parts.add_output(id,
                          {{}, task.program.nodes[id].dtype, Dims(task.rank()), Role::kOfParts});
    of_parts.prune();
    if (packs_row(of_parts)) {
      for (Operand& output : of_parts.outputs)
        output = scratch(output.dtype, task.sizes, task.row_rank);
      read_results(task, round, of_parts.outputs);
      lower(std::move(of_parts));
      return false;
    }
    const Layout layout = choose_layout(of_parts, device_);
    Dims sizes = task.sizes;
    std::fill_n(sizes.begin(), task.row_rank, 1);
    sizes[0] = layout.parts;
    std::vector<Operand> partials;
    for (Operand& output : of_parts.outputs) {
      output = partials.emplace_back(scratch(output.dtype, sizes));
      output.role = Role::kOfParts;
    }
    stages.in_order.push_back({std::move(of_parts), layout});
    if (layout.parts == 1) {
      read_results(task, round, partials);
      return false;
    }

    const bool is_last = std::count_if(task.program.nodes.begin(), task.program.nodes.end(),
                                       reduces_row) == int(round.size()) &&
                         !task.program.has_spans() &&
                         std::none_of(task.outputs.begin(), task.outputs.end(),
                                      [&](const Operand& x) { return x.varies(0, task.row_rank); });
    Task of_rows = reducing(is_last ? task : task.without_outputs(), round, partials);
    of_rows.sizes = sizes;
    if (!is_last) {
      for (NodeId id : round) {
        of_rows.add_output(id + round.size(),
                           scratch(task.program.nodes[id].dtype, task.sizes, task.row_rank));
      }
      read_results(task, round, of_rows.outputs);
    }
    of_rows.prune();
    of_rows.simplify();
    lower(std::move(of_rows));
    return is_last;
  }

  // Gives a task in which some reductions read their terms from memory. Each node's position grows
  // by their number.
  static Task reducing(const Task& task, const std::vector<NodeId>& reductions,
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

  static void read_results(Task& task, const std::vector<NodeId>& reductions,
                           const std::vector<Operand>& results) {
    for (size_t i = 0; i < reductions.size(); ++i) {
      task.program.nodes[reductions[i]] = {Node::Kind::kInput, results[i].dtype,
                                           int(task.inputs.size())};
      task.inputs.push_back(results[i]);
    }
  }

  // Marks the outputs that a launch over whole rows can write. It has only the spans that those
  // need, so leaving one out may rule out others.
  static std::vector<bool> written_with_whole_rows(const Task& task) {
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

  // Writes the outputs of a task that has rows and no longer reduces them. Those of one shape share
  // a launch. The largest come first, since a smaller one may replace an input that they read.
  void write_outputs(const Task& task) {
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
      order_by_memory(shaped);
      lower(std::move(shaped));
    }
  }

  // Forgets the rows, and orders the dimensions as an operand that varies along all of them does.
  static void order_by_memory(Task& task) {
    task.row_rank = 0;
    task.simplify();
    for (const Operand* operand : task.operands()) {
      const Dims strides = operand->strides;
      if (std::count(strides.begin(), strides.end(), 0) != 0) continue;
      std::vector<int> dims(task.rank());
      std::iota(dims.begin(), dims.end(), 0);
      std::stable_sort(dims.begin(), dims.end(),
                       [&](int a, int b) { return strides[a] < strides[b]; });
      task.select_dims(dims);
      return task.simplify();
    }
  }

  const Device& device_;
};

}  // namespace

Stages lower(const Task& task, const Device& device) {
  Lowering lowering(device);
  lowering.lower(task);
  return std::move(lowering.stages);
}

}  // namespace elemwise::cuda
