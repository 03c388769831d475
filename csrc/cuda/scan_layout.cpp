// The layouts of scans. A block holds whole rows, or else the same part of a few.
#include "cuda/forms.h"
#include "cuda/layout.h"
#include "cuda/traits.h"
#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

// A thread holds at most so many bytes of inputs, and of the states of their positions.
constexpr int kBytesOfThread = 128;
// The totals of a block's runs take at most so many bytes, and so do those that it looks back at.
constexpr int kSharedBytes = 16 << 10;
constexpr int kUsualThreads = 256, kFewestThreads = 128;
// A block reads pieces of so many bytes from rows that are short, or lie side by side.
constexpr int kLineBytes = 128;
// With no more slices than this, many parts of a row run at once and wait for each other.
constexpr int kFewSlices = 16;
// A block waits for the slowest load of those before it, and loads from the cache are all quick. So
// blocks prefetch this far ahead, for each multiprocessor.
constexpr int64_t kPrefetchedBytes = 48 << 10;

// Gives the size of the op's State in kernels/scan_ops.h.
int state_bytes(const Task& task) {
  const int size = size_of(compute_type(task.outputs[0].dtype));
  const Scan::Op op = task.algorithm.scan;
  if (op == Scan::Op::kLogSumExp || op == Scan::Op::kRecurrence) return 2 * size;
  return op == Scan::Op::kProduct ? 8 : size;
}

class ScanChooser {
 public:
  ScanChooser(Task& task, const Device& device)
      : task_(task),
        device_(device),
        state_bytes_(state_bytes(task)),
        most_runs_(kSharedBytes / kUsualThreads / state_bytes_),
        tiling_(layout_.tiling) {
    for (const Operand& input : task.inputs) input_bytes_ += size_of(input.dtype);
    elements_ = power_of_two_to(kBytesOfThread / std::max(input_bytes_, state_bytes_));
    for (const Operand* operand : task.operands()) {
      if (operand->strides[0] == 0) continue;
      widest_ = std::max(widest_, size_of(operand->dtype));
      if (operand->spacing(0) > 1) adjacent_ = std::max(adjacent_, adjacent_rows(task, *operand));
    }
  }

  Layout choose() {
    adjacent_ > 1 ? take_rows_side_by_side() : take_dense_rows();
    // Single elements take fewer registers than packets, and more threads to keep the memory busy.
    const bool needs_threads = tiling_.run == 1 && state_bytes_ == 4;
    tiling_.blocks = kResidentThreads * (needs_threads ? 3 : 2) / 2 / tiling_.threads;
    tiling_.stack = tiling_.threads / tiling_.lanes;
    layout_.parts = ceil_div(task_.length(), layout_.part_length());
    layout_.slices = layout_.blocks(task_) / layout_.parts;
    tiling_.has_parts = layout_.parts > 1;
    if (tiling_.has_parts) choose_look_back();
    return layout_;
  }

 private:
  int at_most_length(int run) const {
    return std::min<int64_t>(run, power_of_two_from(task_.length()));
  }

  // Gives a row as many lanes as it needs, or as a block of so many groups has. The parts of a row
  // that is cut then have a length that is a power of two, as the order of a scan demands.
  void divide_row(int run, int runs, int least_lanes, int least_groups) {
    runs = std::min(runs, most_runs_ / tiling_.rows);
    const int64_t count = ceil_div(task_.length(), run),
                  lanes = std::max(ceil_div(count, runs), std::min<int64_t>(count, least_lanes));
    const bool has_room = 2 * runs * tiling_.rows <= most_runs_;
    tiling_.threads = kUsualThreads * (lanes * least_groups > kUsualThreads && has_room ? 2 : 1);
    tiling_.run = run;
    tiling_.lanes = power_of_two_from(std::min<int64_t>(lanes, tiling_.threads / least_groups));
    tiling_.runs = std::min<int64_t>(ceil_div(count, tiling_.lanes), runs);
  }

  void take_dense_rows() {
    const int run =
        run_for_outputs(task_, at_most_length(std::min(kPacketBytes / widest_, elements_)));
    divide_row(run, elements_ / run, kLineBytes / (run * widest_), 1);
    tiling_.threads = std::max<int>(tiling_.lanes, kFewestThreads);
    if (device_.is_filled_by(task_) && tiling_.lanes <= kWarp)
      tiling_.rows = std::clamp(std::min(elements_ / run, most_runs_) / tiling_.runs, 1, 4);
  }

  void take_rows_side_by_side() {
    tiling_.order = Rows::kAdjacent;
    int16_t& rows = tiling_.rows = std::min(kPacketBytes / widest_, most_runs_);
    for (const Operand* x : task_.operands()) {
      if (x->spacing(0) <= 1 || x->strides[1] == 0) continue;
      while (rows > 1 && !has_columns_in_packets(task_, *x, rows)) rows /= 2;
    }
    Operand& result = task_.outputs[0];
    if (rows > 1 && has_columns_in_packets(task_, result, rows)) result.role = Role::kTransposed;
    const int groups = std::min<int64_t>(
        {power_of_two_from(ceil_div(adjacent_, rows)), kLineBytes / (rows * widest_), kWarp});
    // Where few rows lie side by side, neighbouring lanes must take neighbouring positions.
    if (rows == 1 && adjacent_ * widest_ < 32) return divide_row(1, elements_, 1, groups);
    divide_row(at_most_length(elements_ / rows), 1, 1, groups);
  }

  void choose_look_back() {
    const int bits = layout_.parts <= 1 << 9 ? 9 : layout_.parts <= 1 << 18 ? 18 : 31;
    const bool has_room =
        ceil_div(bits, 3) * 7 * tiling_.stack * tiling_.rows * state_bytes_ <= kSharedBytes;
    tiling_.digit_bits = layout_.slices <= kFewSlices && has_room ? 3 : 1;
    tiling_.digits = ceil_div(bits, tiling_.digit_bits);
    const int64_t bytes_of_part = layout_.part_length() * task_.row_count() * input_bytes_;
    layout_.depth = device_.multiprocessors * kPrefetchedBytes / bytes_of_part;
  }

  Task& task_;
  const Device& device_;
  const int state_bytes_;
  const int most_runs_;   // of a thread
  int input_bytes_ = 0;   // at one position
  int elements_;          // of a thread
  int widest_ = 2;        // the size of an element, among the operands that change along a row
  int64_t adjacent_ = 1;  // the most rows that lie side by side in one of those
  Layout layout_;
  Tiling& tiling_;
};

}  // namespace

Layout scan_layout(Task& task, const Device& device) { return ScanChooser(task, device).choose(); }

int64_t words_between_parts(const Task& task, const Layout& layout) {
  return layout.blocks(task) * layout.tiling.stack * layout.tiling.rows * state_bytes(task) / 4;
}

}  // namespace elemwise::cuda
