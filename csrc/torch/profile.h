// Gives calls their names in torch.profiler, and keeps the counts and times of te.profile.
//
// A thread is always at some *position*: in a labelled call or in none, and busy with one activity.
// Whenever that changes, the time since the last change is added to the position that ends. So the
// times of a profile add up to its length, and none is counted twice.
#pragma once

#include <ATen/record_function.h>

#include <atomic>
#include <chrono>
#include <deque>
#include <map>
#include <mutex>

#include "ir/runner.h"

namespace elemwise {

// What a call is known by. There is one for each name and place, and it is never freed.
struct Label {
  std::string name;
  std::string place;  // a file and a line, or empty
  std::string event;  // the name in torch.profiler
  const Label* backward;

  bool is_backward() const { return backward == this; }
  // It stands for one of our ops, where no function of the user's is known.
  bool is_op() const { return name.rfind("elemwise::", 0) == 0; }
};

const Label& label_of(std::string_view name, std::string_view place = {});

enum class Activity : uint8_t {
  kNone,
  kPass,
  kProductPass,
  // These are PyTorch's ops.
  kProduct,
  kAttention,
  kConvolution,
  kOtherOp,
};

struct Position {
  const Label* label = nullptr;
  Activity activity = Activity::kNone;
  const char* op = nullptr;  // the name of PyTorch's, which is never freed

  bool operator<(const Position& other) const {
    return std::tie(label, activity, op) < std::tie(other.label, other.activity, other.op);
  }
};

// It follows the thread that starts it, and the threads to which PyTorch hands that thread's state,
// as autograd does.
class Profile {
 public:
  struct Counts {
    int64_t calls = 0;
    int64_t runs = 0;  // of programs and plans
    int64_t passes = 0, bytes = 0;
  };
  // A label, a topic and a text.
  using Note = std::tuple<const Label*, std::string, std::string>;
  struct Totals {
    std::map<Position, double> seconds;
    std::map<const Label*, Counts> counts;
    std::map<Note, int64_t, std::less<>> notes;
  };

  // With `on_gpu`, times are those of the current CUDA stream, if this build can take them.
  static std::shared_ptr<Profile> start(bool on_gpu);
  void stop();
  // It may be called before `stop`. It waits for the GPU, unless a CUDA graph is being captured.
  Totals totals();
  bool is_on_gpu() const { return timer_ != nullptr; }

  // These do nothing after `stop`.
  void leave(const Position& position);
  void count(const Label* label, const Counts& counts);
  void note(const Label* label, std::string_view topic, std::string_view text);

 private:
  void take_from_timer(bool waits);

  std::mutex lock_;
  std::atomic<bool> is_open_ = true;
  Totals totals_;
  std::chrono::steady_clock::time_point last_change_;
  std::unique_ptr<StreamTimer> timer_;
  std::deque<Position> untimed_;  // one for each interval that the timer has yet to give
};

// Whether a Profile follows this thread.
bool is_profiled();
// Whether anything else, such as torch.profiler, wants to see each op.
bool has_observer();
// That of the call which this thread is in, or null.
const Label* current_label();

// These add to each profile that follows this thread.
void count_runs(int64_t runs);
void note(const Label& label, std::string_view topic, std::string_view text);

// Puts the thread at a position for as long as it lives.
class PositionScope {
 public:
  explicit PositionScope(const Position& position);
  PositionScope(const PositionScope&) = delete;
  ~PositionScope();

 private:
  const Position outer_;
};

// Is held around one call, or several that run together. With a null label it does nothing.
class LabelScope {
 public:
  explicit LabelScope(const Label* label, int64_t calls = 1);

 private:
  std::optional<PositionScope> position_;
  std::optional<at::RecordFunction> event_;
};

// Is held around one pass, or several that run together. It counts each element of each operand
// once.
class PassScope {
 public:
  explicit PassScope(c10::ArrayRef<Job> jobs);
  PassScope(const Program& program, const Loop& loop) : PassScope(Job{&program, &loop}) {}
  // The operand at `table` is read or written at as many places as there are in the loop.
  PassScope(Activity activity, const Loop& loop, c10::ArrayRef<DType> dtypes, int table);

 private:
  void open(Activity activity, int64_t passes, int64_t bytes);

  std::optional<PositionScope> position_;
};

}  // namespace elemwise
