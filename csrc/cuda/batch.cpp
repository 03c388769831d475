#include "cuda/batch.h"

#include <ostream>

#include "cuda/kernels/batch.h"

namespace elemwise::cuda {
namespace {

// The table of first blocks, which the jobs follow, has so many words.
constexpr int kTableWords = kMostJobs * sizeof(uint32_t) / sizeof(uint64_t);

uint32_t* first_blocks(std::vector<uint64_t>& words) {
  return reinterpret_cast<uint32_t*>(words.data());
}

}  // namespace

void print_launch(std::ostream& plan, const std::string& source, uint32_t blocks, uint32_t threads,
                  int jobs) {
  plan << "kernel from NVRTC, in " << blocks << " blocks of " << threads << " threads";
  if (jobs != 1) plan << ", for " << jobs << " jobs";
  plan << '\n' << source;
}

void Batches::add(const std::shared_ptr<LoadedKernel>& kernel, const Launch& job,
                  const Loop& loop) {
  Batch& batch = batch_for(kernel, job);
  if (batch.jobs == job.parameters.jobs_in_batch() || job.blocks > INT32_MAX - batch.blocks)
    launch(batch);
  job.parameters.write(loop, nullptr,
                       &batch.words[kTableWords + batch.jobs * job.parameters.word_count()]);
  first_blocks(batch.words)[batch.jobs++] = batch.blocks;
  batch.blocks += job.blocks;
}

void Batches::finish() {
  for (Batch& batch : batches_) launch(batch);
  batches_.clear();
}

// Rows of different lengths may have one kernel and still need different numbers of threads.
Batches::Batch& Batches::batch_for(const std::shared_ptr<LoadedKernel>& kernel, const Launch& job) {
  for (Batch& batch : batches_) {
    if (batch.kernel == kernel && batch.threads == job.threads) return batch;
  }
  const size_t words = kTableWords + job.parameters.jobs_in_batch() * job.parameters.word_count();
  return batches_.emplace_back(
      Batch{kernel, job.threads, job.source, std::vector<uint64_t>(words)});
}

void Batches::launch(Batch& batch) const {
  uint32_t* const table = first_blocks(batch.words);
  std::fill(table + batch.jobs, table + kMostJobs, UINT32_MAX);
  if (plan_) print_launch(*plan_, batch.source, batch.blocks, batch.threads, batch.jobs);
  // The driver has copied the parameters when this returns, in a capture too.
  stream_.launch(*batch.kernel, batch.words.data(), batch.blocks, batch.threads);
  batch.jobs = batch.blocks = 0;
}

}  // namespace elemwise::cuda
