// Plans and launches one body.
#pragma once

#include "cuda/launch.h"
#include "cuda/layout.h"

namespace elemwise::cuda {

template <class Index, class Body>
void submit_with(const Body& body, const Request& request, int stageable) {
  static_assert(sizeof(Kernel<Body, Index>) <= 4096);
  const BodyShape shape{Body::kOperands, Body::kElements, Body::kUnroll * kThreads,
                        Body::kStagedSize, stageable};
  for (int64_t outer = 0; outer < outer_count(request.loop); ++outer) {
    Kernel<Body, Index> kernel;
    kernel.body = body;
    const GridSize size = plan_grid(request, shape, outer, kernel.grid.shape, kernel.grid.operands,
                                    kernel.grid.staged);
    launch(kernel, size.blocks, Body::kTableBytes + size.tile_bytes, request.context.stream);
  }
}

template <class Body>
void submit(const Body& body, const Request& request, int stageable = Body::kOperands - 1) {
  if (request.context.plan) *request.context.plan << "kernel " << __PRETTY_FUNCTION__ << "\n";
  has_narrow_indices(request) ? submit_with<uint32_t>(body, request, stageable)
                              : submit_with<uint64_t>(body, request, stageable);
}

// Calls function(Int<size>) for the element size of `dtype`.
template <class Function>
void for_size(DType dtype, Function function) {
  switch (size_of(dtype)) {
    case 1:
      return function(Int<1>());
    case 2:
      return function(Int<2>());
    case 4:
      return function(Int<4>());
    default:
      return function(Int<8>());
  }
}

}  // namespace elemwise::cuda
