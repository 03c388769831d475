// The layouts of tasks that reduce their rows.
#include "cuda/forms.h"
#include "cuda/layout.h"
#include "cuda/traits.h"
#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

constexpr int kMostWarps = 32, kMostSlots = 256, kSharedBytes = 40 << 10;
// The warps that share a part of a row that is cut.
constexpr int kWarpsOfPart = 8;
// The rows that a thread loads together, where they lie side by side.
constexpr int kAdjacentRows = 4;
// Where rows are streamed, the cache keeps about this much for each warp until it is read again.
constexpr int kCachedBytesOfWarp = 12 << 10;

// Whether most of what the task reads is contiguous from row to row, and not along a row.
bool has_rows_side_by_side(const Task& task) {
  if (task.longest_span() > 8) return false;
  int votes = 0;
  for (const Operand& input : task.inputs) {
    if (input.is_iota() || !input.varies(0, task.row_rank) || input.strides[task.row_rank] == 0)
      continue;
    votes += input.contiguous_dim() < task.row_rank ? -1 : adjacent_rows(task, input) >= 8;
  }
  return votes > 0;
}

class RowChooser {
 public:
  RowChooser(const Task& task, const Device& device)
      : task_(task),
        device_(device),
        traits_(task),
        is_side_by_side_(!task.has_sums() && has_rows_side_by_side(task)),
        tiling_(layout_.tiling) {}

  std::optional<Layout> choose() {
    const bool is_cut = task_.has_role(Role::kOfParts);
    hold(usual_elements());
    if (takes_adjacent_rows()) {
      tiling_.rows = kAdjacentRows;
      tiling_.order = Rows::kAdjacent;
      tiling_.run = std::min<int64_t>(32 / traits_.input_bytes, power_of_two_from(task_.length()));
      tiling_.run = power_of_two_to(std::min<int>(tiling_.run, 16));
      tiling_.runs = tiling_.lanes = 1;
    }
    const int64_t most_warps = std::min<int64_t>(
        task_.has_sums() || (is_side_by_side_ && !is_light()) ? kMostWarps / 2 : kMostWarps,
        slots_with_room());
    if (stretches() <= most_warps && (stretches() == 1 || !is_cut || is_side_by_side_)) {
      hold_whole_rows();
    } else if (is_cut) {
      cut_rows();
    } else if (!stream_rows(most_warps)) {
      return {};
    }
    tiling_.slots = power_of_two_from(layout_.filled_slots);
    if (tiling_.slots > 1) tiling_.threads = kWarp * power_of_two_from(layout_.warps);
    const int resident = resident_threads();
    tiling_.blocks = std::max(resident / tiling_.threads, 1);
    if (task_.has_sums()) {
      const int64_t threads =
          std::max<int64_t>(resident / layout_.threads(), 1) * layout_.threads();
      layout_.slice_rows(task_,
                         device_.multiprocessors * threads / (tiling_.lanes * layout_.warps));
    }
    return layout_;
  }

 private:
  int usual_elements() const {
    const bool needs_registers =
        task_.has_sums() || traits_.input_bytes > std::min(traits_.widest_input, 4);
    return std::min(needs_registers ? 16 : 32, traits_.most_elements());
  }

  bool is_light() const { return traits_.is_light(usual_elements()); }

  // Gives the threads that a multiprocessor must have room for, which bounds their registers.
  int resident_threads() const {
    if (task_.has_sums()) return kResidentThreads / 2;
    if (!is_light() || is_side_by_side_) return 0;
    return traits_.column_bytes > 2 ? kResidentThreads * 3 / 4 : kResidentThreads;
  }

  // Whether a thread is to take adjacent rows, which it can then load a packet at a time.
  bool takes_adjacent_rows() const {
    const auto varies = [&](const Operand& x) {
      return !x.is_iota() && x.varies(0, task_.row_rank);
    };
    const auto is_gathered = [&](const Operand& x) {
      return varies(x) && !has_columns_in_packets(task_, x, kAdjacentRows);
    };
    return is_side_by_side_ && is_light() &&
           device_.elements_of(task_) >= device_.multiprocessors << 16 &&
           task_.row_count() >= kWarp * kAdjacentRows && !task_.program.has_spans() &&
           std::none_of(task_.inputs.begin(), task_.inputs.end(), is_gathered) &&
           std::none_of(task_.outputs.begin(), task_.outputs.end(), varies);
  }

