#include "cuda/layout.h"

#include <stdexcept>

#include "cuda/forms.h"
#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

// A thread adds no more rows than this one after the other, which bounds the error of a column.
constexpr int64_t kMostDepth = 256;
// An input with more bytes than this may have left the cache when it is read again.
constexpr int64_t kCachedBytes = 2 << 20;

// Rows that read the same part of a large input, as the heads of a mask do, go next to each other.
void order_for_reuse(Task& task) {
  const int first = std::max(task.row_rank, 1);
  for (const Operand& input : task.inputs) {
    int dim = first;
    while (dim < task.rank() && input.strides[dim] != 0) ++dim;
    if (input.is_iota() || !input.varies(0, first) || dim == first || dim == task.rank() ||
        task.count(0, dim) * size_of(input.dtype) < kCachedBytes)
      continue;
    return task.swap_dims(first, dim);
  }
}

bool needs_wide_indices(const Task& task, const Device& device) {
  bool does = device.is_huge(task) || task.choices > INT32_MAX;
  for (const Operand* operand : task.operands()) {
    int64_t reach =
        operand->is_iota() ? operand->start_bound + std::abs(operand->address.offset) : 0;
    for (int dim = 0; dim < task.rank(); ++dim)
      reach += (task.sizes[dim] - 1) * operand->spacing(dim);
    does |= reach + task.choices * std::abs(operand->strides.back()) > INT32_MAX;
  }
  return does;
}

Layout layout_of_algorithm(Task& task, const Device& device) {
  if (task.algorithm.kind == Algorithm::Kind::kScan) return scan_layout(task, device);
  if (task.algorithm.kind != Algorithm::Kind::kProgram) return look_up_layout(task, device);
  return task.reduces_rows() ? row_layout(task, device).value() : map_layout(task, device);
}

}  // namespace

int64_t Layout::blocks(const Task& task) const {
  const int64_t rows = task.row_count(), tile = kWarp * tiling.rows;
  const int64_t bands = tiling.order == Rows::kLooped ? rows / task.sizes[task.row_rank] * slices
                        : tiling.order == Rows::kAdjacent
                            ? ceil_div(rows, tiling.rows)
                            : rows / tile * kWarp + std::min<int64_t>(rows % tile, kWarp);
  const int64_t groups = round_up(bands, tiling.stack) * parts,
                count =
                    ceil_div(groups, (tiling.slots > 1 ? kWarp : tiling.threads) / tiling.lanes);
  if (count > INT32_MAX)
    throw std::length_error("elemwise: the result has too many elements for one CUDA grid");
  return count;
}

void Layout::slice_rows(const Task& task, int64_t count) {
  const int64_t height = task.sizes[task.row_rank], columns = parts * task.row_count() / height,
                wanted = ceil_div(height, std::max<int64_t>(count / columns, 1));
  tiling.order = Rows::kLooped;
  depth = round_up(std::clamp<int64_t>(wanted, 2, kMostDepth), tiling.rows);
  slices = ceil_div(height, depth);
}

Layout choose_layout(Task& task, const Device& device) {
  if (task.reduces_rows() && !task.has_sums() && !task.has_role(Role::kOfParts)) {
    Task reordered = task;
    order_for_reuse(reordered);
    if (row_layout(reordered, device)) task = std::move(reordered);
  }
  Layout layout = layout_of_algorithm(task, device);
  Tiling& tiling = layout.tiling;
  for (Operand& input : task.inputs) {
    if (tiling.order == Rows::kAdjacent && tiling.rows > 1 &&
        has_columns_in_packets(task, input, tiling.rows))
      input.role = Role::kTransposed;
  }
  tiling.rank = task.rank();
  tiling.row_rank = task.row_rank;
  tiling.is_wide = needs_wide_indices(task, device);
  tiling.is_ragged = task.length() % tiling.run != 0;
  // With these known, the compiler can tell where each position of a run lies.
  for (int dim = 0; dim < std::min(task.row_rank - 1, kFixedDims) && !layout.is_general; ++dim)
    tiling.fixed_sizes[dim] = task.sizes[dim] <= 4 ? task.sizes[dim] : 0;
  return layout;
}

}  // namespace elemwise::cuda
