// The parameters of a launch that serves a *batch*: several jobs that have the same kernel. Each
// job takes a stretch of the grid's blocks. The host includes this file too.
#pragma once

#include <stdint.h>

namespace elemwise::cuda {

// The limit since CUDA 12.1.
inline constexpr int kMostParameterBytes = 32764;
// It is a power of two, for the search.
inline constexpr int kMostJobs = 256;

// Gives the jobs that one launch can take, if the Parameters of each have so many bytes.
constexpr int jobs_in_batch(int bytes) {
  const int room = (kMostParameterBytes - kMostJobs * int{sizeof(uint32_t)}) / bytes;
  return room < kMostJobs ? room : kMostJobs;
}

#ifdef __CUDACC__
// cuda/batch.cpp writes these fields in this order. A kernel takes them as a __grid_constant__, so
// that it can index them where they lie.
template <class Parameters>
struct Batch {
  // They ascend from 0. Past the last job they are greater than any block's number.
  uint32_t first_blocks[kMostJobs];
  Parameters jobs[jobs_in_batch(sizeof(Parameters))];

  // Gives the last job that starts at or before a block.
  __device__ __forceinline__ uint32_t job_of(uint32_t block) const {
    uint32_t job = 0;
#pragma unroll
    for (uint32_t step = kMostJobs / 2; step != 0; step /= 2) {
      if (first_blocks[job + step] <= block) job += step;
    }
    return job;
  }
};
#endif

}  // namespace elemwise::cuda
