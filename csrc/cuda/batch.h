// Collects jobs that have the same kernel, and launches them together. See kernels/batch.h.
#pragma once

#include <iosfwd>
#include <vector>

#include "cuda/loader.h"
#include "cuda/parameters.h"

namespace elemwise::cuda {

// One launch of a call, but for the addresses.
struct Launch {
  // It does not keep the kernel loaded, since unloading one waits for its device.
  std::weak_ptr<LoadedKernel> kernel;
  ParameterBlock parameters;
  uint32_t blocks, threads;
  std::string source;  // kept only to be printed in a plan
};

// Prints what a plan says of a launch.
void print_launch(std::ostream& plan, const std::string& source, uint32_t blocks, uint32_t threads,
                  int jobs = 1);

class Batches {
 public:
  Batches(const Stream& stream, std::ostream* plan) : stream_(stream), plan_(plan) {}

  // Takes a job whose kernel was made for batches. It first launches a batch that has no room.
  void add(const std::shared_ptr<LoadedKernel>& kernel, const Launch& launch, const Loop& loop);
  // Launches all jobs that are left.
  void finish();

 private:
  struct Batch {
    std::shared_ptr<LoadedKernel> kernel;
    uint32_t threads;
    std::string source;
    std::vector<uint64_t> words;  // the kernel's parameters, with room for all its jobs
    int jobs = 0;
    uint32_t blocks = 0;
  };

  Batch& batch_for(const std::shared_ptr<LoadedKernel>& kernel, const Launch& launch);
  // Launches a batch, and leaves it empty.
  void launch(Batch& batch) const;

  const Stream& stream_;
  std::ostream* const plan_;
  std::vector<Batch> batches_;
};

}  // namespace elemwise::cuda
