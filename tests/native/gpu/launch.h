// Runs a kernel's blocks one after another, and each block a warp at a time.
#pragma once

#include "memory.h"

namespace gpu {

struct Launch {
  std::shared_ptr<const Kernel> kernel;
  uint32_t blocks, threads;
  size_t dynamic_shared_bytes;
  std::string parameters;
};

// What a launch cost. tests/native/budgets.py has the same fields.
struct Counts {
  uint64_t blocks = 0;
  // A warp's instruction counts for all 32 lanes, since idle ones save no time.
  uint64_t instructions = 0;
  // Of global memory. Each access of a warp counts the sectors of 32 bytes that it touches.
  uint64_t bytes_read = 0, bytes_written = 0;
};

// Throws a Fault that names the kernel, the thread and the instruction.
Counts run(const Launch& launch, GlobalMemory& memory);

}  // namespace gpu
