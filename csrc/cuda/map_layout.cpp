// The layouts of programs that reduce no whole rows, and of look-ups.
#include <numeric>

#include "cuda/forms.h"
#include "cuda/layout.h"
#include "cuda/traits.h"
#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

// Up to this many elements a launch takes longer than any indexing, so all layouts of a program
// share a kernel, which has this rank or else that of its loop.
constexpr int64_t kFewElements = 1 << 15;
constexpr int kSharedRank = 4;
// A look-up in a table takes about as long as steps of this weight.
constexpr int kTableWeight = 8;
// A transposed input must be this long both ways to be worth loading in squares.
constexpr int kShortestSide = 16;
// The registers' bytes for the inputs that a thread's rows share.
constexpr int kColumnBytes = 192;

// Each group takes one stretch of a row, or of a few rows.
Layout cut_rows(const Task& task, int run, int runs, int lanes) {
  Layout layout;
  layout.tiling.run = run;
  layout.tiling.runs = runs;
  layout.tiling.lanes = lanes;
  layout.tiling.has_parts = true;
  layout.parts = ceil_div(task.length(), layout.part_length());
  return layout;
}

Layout general_layout(Task& task) {
  std::vector<int> dims(std::max(task.rank(), kSharedRank));
  std::iota(dims.begin(), dims.end(), 0);
  task.select_dims(dims);
  task.row_rank = task.rank();
  Layout layout = cut_rows(task, 1, 1, kWarp);
  layout.is_general = true;
  return layout;
}

// The small tasks of a batch may add up to much. Dense ones have few layouts, and so few kernels.
bool takes_general_kernel(const Task& task, const Device& device) {
  const auto is_dense = [](const Operand* x) { return x->strides[0] == 0 || x->strides[0] == 1; };
  const std::vector<const Operand*> all = task.operands();
  return device.elements_of(task) <= kFewElements &&
         !(device.is_batched && task.rank() == 1 && std::all_of(all.begin(), all.end(), is_dense));
}

// Gives the runs with which a thread loads so many bytes at a time.
int runs_for(int bytes, int run, const Traits& traits) {
  return bytes / std::max(run * traits.input_bytes, 1);
}

int affordable(int runs, int run, const Traits& traits) {
  return power_of_two_to(std::min(runs, traits.most_elements() / run));
}

Layout layout_of_column_sums(const Task& task, const Device& device) {
  const Traits traits(task);
  const int run = run_for_outputs(task, traits.usual_run());
  Layout layout = cut_rows(task, run, 1, std::max(task.longest_span() / run, 1));
  layout.tiling.rows = affordable(std::min(runs_for(128, run, traits), 8), run, traits);
  layout.slice_rows(task, device.multiprocessors * 512 / layout.tiling.lanes);
  return layout;
}

// Two operands whose elements alternate become one, with elements of twice the size.
void join_pairs(std::vector<Operand>& operands) {
  for (size_t i = 0; i < operands.size(); ++i) {
    Operand& first = operands[i];
    const int size = size_of(first.dtype);
    const auto follows = [&](const Operand& x) {
      return x.address.base == first.address.base &&
             x.address.offset == first.address.offset + size && x.dtype == first.dtype &&
             x.strides == first.strides && x.role == Role::kMemory;
    };
    const auto second = std::find_if(operands.begin(), operands.end(), follows);
    if (second == operands.end() || first.role != Role::kMemory || size == 8 ||
        first.address.alignment() < 2 * size ||
        std::any_of(first.strides.begin(), first.strides.end(), [](int64_t x) { return x % 2; }))
      continue;
    for (int64_t& stride : first.strides) stride /= 2;
    first.dtype = twice_as_wide(first.dtype);
    first.role = Role::kFirstOfPair;
    *second = first;
    second->role = Role::kSecondOfPair;
    first.partner = second - operands.begin();
    second->partner = i;
  }
}

// Gives the dimension, other than the first, along which some input is contiguous, or else 0.
int transposed_dim(const Task& task, int& size) {
  for (const Operand& input : task.inputs) {
    const int dim = input.contiguous_dim();
    size = size_of(input.dtype);
    if (input.role == Role::kMemory && input.spacing(0) > 1 && dim != task.rank() &&
        std::min(task.sizes[0], task.sizes[dim]) >= kShortestSide)
      return dim;
  }
  return 0;
}

// Each thread takes a square, and turns it in its registers. A block's squares make a square too.
Layout transposing_layout(Task& task, int dim, int size) {
  task.swap_dims(1, dim);
  task.row_rank = 1;
  const Traits traits(task);
  const int side = affordable(std::min(8, kPacketBytes / size), 1, traits);
  const int run = run_for_outputs(task, affordable(std::min(traits.usual_run(), 8), side, traits));
  Layout layout = cut_rows(task, run, 1, run == 1 ? 16 : 4);
  layout.tiling.rows = side;
  layout.tiling.order = Rows::kAdjacent;
  layout.tiling.stack = 16;
  layout.tiling.threads = 256;
  return layout;
}

