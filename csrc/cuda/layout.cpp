#include "cuda/layout.h"

#include <numeric>
#include <stdexcept>

#include "cuda/forms.h"
#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

int tune(const char* name, int usual) {  // TUNE
  const char* const text = std::getenv(name);
  return text && *text ? std::atoi(text) : usual;
}

// Up to this many elements a launch takes longer than any indexing, so all layouts of a program
// without reductions share a kernel, which has this rank or else that of its loop.
constexpr int64_t kFewElements = 1 << 15;
constexpr int kSharedRank = 4;
// A costly step has about this many times the code of a cheap one.
constexpr int kCostlyWeight = 8;
// Past this weight for all of a thread's elements, compiling takes long and gains nothing.
constexpr int kMostWeight = 1024;
// A look-up in a table takes about as long as steps of this weight.
constexpr int kTableWeight = 8;
constexpr int kMostWarps = 32, kMostSlots = 256, kSharedBytes = 40 << 10;
// A thread adds no more rows than this one after the other, which bounds the error of a column.
constexpr int64_t kMostDepth = 256;

constexpr int64_t power_of_two_from(int64_t count) {
  return count <= 1 ? 1 : 2 * power_of_two_from((count + 1) / 2);
}
constexpr int64_t power_of_two_to(int64_t count) { return power_of_two_from(count / 2 + 1); }

// What the choice of a layout needs to know of a task. An operand is *full* if it changes along the
// first dimension, and from row to row.
struct Traits {
  int weight = 1;  // of the steps that change along the first dimension
  int input_bytes = 0, full_inputs = 0;
  int widest_input = 0, widest_output = 0;
  int column_bytes = 0;  // of the inputs that all rows share

  explicit Traits(const Task& task) {
    const int past_row = std::max(task.row_rank, 1);
    const bool has_one_row = task.count(past_row, task.rank()) == 1;
    for (const Operand& input : task.inputs) {
      if (input.is_iota() || input.strides[0] == 0) continue;
      if (!has_one_row && !input.varies(past_row, task.rank())) {
        column_bytes += size_of(input.dtype);
        continue;
      }
      ++full_inputs;
      input_bytes += size_of(input.dtype);
      widest_input = std::max(widest_input, size_of(input.dtype));
    }
    for (const Operand& output : task.outputs) {
      if (is_written_along_row(output, past_row))
        widest_output = std::max(widest_output, size_of(output.dtype));
    }
    std::vector<bool> varies;
    for (const Node& node : task.program.nodes) {
      bool does = node.kind == Node::Kind::kInput && task.inputs[node.operand].varies(0, past_row);
      for (int i = 0; i < node.arity(); ++i) does |= varies[node.args[i]];
      if (does && node.is_step()) weight += info(node.op).cost == Cost::Costly ? kCostlyWeight : 1;
      varies.push_back(does && !reduces_row(node));
    }
  }

  static bool is_written_along_row(const Operand& output, int row_rank) {
    return output.role == Role::kMemory && !output.is_summed && output.varies(0, row_rank);
  }

  int most_elements() const { return power_of_two_to(std::max(kMostWeight / weight, 1)); }
};

// Shortens a run until the outputs move in whole packets. The cache joins the pieces in which a
// warp reads, but not those in which it writes.
int run_for_outputs(const Task& task, int run, int least) {
  for (const Operand& output : task.outputs) {
    if (!Traits::is_written_along_row(output, task.row_rank)) continue;
    while (run > least && !moves_in_packets(task, output, run)) run /= 2;
  }
  return std::max(run, least);
}

// Whether most of what the task reads is contiguous from row to row, and not along a row.
bool has_rows_side_by_side(const Task& task) {
  if (task.sizes[task.row_rank] < 8) return false;
  int votes = 0;
  for (const Operand& input : task.inputs) {
    if (input.is_iota() || !input.varies(0, task.row_rank)) continue;
    const auto row_end = input.strides.begin() + task.row_rank;
    const bool is_dense = std::find(input.strides.begin(), row_end, 1) != row_end;
    if (*row_end != 0) votes += is_dense ? -1 : *row_end == 1;
  }
  return votes > 0;
}

bool has_checks(const Program& program) {
  return std::any_of(program.nodes.begin(), program.nodes.end(),
                     [](const Node& node) { return node.is_step() && checks(node.op); });
}

class Chooser {
 public:
  Chooser(Task& task, const Device& device)
      : task_(task),
        device_(device),
        traits_(task),
        elements_(std::max(task.element_count(), device.assumed_elements)),
        sums_columns_(task.has_sums() || task.has_role(Role::kColumnSums)),
        tiling_(layout_.tiling) {}

