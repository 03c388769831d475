#include "torch/pass_queue.h"

#include <c10/util/ScopeExit.h>

#include "torch/backend.h"
#include "torch/profile.h"

namespace elemwise {
namespace {

constexpr size_t kMostPasses = 512, kMostBufferBytes = 2 << 20;

// A loop takes 13 KB, and mapping fresh memory for each would take longer than a small pass.
thread_local std::vector<std::unique_ptr<Loop>> spare_loops;

}  // namespace

PassQueue::PassQueue() : loops_(std::exchange(spare_loops, {})) {}

PassQueue::~PassQueue() { spare_loops = std::move(loops_); }

bool PassQueue::claim(c10::ArrayRef<MemoryRange> ranges) {
  ++call_;
  for (const MemoryRange& range : ranges) {
    const char* begin = range.begin;
    Claim joined{range.end, range.is_written, call_};
    const auto after = claims_.lower_bound(range.end);
    while (after != claims_.begin()) {
      const auto met = std::prev(after);
      const Claim& other = met->second;
      if (other.end <= range.begin) break;
      if (other.first_call != call_ && (other.is_written || range.is_written)) return false;
      begin = std::min(begin, met->first);
      joined = {std::max(joined.end, other.end), joined.is_written || other.is_written,
                std::min(joined.first_call, other.first_call)};
      claims_.erase(met);
    }
    claims_.emplace_hint(after, begin, joined);
  }
  return true;
}

Loop& PassQueue::add(int level, c10::Device device, std::shared_ptr<const Program> program) {
  if (loops_.size() == waiting_.size()) loops_.push_back(std::make_unique<Loop>());
  Loop* const loop = new (loops_[waiting_.size()].get()) Loop;
  waiting_.push_back({level, device, std::move(program), loop});
  return *loop;
}

void PassQueue::keep(at::Tensor buffer) {
  buffer_bytes_ += buffer.nbytes();
  buffers_.push_back(std::move(buffer));
}

bool PassQueue::is_full() const {
  return waiting_.size() >= kMostPasses || buffer_bytes_ >= kMostBufferBytes;
}

bool PassQueue::takes_longer_than(int64_t elements) const {
  return std::any_of(waiting_.begin(), waiting_.end(), [&](const Waiting& pass) {
    return (elements -= pass.loop->element_count()) < 0 || !pass.device.is_cpu();
  });
}

void PassQueue::run() {
  const auto empty = c10::make_scope_exit([this] {
    waiting_.clear();
    buffers_.clear();
    buffer_bytes_ = 0;
    claims_.clear();
    claim_memory_.release();
  });
  const auto runs_before = [](const Waiting& a, const Waiting& b) {
    return std::tuple(a.level, a.device.type(), a.device.index()) <
           std::tuple(b.level, b.device.type(), b.device.index());
  };
  if (!std::is_sorted(waiting_.begin(), waiting_.end(), runs_before))
    std::stable_sort(waiting_.begin(), waiting_.end(), runs_before);
  std::vector<Job> jobs;
  jobs.reserve(waiting_.size());
  for (auto first = waiting_.begin(); first != waiting_.end(); first += jobs.size()) {
    jobs.clear();
    for (auto next = first; next != waiting_.end() && !runs_before(*first, *next); ++next)
      jobs.push_back({next->program.get(), next->loop});
    const PassScope scope(jobs);
    run_on(first->device, jobs);
  }
}

}  // namespace elemwise
