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

// Throws a Fault that names the kernel, the thread and the instruction.
void run(const Launch& launch, GlobalMemory& memory);

}  // namespace gpu
