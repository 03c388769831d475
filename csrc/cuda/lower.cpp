#include "cuda/lower.h"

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
