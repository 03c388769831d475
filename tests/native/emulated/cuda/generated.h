// Comes before generated sources, and makes the entry of each a function that runs its whole grid.
#pragma once

#include "cuda/kernels/fused.h"
#include "cuda/launch.h"

#undef ELEMWISE_ENTRY
#define ELEMWISE_ENTRY(name, Type)                                                \
  void name(const void* parameters, uint32_t blocks, int shared_bytes) {          \
    launch(*static_cast<const Type*>(parameters), blocks, shared_bytes, nullptr); \
  }
