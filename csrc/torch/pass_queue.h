// Holds passes back, so that many run together: on the CPU threads share the small ones, and on
// CUDA those with one kernel take one launch.
#pragma once

#include <ATen/core/Tensor.h>

#include <map>
#include <memory_resource>

#include "ir/runner.h"

namespace elemwise {

// The bytes from the first element of a call's tensor to its last. It is never empty.
struct MemoryRange {
  const char *begin, *end;
  const at::Tensor* tensor;
  bool is_written;
};

// The passes of different calls must be independent, which `claim` tests. Those of one call have
// *levels*, and each level runs after the lower ones. No pass may sum an output or be able to fail.
class PassQueue {
 public:
  PassQueue();
  PassQueue(const PassQueue&) = delete;
  ~PassQueue();

  // Begins a call that uses this memory. False if it depends on an earlier call, or the reverse.
  // The queue must then run before the call is tried again.
  bool claim(c10::ArrayRef<MemoryRange> ranges);
  // Gives an empty loop for the caller to fill.
  Loop& add(int level, c10::Device device, std::shared_ptr<const Program> program);
  // Keeps a temporary buffer until the passes have run.
  void keep(at::Tensor buffer);

  // Says whether it holds so much memory that it should run now.
  bool is_full() const;
  // Whether the passes may keep the calling thread for longer than `elements` take on the CPU.
  bool takes_longer_than(int64_t elements) const;

  // Runs the passes, and leaves the queue empty.
  void run();

 private:
  struct Waiting {
    int level;
    c10::Device device;
    std::shared_ptr<const Program> program;
    const Loop* loop;
  };
  struct Claim {
    const char* end;
    bool is_written;
    int64_t first_call;
  };

  std::vector<Waiting> waiting_;
  std::vector<std::unique_ptr<Loop>> loops_;  // those past the waiting passes are spare
  std::vector<at::Tensor> buffers_;
  size_t buffer_bytes_ = 0;
  int64_t call_ = 0;
  std::pmr::monotonic_buffer_resource claim_memory_;
  std::pmr::map<const char*, Claim> claims_{&claim_memory_};  // by their starts; none overlap
};

}  // namespace elemwise
