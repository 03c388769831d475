#include "torch/profile.h"

#include <ATen/ThreadLocalPythonObjects.h>

#include <pthread.h>

#include <algorithm>
#include <unordered_map>

#include "torch/backend.h"

namespace elemwise {
namespace {

using Clock = std::chrono::steady_clock;

// With none, nothing below looks at the thread's state. A forked child is followed by none.
std::atomic<int> open_profiles = 0;
const int kForkHandler = pthread_atfork(nullptr, nullptr, [] { open_profiles = 0; });

thread_local Position position;

// The profiles that follow a thread. They take the place of a Python object, since PyTorch hands
// those to its other threads, and does not insist that they end in order.
struct Followers : c10::SafePyObject {
  Followers() : SafePyObject(nullptr, nullptr) {}

  std::vector<std::shared_ptr<Profile>> profiles;
  at::CallbackHandle callback = at::INVALID_CALLBACK_HANDLE;
};

const std::string kFollowersKey = "te.profile";

const Followers* stored_followers() {
  using Objects = at::impl::ThreadLocalPythonObjects;
  if (!Objects::contains(kFollowersKey)) return nullptr;
  return static_cast<const Followers*>(Objects::get(kFollowersKey).get());
}

c10::ArrayRef<std::shared_ptr<Profile>> profiles() {
  if (open_profiles.load(std::memory_order_relaxed) <= 0) return {};
  const Followers* const followers = stored_followers();
  if (followers == nullptr) return {};
  return followers->profiles;
}

void count(const Label* label, const Profile::Counts& counts) {
  for (const auto& profile : profiles()) profile->count(label, counts);
}

Position move_to(const Position& next) {
  for (const auto& profile : profiles()) profile->leave(position);
  return std::exchange(position, next);
}

// Gives kNone for an event that is no op, such as a node of autograd's graph.
Activity activity_of(std::string_view event) {
  const size_t colons = event.find("::");
  if (colons == event.npos || event.find(' ') != event.npos) return Activity::kNone;
  if (event.substr(0, colons) == "elemwise") return Activity::kPass;
  const std::string_view op = event.substr(colons + 2);
  const auto has = [&](std::initializer_list<std::string_view> parts) {
    return std::any_of(parts.begin(), parts.end(),
                       [&](std::string_view part) { return op.find(part) != op.npos; });
  };
  if (has({"prepack", "unpack", "reorder", "convert", "upsample", "interp"}))
    return Activity::kOtherOp;
  if (has({"scaled_dot_product", "flash_attention", "efficient_attention", "cudnn_attention"}))
    return Activity::kAttention;
  if (has({"conv"})) return Activity::kConvolution;
  if (has({"linear", "matmul", "_mm", "addmm", "bmm", "addmv"}) || op == "mm" || op == "mv")
    return Activity::kProduct;
  return Activity::kOtherOp;
}

struct Op {
  const char* name;
  Activity activity;
};

const Op* op_of(std::string_view event) {
  static thread_local std::unordered_map<std::string_view, Op> known;
  if (const auto found = known.find(event); found != known.end()) return &found->second;
  const Activity activity = activity_of(event);
  if (activity == Activity::kNone) return nullptr;
  const std::string& name = label_of(event).name;  // this copy is never freed
  return &(known[name] = {name.c_str(), activity});
}

struct OpScope : at::ObserverContext {
  explicit OpScope(const Position& position) : scope(position) {}

