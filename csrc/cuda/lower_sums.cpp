// Lowers summed outputs, which are the gradients of broadcast operands.
#include <numeric>

#include "cuda/lower.h"

namespace elemwise::cuda {
namespace {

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

// Notes that `partials` must be added along the dimensions where `target` is broadcast. Sums of
// one shape share a task.
void finish_sum(const Dims& sizes, const Operand& partials, Operand target,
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

// Gives the first dimensions along which every summed output varies, which leave one to sum down.
int rank_of_columns(const Task& task) {
  const auto is_summed_at = [&](int dim) {
    return std::any_of(task.outputs.begin(), task.outputs.end(),
                       [&](const Operand& x) { return x.is_summed && x.strides[dim] == 0; });
  };
  int rank = 1;
  while (rank + 1 < task.rank() && !is_summed_at(rank)) ++rank;
  return rank;
}

// Puts next to the row the longest dimension along which the most outputs are summed.
void choose_columns(Task& task) {
  const auto merit = [&](int dim) {
    const auto sums_it = [&](const Operand& x) { return x.is_summed && x.strides[dim] == 0; };
    return std::pair(std::count_if(task.outputs.begin(), task.outputs.end(), sums_it),
                     task.sizes[dim]);
  };
  int best = task.row_rank;
  for (int dim = best; dim < task.rank(); ++dim) best = merit(dim) > merit(best) ? dim : best;
  task.swap_dims(task.row_rank, best);
}

}  // namespace

// Turns the outputs that are summed along whole rows into reductions.
void Lowering::sum_along_rows(Task task) {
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
  for (Task& finish : finishes) lower(std::move(finish));
}

// Each group sums the columns of its rows, and a second launch adds the groups' sums. An output
// that is not summed along the chosen dimension has its terms stored.
void Lowering::sum_down_columns(Task task) {
  if (task.row_rank == 0) task.row_rank = rank_of_columns(task);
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
  stages.push_back({std::move(task), layout});
  for (Task& finish : finishes) lower(std::move(finish));
}

}  // namespace elemwise::cuda