  // False if the rows must be cut into parts, and the task is not ready for that.
  bool share_rows() {
    const bool is_cut = task_.has_role(Role::kOfParts);
    const int span = task_.longest_span();
    const bool is_side_by_side = span <= 8 && has_rows_side_by_side(task_);
    const int64_t length = task_.length();
    int held = sums_columns_ ? tune("SUM_E", 16) : tune("ROW_E", traits_.input_bytes > 4 ? 16 : 32);
    held = std::min(held, traits_.most_elements());

    const int widest = std::max(traits_.widest_input, 1);
    int run = traits_.widest_output == 0 ? kPacketBytes / widest
                                         : std::min(kPacketBytes / traits_.widest_output,
                                                    tune("ROW_IN", 2) * kPacketBytes / widest);
    run = std::min<int64_t>({run, held, power_of_two_from(length)});
    run = is_side_by_side ? std::max(run, span) : run_for_outputs(task_, run, least_run());
    const int64_t runs = ceil_div(length, run);
    int each = std::clamp(held / run, 1, 16);

    int lanes = 1;
    if (is_side_by_side) {
      // A warp then reads no less than a sector from each position.
      const int most = std::min(widest, 4);
      const auto blocks = [&] { return task_.row_count() * lanes / kWarp; };
      while (lanes < most && runs > lanes * each &&
             (runs > lanes * each * kMostWarps || blocks() < device_.multiprocessors))
        lanes *= 2;
    } else {
      const int64_t contiguous = std::min<int64_t>(runs, tune("ROW_BYTES", 128) / (run * widest));
      lanes = std::min<int64_t>(
          power_of_two_from(std::max<int64_t>({ceil_div(runs, each), contiguous, span / run})),
          kWarp);
    }
    const int64_t stretches = ceil_div(runs, lanes * each), most_slots = slots_with_room(lanes);
    const int64_t most_warps = std::min<int64_t>(
        sums_columns_ || is_side_by_side && held * traits_.input_bytes > 64 ? 16 : kMostWarps,
        most_slots);
    layout_.warps = layout_.filled_slots = stretches;
    if (stretches == 1) {
      each = ceil_div(runs, lanes);
      if (!is_cut && !is_side_by_side && is_large() && !sums_columns_)
        tiling_.rows = std::clamp(tune("SHORT_E", held) / (each * run), 1, 4);
    } else if (is_cut && (stretches > most_warps || !is_side_by_side)) {
      layout_.warps = layout_.filled_slots =
          std::min({stretches, most_slots, int64_t{tune("PART_W", 8)}});
      layout_.parts = ceil_div(stretches, layout_.warps);
      tiling_.has_parts = true;
      tiling_.stack = kWarp / lanes;
    } else if (stretches > most_warps) {
      const bool has_few_rows = task_.row_count() < device_.multiprocessors / 2 && length > 1 << 16;
      if (stretches > most_slots || is_side_by_side || sums_columns_ || has_few_rows) return false;
      tiling_.streams = true;
      layout_.warps = std::min<int64_t>(most_warps, tune("STREAM_W", 32));
    }
    tiling_.run = run;
    tiling_.runs = each;
    tiling_.lanes = lanes;
    tiling_.slots = power_of_two_from(layout_.filled_slots);
    tiling_.threads =
        tiling_.slots > 1 ? kWarp * power_of_two_from(layout_.warps) : tune("ROW_T", 128);
    tiling_.blocks = std::max(tune("ROW_RES", 0) / tiling_.threads, 1);
    if (sums_columns_) {
      const int resident = tune("SUM_RES", 512);
      tiling_.blocks = std::max(resident / tiling_.threads, 1);
      const int64_t threads = tiling_.slots > 1 ? kWarp * layout_.warps : tiling_.threads;
      slice_rows(std::max<int64_t>(resident / threads, 1) * threads / (lanes * layout_.warps));
    }
    return !(sums_columns_ && is_side_by_side);
  }

  Layout choose() {
    if (task_.reduces_rows()) {
      share_rows();
    } else if (sums_columns_) {
      sum_columns();
    } else if (elements_ <= kFewElements && !task_.program.has_spans()) {
      take_any_layout();
    } else if (!transpose()) {
      map();
    }
    finish();
    return layout_;
  }

 private:
  bool is_large() const { return elements_ >= device_.multiprocessors * 8192; }

  // A span must lie within a warp, and a pair that is packed within a thread.
  int least_run() const {
    const int span = task_.longest_span();
    return std::max(span / kWarp, std::min(span, 2));
  }

  int usual_run() const {
    const int widest = std::max({traits_.widest_input, traits_.widest_output, 1});
    const int run = std::min(kPacketBytes / std::max(traits_.widest_output, 1),
                             tune("MAP_IN", 2) * kPacketBytes / widest);
    return std::min(traits_.widest_output == 0 ? kPacketBytes / widest : run,
                    traits_.most_elements());
  }

