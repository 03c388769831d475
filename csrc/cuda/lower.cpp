#include "cuda/lower.h"

#include <utility>

#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

constexpr int64_t kScratchAlignment = 256;
// A task with fewer elements is quicker in one launch, however it reads them.
constexpr int64_t kFewElements = 1 << 17;

// A thread that took a row of 2 or 4 would load too little at a time. As spans, many fit in a run.
void turn_rows_into_spans(Task& task) {
  for (Node& node : task.program.nodes) {
    if (reduces_row(node)) node.span = task.length();
  }
}

bool is_full(const Task& task, const Operand& operand) {
  for (int dim = 0; dim < task.rank(); ++dim) {
    if (operand.strides[dim] == 0 && task.sizes[dim] != 1) return false;
  }
  return !operand.is_iota();
}

bool is_transposed(const Task& task, const Operand& operand) {
  return is_full(task, operand) && operand.strides[0] > 1 &&
         std::count(operand.strides.begin(), operand.strides.end(), 1) != 0;
}

bool has_two_layouts(const Task& task) {
  bool has_dense = false, has_transposed = false;
  for (const Operand* operand : task.operands()) {
    has_dense |= is_full(task, *operand) && operand->strides[0] == 1;
    has_transposed |= is_transposed(task, *operand);
  }
  return has_dense && has_transposed;
}

Task copying(const Dims& sizes, const Operand& from, const Operand& to) {
  Task task;
  task.sizes = sizes;
  const NodeId value = task.add_input(from);
  task.add_output(task.program.step(Op::cast, compute_type(to.dtype), to.dtype, {value}), to);
  task.order_by_memory();
  return task;
}

}  // namespace

void Lowering::lower(Task task) {
  const int past_row = std::max(task.row_rank, 1);
  const auto sums_row = [&](const Operand& x) { return x.is_summed && !x.varies(0, past_row); };
  if (std::any_of(task.outputs.begin(), task.outputs.end(), sums_row))
    return sum_along_rows(std::move(task));
  if (task.reduces_rows() && (task.length() == 2 || task.length() == 4) && !task.has_sums()) {
    turn_rows_into_spans(task);
    return emit(std::move(task));
  }
  if (task.reduces_rows() && device_.elements_of(task) >= kFewElements && has_two_layouts(task))
    return lower_in_one_layout(std::move(task));
  if (task.reduces_rows() ? needs_rounds(task) : task.row_rank != 0)
    return lower_by_rounds(std::move(task));
  task.has_sums() ? sum_down_columns(std::move(task)) : emit(std::move(task));
}

bool Lowering::needs_rounds(const Task& task) const {
  // As GroupNorm's weight does, an output may be summed along a row's start, and not along the
  // rest.
  const auto sums_start = [&](const Operand& x) { return x.is_summed && x.strides[0] == 0; };
  const auto& nodes = task.program.nodes;
  return !row_layout(task, device_) || sums_rows_side_by_side(task) ||
         std::any_of(nodes.begin(), nodes.end(), packs_row) ||
         (piece_length(task) != 0 && device_.elements_of(task) >= kFewElements) ||
         (!task.program.has_spans() &&
          std::any_of(task.outputs.begin(), task.outputs.end(), sums_start));
}

// A kernel with reductions can coalesce one layout only, so the transposed operands are copied.
void Lowering::lower_in_one_layout(Task task) {
  for (Operand& input : task.inputs) {
    if (!is_transposed(task, input)) continue;
    const Operand given = std::exchange(input, scratch(input.dtype, task.sizes));
    emit(copying(task.sizes, given, input));
  }
  std::vector<Task> copies;
  for (Operand& output : task.outputs) {
    if (!is_transposed(task, output)) continue;
    const Operand given = std::exchange(output, scratch(output.dtype, task.sizes));
    copies.push_back(copying(task.sizes, output, given));
  }
  lower(std::move(task));
  for (Task& copy : copies) emit(std::move(copy));
}

void Lowering::emit(Task task) {
  const Layout layout = choose_layout(task, device_);
  stages.push_back({std::move(task), layout});
}

Operand Lowering::scratch(DType dtype, const Dims& sizes, int first) {
  Operand operand{{Address::kScratch, scratch_bytes, kPacketBytes}, dtype, Dims(first)};
  int64_t count = 1;
  for (size_t dim = first; dim < sizes.size(); count *= sizes[dim++])
    operand.strides.push_back(sizes[dim] == 1 ? 0 : count);
  scratch_bytes += round_up(count * size_of(dtype), kScratchAlignment);
  return operand;
}

}  // namespace elemwise::cuda
