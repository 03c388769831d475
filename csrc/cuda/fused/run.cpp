// Plans and launches a fused program.
#include <stdexcept>

#include "cuda/fused/loader.h"

namespace elemwise::cuda {
namespace {

// The limit since CUDA 12.1.
constexpr size_t kMaxParameterBytes = 32764;

template <class Index>
void submit_with(const Recipe& recipe, const Request& request) {
  constexpr bool kWide = sizeof(Index) == 8;
  const size_t bytes = recipe.parameter_bytes(kWide),
               grid_bytes = bytes - recipe.constants.size() * sizeof(uint32_t);
  if (bytes > kMaxParameterBytes) {
    throw std::length_error("elemwise.fused: the program's constants and operands take " +
                            std::to_string(bytes) + " bytes, but a CUDA kernel has room for " +
                            std::to_string(kMaxParameterBytes) + "; split it in two");
  }
  SmallVector<uint64_t, 256> parameters(bytes / sizeof(uint64_t));
  std::memcpy(&parameters[grid_bytes / sizeof(uint64_t)], recipe.constants.begin(),
              bytes - grid_bytes);
  for (int64_t outer = 0; outer < outer_count(request.loop); ++outer) {
    Grid<Index, kMaxOperands> grid;
    const GridSize size =
        plan_grid(request, recipe.body_shape(), outer, grid.shape, grid.operands, grid.staged);
    std::memcpy(parameters.begin(), &grid, grid_bytes);
    launch_fused(recipe, kWide, parameters.begin(), size.blocks,
                 recipe.table_bytes() + size.tile_bytes, request.context.stream);
  }
}

}  // namespace

void run_fused(const Program& program, const Loop& loop, const Context& context) {
  const Recipe recipe(program, loop.operand_count);
  Request request{loop, context, {}, false, int(recipe.outputs.size())};
  const Strided* operand = loop.operands;
  for (const auto* values : {&recipe.outputs, &recipe.inputs}) {
    for (const Recipe::Value& value : *values)
      request.arguments.push_back({operand++, value.dtype, 0});
  }
  if (context.plan)
    *context.plan << "kernel from NVRTC\n" << generate_source(recipe, !has_narrow_indices(request));
  has_narrow_indices(request) ? submit_with<uint32_t>(recipe, request)
                              : submit_with<uint64_t>(recipe, request);
}

}  // namespace elemwise::cuda