  // Gives the runs that a thread takes, so that enough bytes are on their way at all times.
  int runs_in_flight(int run, int bytes) const {
    if (!is_large()) return 1;
    const int wanted = bytes / std::max(run * traits_.input_bytes, 1);
    return power_of_two_to(std::max(
        std::min({wanted, run * traits_.input_bytes < 16 ? tune("MAP_K2", 8) : tune("MAP_K", 4),
                  traits_.most_elements() / run}),
        1));
  }

  int64_t slots_with_room(int lanes) const {
    int64_t bytes = 0;
    for (const Node& node : task_.program.nodes) bytes += reduces_row(node) * size_of(node.type);
    bytes *= kWarp / lanes * (sums_columns_ ? 2 : 1);
    return power_of_two_to(std::clamp<int64_t>(kSharedBytes / bytes, 1, kMostSlots));
  }

  // Each multiprocessor gets so many groups, which all run at once.
  void slice_rows(int64_t groups_of_each) {
    const int64_t height = task_.sizes[task_.row_rank],
                  columns = layout_.parts * task_.row_count() / height,
                  slices = std::max<int64_t>(groups_of_each * device_.multiprocessors / columns, 1);
    tiling_.order = Rows::kLooped;
    layout_.depth =
        round_up(std::clamp<int64_t>(ceil_div(height, slices), 2, kMostDepth), tiling_.rows);
    layout_.slices = ceil_div(height, layout_.depth);
  }

  // Each group takes one stretch of a row, or of a few rows.
  void cut_rows(int run, int runs, int lanes) {
    tiling_.run = run;
    tiling_.runs = runs;
    tiling_.lanes = lanes;
    tiling_.has_parts = true;
    layout_.parts = ceil_div(task_.length(), run * runs * lanes);
  }

  void take_any_layout() {
    std::vector<int> dims(std::max(task_.rank(), kSharedRank));
    std::iota(dims.begin(), dims.end(), 0);
    task_.select_dims(dims);
    task_.row_rank = task_.rank();
    layout_.is_general = true;
    cut_rows(1, 1, kWarp);
  }

  void sum_columns() {
    const int run = run_for_outputs(task_, usual_run(), least_run());
    cut_rows(run, 1, std::max(task_.longest_span() / run, 1));
    tiling_.rows = runs_in_flight(run, tune("COL_BYTES", 64));
    slice_rows(tune("COL_RES", 1024) / tiling_.lanes);
  }

  // Each thread takes a square, and turns it in its registers.
  bool transpose() {
    if (task_.row_rank != 0 || task_.sizes[0] < 16) return false;
    for (const Operand& input : task_.inputs) {
      const int dim =
          std::find(input.strides.begin(), input.strides.end(), 1) - input.strides.begin();
      if (input.is_iota() || input.strides[0] <= 1 || dim == task_.rank() || task_.sizes[dim] < 16)
        continue;
      std::vector<int> dims(task_.rank());
      std::iota(dims.begin(), dims.end(), 0);
      std::swap(dims[1], dims[dim]);
      const int side = std::min(8, kPacketBytes / size_of(input.dtype));
      task_.select_dims(dims);
      task_.row_rank = 1;
      const int run = run_for_outputs(
          task_, std::min({usual_run(), 8, std::max(traits_.most_elements() / side, 1)}), 1);
      cut_rows(run, 1, run == 1 ? 16 : tune("TR_L", 8));
      tiling_.rows = side;
      tiling_.order = Rows::kAdjacent;
      tiling_.stack = tune("TR_STACK", 16);
      tiling_.threads = tune("TR_T", 256);
      for (Operand& other : task_.inputs) {
        if (has_columns_in_packets(other)) other.role = Role::kTransposed;
      }
      return true;
    }
    return false;
  }

  bool has_columns_in_packets(const Operand& input) const {
    const int size = size_of(input.dtype), rows = tiling_.rows;
    bool is_aligned = input.address.alignment % std::min(rows * size, kPacketBytes) == 0 &&
                      task_.sizes[1] % rows == 0;
    for (int dim = 0; dim < task_.rank(); ++dim)
      is_aligned &= dim == 1 || input.strides[dim] % rows == 0;
    return is_aligned && input.role == Role::kMemory && input.strides[0] > 1 &&
           input.strides[1] == 1 && task_.guard < 0;
  }