// Where runs do not fit rows, they can go on into the next row. An operand that is not dense is
// then found for each element, which pays unless rows are long and such operands many.
bool keeps_rows(Task& task, int run) {
  task.row_rank = task.rank();
  const auto is_gathered = [&](const Operand& x) {
    return form_of(task, x, run).packet == 0 && x.varies(0, task.rank());
  };
  return task.sizes[0] % run == 0 ||
         (task.sizes[0] >= 128 &&
          (std::any_of(task.outputs.begin(), task.outputs.end(), is_gathered) ||
           std::count_if(task.inputs.begin(), task.inputs.end(), is_gathered) > 3));
}

bool gains_by_table(const Task& task, const Traits& traits) {
  int varying_bytes = 0;
  for (const Operand& input : task.inputs)
    varying_bytes += input.varies(0, task.rank()) * size_of(input.dtype);
  // A check might fail on a byte that the table has and the input has not.
  const auto forbids = [](const Node& node) {
    return node.is_step() && (checks(node.op) || reduces(node.op));
  };
  return varying_bytes == 1 && task.outputs.size() == 1 && size_of(task.outputs[0].dtype) == 1 &&
         traits.weight > kTableWeight &&
         std::none_of(task.program.nodes.begin(), task.program.nodes.end(), forbids);
}

// Whether a thread has much to do before its first element, which its runs can share.
bool has_much_to_share(const Task& task, const Traits& traits) {
  return task.row_rank < task.rank() &&
         traits.row_weight + traits.row_inputs + traits.column_bytes / 2 >= 4;
}

// One packet for each thread keeps the memory busy. More are for threads that are short of time.
int runs_of_thread(const Task& task, const Traits& traits, int run) {
  int runs = std::min(runs_for(kPacketBytes, run, traits), run == 1 ? 8 : 4);
  if (traits.weight >= 2 * (traits.input_bytes + traits.widest_output) &&
      run * traits.input_bytes <= 2 * kPacketBytes)
    runs = std::max(runs, run == kPacketBytes ? 2 : 4);
  // The inputs of a stencil overlap, so they have fewer bytes on their way than it seems.
  if (run == 1 && traits.widest_input < 8) runs = std::max(runs, 4);
  if (task.guard >= 0) runs = std::max(runs, 2);
  if (has_much_to_share(task, traits)) runs = traits.column_bytes != 0 ? 4 : std::min(64 / run, 16);
  return affordable(runs, run, traits);
}

Layout usual_layout(Task& task, const Device& device) {
  const Traits traits(task);
  const int columns = std::max(kColumnBytes / std::max(traits.column_bytes, 1), 4);
  int run = std::min<int>(traits.usual_run(), power_of_two_to(columns));
  // A span never crosses a row's end, so with spans all rows can pass for one.
  task.row_rank = !task.program.has_spans() && keeps_rows(task, run) ? 1 : task.rank();
  run = run_for_outputs(task, run);
  const bool uses_table = gains_by_table(task, traits);
  const int runs = uses_table                  ? 4
                   : device.is_filled_by(task) ? runs_of_thread(task, traits, run)
                                               : 1;
  const bool has_short_rows = task.length() < run * runs * kWarp,
             goes_down =
                 task.row_rank < task.rank() && (has_short_rows || traits.column_bytes != 0);
  // A thread that keeps to its columns loads what they share only once.
  Layout layout = goes_down ? cut_rows(task, run, 1, 1) : cut_rows(task, run, runs, kWarp);
  Tiling& tiling = layout.tiling;
  tiling.uses_table = uses_table;
  if (uses_table) tiling.threads = 256;
  if (goes_down) {
    tiling.rows = power_of_two_to(std::min<int64_t>({runs, 4, task.row_count()}));
    if (layout.parts >= kWarp) tiling.order = Rows::kAdjacent;
  } else if (run < kPacketBytes && traits.is_light(run * runs / 2) && !device.is_huge(task)) {
    tiling.blocks = kResidentThreads / tiling.threads;
  }
  return layout;
}

}  // namespace

// All positions make one row, so the last dimension, which the indices choose on, numbers the rows.
Layout look_up_layout(const Task& task, const Device& device) {
  const bool gathers = task.algorithm.kind == Algorithm::Kind::kGather;
  const Operand &table = gathers ? task.inputs[0] : task.outputs[0], &indices = task.inputs[1];
  int run = kPacketBytes / size_of(table.dtype);
  const bool has_whole_runs = indices.strides[0] == 0 && table.spacing(0) == 1;
  if (has_whole_runs) {
    while (run > 1 && (task.sizes[0] % run != 0 || !moves_in_packets(task, table, run))) run /= 2;
  } else {
    run = gathers ? std::min(run, 4) : 1;
  }
  if (gathers) run = run_for_outputs(task, run);
  Layout layout = cut_rows(task, run, device.is_filled_by(task) ? 4 : 1, kWarp);
  layout.tiling.threads = 256;
  return layout;
}

Layout map_layout(Task& task, const Device& device) {
  if (task.has_sums()) return layout_of_column_sums(task, device);
  if (task.program.has_spans()) return usual_layout(task, device);
  if (takes_general_kernel(task, device)) return general_layout(task);
  join_pairs(task.inputs);
  join_pairs(task.outputs);
  int size;
  const int dim = transposed_dim(task, size);
  return dim != 0 ? transposing_layout(task, dim, size) : usual_layout(task, device);
}

}  // namespace elemwise::cuda