  const PositionScope scope;
};

// An op belongs to the outermost one that is under way, except that a product, attention or a
// convolution is taken out of any other op.
std::unique_ptr<at::ObserverContext> before_op(const at::RecordFunction& event) {
  const bool is_in_other_op = position.activity == Activity::kOtherOp;
  if (position.activity != Activity::kNone && !is_in_other_op) return nullptr;
  const auto following = profiles();
  const Op* const op = following.empty() ? nullptr : op_of(event.name());
  if (op == nullptr) return nullptr;
  if (op->activity == Activity::kPass) {
    if (position.label != nullptr) return nullptr;
    const Label* const label = &label_of(op->name);
    count(label, {1});
    return std::make_unique<OpScope>(Position{label});
  }
  // On a GPU, two events for each view would slow the launches.
  const auto is_on_gpu = std::mem_fn(&Profile::is_on_gpu);
  if (op->activity == Activity::kOtherOp &&
      (is_in_other_op || std::any_of(following.begin(), following.end(), is_on_gpu)))
    return nullptr;
  return std::make_unique<OpScope>(Position{position.label, op->activity, op->name});
}

// Gives this thread other profiles, and has PyTorch call `before_op` while there are any.
template <class Change>
void change_followers(Change change) {
  auto next = std::make_shared<Followers>();
  if (const Followers* const last = stored_followers()) {
    next->profiles = last->profiles;
    next->callback = last->callback;
  }
  change(next->profiles);
  const bool has_callback = next->callback != at::INVALID_CALLBACK_HANDLE;
  if (next->profiles.empty()) {
    if (has_callback) at::removeCallback(next->callback);
    next = nullptr;
  } else if (!has_callback) {
    next->callback = at::addThreadLocalCallback(
        at::RecordFunctionCallback(before_op).scopes({at::RecordScope::FUNCTION}));
  }
  at::impl::ThreadLocalPythonObjects::set(kFollowersKey, std::move(next));
}

int64_t bytes_of(const Loop& loop, int operand, DType dtype) {
  int64_t bytes = size_of(dtype);
  for (int dim = 0; dim < loop.rank; ++dim)
    bytes *= loop.operands[operand].strides[dim] != 0 ? loop.sizes[dim] : 1;
  return bytes;
}

}  // namespace

const Label& label_of(std::string_view name, std::string_view place) {
  using Key = std::tuple<std::string, std::string>;
  static std::mutex lock;
  static auto& labels = *new std::map<Key, std::pair<Label, Label>, std::less<>>;
  const std::lock_guard locked(lock);
  if (const auto found = labels.find(std::tie(name, place)); found != labels.end())
    return found->second.first;
  auto& [forward, backward] = labels[Key(name, place)];
  forward = backward = {std::string(name), std::string(place), {}, &backward};
  forward.event = forward.is_op() ? forward.name : forward.name + " (fused)";
  backward.event = forward.is_op() ? "elemwise::fused" : forward.name + " (fused backward)";
  return forward;
}

std::shared_ptr<Profile> Profile::start(bool on_gpu) {
  const auto profile = std::make_shared<Profile>();
  if (on_gpu && cuda_library() != nullptr) profile->timer_ = cuda_library()->start_timer();
  change_followers([&](auto& profiles) { profiles.push_back(profile); });
  ++open_profiles;
  profile->last_change_ = Clock::now();
  return profile;
}

void Profile::stop() {
  leave(position);
  if (is_open_.exchange(false)) --open_profiles;
  change_followers([](auto& profiles) {
    const auto has_ended = [](const auto& profile) { return !profile->is_open_; };
    profiles.erase(std::remove_if(profiles.begin(), profiles.end(), has_ended), profiles.end());
  });
}

Profile::Totals Profile::totals() {
  for (const auto& profile : profiles()) profile->leave(position);
  const std::lock_guard locked(lock_);
  take_from_timer(true);
  return totals_;
}

void Profile::leave(const Position& ended) {
  constexpr size_t kIntervalsBetweenLooks = 256;
  const std::lock_guard locked(lock_);
  if (!is_open_) return;
  if (timer_ == nullptr) {
    const Clock::time_point now = Clock::now();
    totals_.seconds[ended] +=
        std::chrono::duration<double>(now - std::exchange(last_change_, now)).count();
  } else if (timer_->end_interval()) {
    untimed_.push_back(ended);
    if (untimed_.size() % kIntervalsBetweenLooks == 0) take_from_timer(false);
  }
}

void Profile::take_from_timer(bool waits) {
  if (timer_ == nullptr) return;
  for (const double seconds : timer_->take_intervals(waits)) {
    totals_.seconds[untimed_.front()] += seconds;
    untimed_.pop_front();
  }
}

void Profile::count(const Label* label, const Counts& counts) {
  const std::lock_guard locked(lock_);
  if (!is_open_) return;
  Counts& total = totals_.counts[label];
  total.calls += counts.calls;
  total.runs += counts.runs;
  total.passes += counts.passes;
  total.bytes += counts.bytes;
}

void Profile::note(const Label* label, std::string_view topic, std::string_view text) {
  const std::lock_guard locked(lock_);
  if (!is_open_) return;
  const auto found = totals_.notes.find(std::tie(label, topic, text));
  ++(found != totals_.notes.end() ? found->second : totals_.notes[Note(label, topic, text)]);
}

bool is_profiled() { return !profiles().empty(); }

bool has_observer() {
  const auto found = at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION);
  return found && std::any_of(found->callbacks_.begin(), found->callbacks_.end(),
                              [](const auto& callback) { return callback.start_ != before_op; });
}

const Label* current_label() { return position.label; }

void count_runs(int64_t runs) { count(position.label, {0, runs}); }

void note(const Label& label, std::string_view topic, std::string_view text) {
  for (const auto& profile : profiles()) profile->note(&label, topic, text);
}

PositionScope::PositionScope(const Position& position) : outer_(move_to(position)) {}

PositionScope::~PositionScope() { move_to(outer_); }

LabelScope::LabelScope(const Label* label, int64_t calls) {
  if (label == nullptr) return;
  position_.emplace(Position{label});
  count(label, {calls});
  if (has_observer()) event_.emplace(at::RecordScope::FUNCTION).before(label->event);
}

PassScope::PassScope(c10::ArrayRef<Job> jobs) {
  if (!is_profiled()) return;
  int64_t bytes = 0;
  for (const auto& [program, loop] : jobs) {
    for (size_t i = 0; i < program->outputs.size(); ++i)
      bytes += bytes_of(*loop, i, program->nodes[program->outputs[i]].dtype);
    for (const Node& node : program->nodes) {
      if (node.kind == Node::Kind::kInput && !node.is_iota)
        bytes += bytes_of(*loop, node.operand, node.dtype);
    }
  }
  open(Activity::kPass, jobs.size(), bytes);
}

PassScope::PassScope(Activity activity, const Loop& loop, c10::ArrayRef<DType> dtypes, int table) {
  if (!is_profiled()) return;
  int64_t bytes = 0;
  for (int i = 0; i < loop.operand_count; ++i)
    bytes += i == table ? loop.element_count() * size_of(dtypes[i]) : bytes_of(loop, i, dtypes[i]);
  open(activity, 1, bytes);
}

void PassScope::open(Activity activity, int64_t passes, int64_t bytes) {
  count(position.label, {0, 0, passes, bytes});
  position_.emplace(Position{position.label, activity});
}

}  // namespace elemwise