  void map() {
    // The columns that a thread keeps must leave it registers.
    int run = std::min<int>(
        usual_run(),
        power_of_two_to(std::max(tune("COL_REGS", 96) / std::max(traits_.column_bytes, 1), 4)));
    if (task_.program.has_spans()) {
      // A span never crosses a row's end, so all rows can pass for one.
      task_.row_rank = task_.rank();
    } else {
      task_.row_rank = task_.sizes[0] % run == 0 || needs_rows(run) ? 1 : task_.rank();
    }
    run = run_for_outputs(task_, run, least_run());
    const int runs = runs_in_flight(run, tune("MAP_BYTES", 64));
    const bool has_short_rows = task_.length() < run * runs * kWarp;
    const bool has_many_rows = task_.row_count() >= runs * kWarp;
    tiling_.threads = tune("MAP_T", 128);
    if (task_.rank() > task_.row_rank &&
        (has_short_rows || (traits_.column_bytes != 0 && has_many_rows))) {
      // A thread keeps to its columns, and so loads what they share only once.
      cut_rows(run, 1, 1);
      tiling_.rows = runs;
    } else {
      cut_rows(run, runs, kWarp);
    }
    if (gains_by_table()) {
      tiling_.uses_table = true;
      tiling_.threads = 256;
    }
    tiling_.blocks = std::max(tune("MAP_RES", 0) / tiling_.threads, 1);
  }

  // Where runs do not fit rows, they can go on into the next row. An operand that is not dense is
  // then found for each element, which pays unless rows are long and such operands many.
  bool needs_rows(int run) const {
    Task flat = task_;
    flat.row_rank = flat.rank();
    const auto is_gathered = [&](const Operand& x) {
      return form_of(flat, x, run).packet == 0 && x.varies(0, flat.rank());
    };
    return task_.sizes[0] >= 128 &&
           (std::any_of(flat.outputs.begin(), flat.outputs.end(), is_gathered) ||
            std::count_if(flat.inputs.begin(), flat.inputs.end(), is_gathered) > 3);
  }

  // A check might fail on a byte that the table has and the input has not.
  bool gains_by_table() const {
    int varying = 0;
    for (const Operand& input : task_.inputs) {
      if (input.varies(0, task_.rank())) varying += size_of(input.dtype);
    }
    return varying == 1 && task_.outputs.size() == 1 && size_of(task_.outputs[0].dtype) == 1 &&
           traits_.weight > tune("TABLE", kTableWeight) && !task_.program.has_spans() &&
           !has_checks(task_.program);
  }

  // Positions run past the end of a row, and a divisor needs its top bit clear.
  bool needs_wide_indices() const {
    bool does = elements_ > 1 << 30;
    for (const Operand* operand : task_.operands()) {
      const int64_t first = operand->is_iota() ? operand->address.offset : 0;
      int64_t reach = first;
      for (int dim = 0; dim < task_.rank(); ++dim)
        reach += (task_.sizes[dim] - 1) * operand->strides[dim];
      does |= reach > INT32_MAX;
    }
    return does;
  }

  int64_t band_count() const {
    const int64_t rows = task_.row_count(), tile = kWarp * tiling_.rows;
    if (tiling_.order == Rows::kLooped) return rows / task_.sizes[task_.row_rank] * layout_.slices;
    if (tiling_.order == Rows::kAdjacent) return ceil_div(rows, tiling_.rows);
    return rows / tile * kWarp + std::min<int64_t>(rows % tile, kWarp);
  }

  void finish() {
    tiling_.rank = task_.rank();
    tiling_.row_rank = task_.row_rank;
    tiling_.is_wide = needs_wide_indices();
    tiling_.is_ragged = task_.length() % tiling_.run != 0;
    for (int dim = 0; dim < std::min(task_.row_rank - 1, kFixedDims) && !layout_.is_general; ++dim)
      tiling_.fixed_sizes[dim] = task_.sizes[dim] <= 4 ? task_.sizes[dim] : 0;
    if (tiling_.has_parts)
      layout_.part_length = layout_.warps * tiling_.runs * tiling_.lanes * tiling_.run;
    layout_.threads = tiling_.slots > 1 ? kWarp * layout_.warps : tiling_.threads;
    const int64_t groups = round_up(band_count(), tiling_.stack) * layout_.parts;
    layout_.blocks =
        ceil_div(groups, (tiling_.slots > 1 ? kWarp : tiling_.threads) / tiling_.lanes);
    if (layout_.blocks > INT32_MAX)
      throw std::length_error("elemwise: the result has too many elements for one CUDA grid");
  }

  Task& task_;
  const Device& device_;
  const Traits traits_;
  const int64_t elements_;
  const bool sums_columns_;
  Layout layout_;
  Tiling& tiling_;
};

}  // namespace

bool fits_one_launch(const Task& task, const Device& device) {
  Task copy = task;
  return Chooser(copy, device).share_rows();
}

Layout choose_layout(Task& task, const Device& device) { return Chooser(task, device).choose(); }

}  // namespace elemwise::cuda
