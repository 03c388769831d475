// The threads among which a job's tasks are divided.
#pragma once

#include <stdint.h>

#include <functional>

namespace elemwise::cpu {

struct Pool {
  // Takes a range of tasks. False if a step failed.
  using Work = std::function<bool(int64_t begin, int64_t end)>;

  int threads;
  bool (*run)(int64_t count, int64_t grain, const Work& work);
};

inline constexpr Pool kThisThread{
    1, [](int64_t count, int64_t, const Pool::Work& work) { return work(0, count); }};

}  // namespace elemwise::cpu
