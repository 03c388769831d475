// What a device provides. Loops are simplified and not empty. The kernels that are chosen are
// printed to `plan`, unless that is null.
#pragma once

#include <algorithm>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "ir/look_up.h"
#include "ir/program.h"
#include "ir/scan.h"
#include "ir/triangle.h"

namespace elemwise {

// A program with the loop that it runs over. Both belong to the caller.
struct Job {
  const Program* program;
  const Loop* loop;
};

class Runner {
 public:
  // False if a step failed and the device can tell; see may_fail.
  virtual bool run(const Program& program, const Loop& loop, std::ostream* plan) const = 0;
  // Runs jobs in any order, or at once, so none may write what another reads or writes. False if a
  // step failed in one of them. Others may then have run or not.
  virtual bool run(const Job* jobs, int64_t count, std::ostream* plan) const {
    return std::all_of(jobs, jobs + count,
                       [&](const Job& job) { return run(*job.program, *job.loop, plan); });
  }
  virtual void run(const Triangle& triangle, std::ostream* plan) const = 0;
  virtual void run(const Scan& scan, std::ostream* plan) const = 0;
  // False if an index was out of range and the device can tell.
  virtual bool run(const LookUp& look_up, std::ostream* plan) const = 0;

 protected:
  ~Runner() = default;
};

// Cuts the work of a stream into intervals, and times them without making the stream wait. The
// first begins when the timer is made. It does nothing while a CUDA graph is being captured.
class StreamTimer {
 public:
  virtual ~StreamTimer() = default;

  // False if the interval goes on.
  virtual bool end_interval() = 0;
  // Gives the seconds of the oldest intervals that the stream has finished, and forgets those.
  virtual std::vector<double> take_intervals(bool waits) = 0;
};

// What the function `elemwise_cuda_library` of the CUDA library gives.
struct CudaLibrary {
  const Runner* runner;
  std::unique_ptr<StreamTimer> (*start_timer)();
  // For tests: from now on, kernels are chosen as if each loop had at least so many elements.
  void (*assume_elements)(int64_t count);
  // For tests: what NVRTC makes of a source.
  std::string (*compile)(const std::string& source, int architecture);
};

}  // namespace elemwise