  // Chooses the runs and the lanes with which a thread holds about so many elements.
  void hold(int elements) {
    const int span = task_.longest_span();
    const int run =
        std::min<int64_t>({traits_.usual_run(), elements, power_of_two_from(task_.length())});
    tiling_.run = is_side_by_side_ ? std::max(run, span) : run_for_outputs(task_, run);
    tiling_.runs = std::clamp(elements / tiling_.run, 1, 16);
    tiling_.lanes = 1;
    if (is_side_by_side_) {
      // More lanes take longer rows and make more blocks, but must leave a warp whole sectors.
      const auto blocks = [&] { return task_.row_count() * tiling_.lanes / kWarp; };
      while (tiling_.lanes < std::min(traits_.widest_input, 4) && stretches() > 1 &&
             (stretches() > kMostWarps || blocks() < device_.multiprocessors))
        tiling_.lanes *= 2;
    } else {
      const int64_t of_line =
          std::min<int64_t>(run_count(), 128 / (tiling_.run * traits_.widest_input));
      const int64_t lanes = std::max<int64_t>({stretches(), of_line, span / tiling_.run});
      tiling_.lanes = power_of_two_from(std::min<int64_t>(lanes, kWarp));
      // A second warp would be mostly idle.
      if (stretches() == 2 && run_count() * tiling_.run <= kWarp * elements) tiling_.runs *= 2;
    }
  }

  int64_t run_count() const { return ceil_div(task_.length(), tiling_.run); }
  int64_t stretches() const { return ceil_div(run_count(), tiling_.lanes * tiling_.runs); }

  int64_t slots_with_room() const {
    int64_t bytes = 0;
    for (const Node& node : task_.program.nodes) bytes += reduces_row(node) * size_of(node.type);
    bytes *= kWarp / tiling_.lanes * tiling_.rows * (task_.has_sums() ? 2 : 1);
    return power_of_two_to(std::min<int64_t>(kSharedBytes / bytes, kMostSlots));
  }

  void hold_whole_rows() {
    layout_.warps = layout_.filled_slots = stretches();
    if (stretches() > 1) return;
    tiling_.runs = ceil_div(run_count(), tiling_.lanes);
    if (device_.is_filled_by(task_) && !is_side_by_side_ && !task_.has_sums() &&
        !task_.has_role(Role::kOfParts))
      tiling_.rows = std::clamp(usual_elements() / (tiling_.runs * tiling_.run), 1, 4);
  }

  void cut_rows() {
    layout_.warps = layout_.filled_slots =
        std::min<int64_t>({stretches(), slots_with_room(), kWarpsOfPart});
    layout_.parts = ceil_div(stretches(), layout_.warps);
    tiling_.has_parts = true;
    // Blocks that run together then read long pieces of memory.
    tiling_.stack = kWarp / tiling_.lanes;
    if (is_side_by_side_)
      tiling_.stack = std::clamp<int64_t>(power_of_two_to(task_.row_count() / tiling_.rows / 4),
                                          tiling_.stack, 1024);
  }

  // False if the rows are too long, or too few to go round.
  bool stream_rows(int64_t most_warps) {
    if (is_side_by_side_ || task_.has_sums()) return false;
    // An output may replace an input that another warp has yet to read.
    for (const Operand& output : task_.outputs) {
      if (output.varies(0, task_.row_rank) && !task_.shares_within_span(output)) return false;
    }
    if (task_.row_count() < device_.multiprocessors / 2 && task_.length() > 1 << 16) return false;
    // No value outlives its turn, so there are registers for more.
    if (is_light() && tiling_.run < kPacketBytes && task_.length() % tiling_.run == 0 &&
        !device_.is_huge(task_))
      hold(std::min(2 * usual_elements(), traits_.most_elements()));
    const int64_t bytes = task_.length() * traits_.input_bytes;
    layout_.filled_slots = stretches();
    layout_.warps =
        std::min(std::max<int64_t>(power_of_two_from(bytes / kCachedBytesOfWarp), 4), most_warps);
    tiling_.streams = true;
    return stretches() <= slots_with_room() && stretches() > 1;
  }

  const Task& task_;
  const Device& device_;
  const Traits traits_;
  const bool is_side_by_side_;
  Layout layout_;
  Tiling& tiling_;
};

}  // namespace

std::optional<Layout> row_layout(const Task& task, const Device& device) {
  return RowChooser(task, device).choose();
}

bool sums_rows_side_by_side(const Task& task) {
  return task.has_sums() && has_rows_side_by_side(task);
}

}  // namespace elemwise::cuda
