#include "cuda/lower.h"

#include <utility>

#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

constexpr int64_t kScratchAlignment = 256;
// A task with fewer elements is quicker in one launch, however it reads them.
constexpr int64_t kFewElements = 1 << 17;
// A task with so many elements, in rows of this length, hardly notices a further launch.
constexpr int64_t kManyElements = 1 << 24, kLongRow = 256;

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
  return is_full(task, operand) && operand.spacing(0) > 1 &&
         operand.contiguous_dim() != task.rank();
}

bool has_two_layouts(const Task& task) {
  bool has_dense = false, has_transposed = false;
  for (const Operand* operand : task.operands()) {
    has_dense |= is_full(task, *operand) && operand->spacing(0) == 1;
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

// Gives the positions at the start of each row past which all outputs are aligned, or 0 if there
// are none.
int positions_before_alignment(const Task& task) {
  for (int count = 0; count < kPacketBytes; ++count) {
    const auto is_aligned = [&](const Operand& x) {
      const int size = size_of(x.dtype);
      const auto keeps_alignment = [&](int64_t stride) {
        return stride * size % kPacketBytes == 0;
      };
      return x.strides[0] == 1 && x.address.alignment(count * size) == kPacketBytes &&
             std::all_of(x.strides.begin() + 1, x.strides.end(), keeps_alignment);
    };
    if (std::all_of(task.outputs.begin(), task.outputs.end(), is_aligned)) return count;
  }
  return 0;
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
  if (task.has_sums()) return sum_down_columns(std::move(task));
  if (task.row_rank == 0) write_start_of_rows(task);
  emit(std::move(task));
}

// Misaligned outputs, as those of a roll or a pad are, would be stored an element at a time. So in
// a large task the start of each row takes a launch of its own.
void Lowering::write_start_of_rows(Task& task) {
  if (device_.elements_of(task) < kManyElements || task.sizes[0] < kLongRow) return;
  const int count = positions_before_alignment(task);
  if (count == 0) return;
  Task start = task;
  start.narrow(0, count);
  emit(std::move(start));
  task.narrow(count, task.sizes[0]);
}

// Where rows are cut, a first launch clears the memory through which their parts pass totals on.
void Lowering::lower(const Scan& scan) {
  Task task({Algorithm::Kind::kScan, scan.op}, scan.loop, {scan.result, scan.terms, scan.factors});
  const Layout layout = choose_layout(task, device_);
  if (layout.parts > 1) {
    constexpr DType kInt64 = DType::kInt64;
    Task clear;
    clear.sizes = {words_between_parts(task, layout)};
    Operand totals = scratch(kInt64, clear.sizes);
    const NodeId zero = clear.program.constant(Number(int64_t{0}), kInt64);
    clear.add_output(clear.program.step(Op::cast, kInt64, kInt64, {zero}), totals);
    emit(std::move(clear));
    totals.strides = Dims(task.rank());
    task.inputs.push_back(totals);
  }
  stages.push_back({std::move(task), layout});
}

void Lowering::lower(const LookUp& look_up) {
  const bool gathers = look_up.op == LookUp::Op::kGather;
  const DType table = gathers ? raw_bits(look_up.table) : look_up.table;
  Task task({gathers ? Algorithm::Kind::kGather : Algorithm::Kind::kScatterAdd}, look_up.loop,
            {table, gathers ? table : look_up.terms, look_up.indices});
  task.row_rank = task.rank();
  std::vector<int> dims(task.rank() + 1);
  std::iota(dims.begin(), dims.end(), 0);
  task.select_dims(dims);
  task.choices = look_up.count;
  (gathers ? task.inputs : task.outputs)[0].strides.back() = look_up.stride / size_of(table);
  emit(std::move(task));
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
  Operand operand{{Address::kScratch, scratch_bytes, 0}, dtype, Dims(first)};
  int64_t count = 1;
  for (size_t dim = first; dim < sizes.size(); count *= sizes[dim++])
    operand.strides.push_back(sizes[dim] == 1 ? 0 : count);
  scratch_bytes += round_up(count * size_of(dtype), kScratchAlignment);
  return operand;
}

}  // namespace elemwise::cuda
