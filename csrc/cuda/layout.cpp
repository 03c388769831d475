#include "cuda/layout.h"

#include <numeric>
#include <stdexcept>

#include "ir/ceil_div.h"

namespace elemwise::cuda {
namespace {

// A tile must be this long in both directions to be worth staging.
constexpr int64_t kShortestTileSide = 16;

template <class Index>
Divisor<Index> make_divisor(uint64_t value) {
  int shift = 0;
  while ((uint64_t{1} << shift) < value) ++shift;
  const unsigned __int128 excess = (uint64_t{1} << shift) - value;
  return {Index(value), Index((excess << (8 * sizeof(Index))) / value + 1), shift};
}

// The input that is contiguous along another dimension than the output, and that dimension.
std::pair<int, int> find_transposed(const Request& request, BodyShape body, int rank) {
  const Loop& loop = request.loop;
  for (int i = request.outputs; i <= body.stageable && loop.sizes[0] >= kShortestTileSide; ++i) {
    const Argument& argument = request.arguments[i];
    const int size = size_of(argument.dtype);
    if (argument.tensor == nullptr || argument.is_iota || argument.tensor->strides[0] <= size)
      continue;
    if (body.staged_size != 0 && body.staged_size != size) continue;
    for (int dim = 1; dim < (request.fixed_dims ? 2 : rank); ++dim) {
      if (argument.tensor->strides[dim] == size && loop.sizes[dim] >= kShortestTileSide)
        return {i, dim};
    }
  }
  return {0, 0};
}

template <class Index>
void describe(const Argument& argument, const Loop& loop, const int* order, int rank, int64_t outer,
              GridOperand<Index>& operand) {
  operand = {nullptr, argument.constant, Access::kConstant, argument.dtype, false, 0, {}};
  if (argument.tensor == nullptr) return;
  operand.data = argument.tensor->data;
  for (int dim = rank; dim < loop.rank; outer /= loop.sizes[dim++]) {
    operand.data += outer % loop.sizes[dim] * argument.tensor->strides[dim];
  }
  operand.flat = true;
  int64_t dense = size_of(argument.dtype);
  for (int dim = 0; dim < rank; dense *= loop.sizes[order[dim++]]) {
    if (loop.sizes[order[dim]] == 1) continue;
    operand.strides[dim] = Index(argument.tensor->strides[order[dim]]);
    operand.flat &= argument.tensor->strides[order[dim]] == dense;
    if (operand.strides[dim] != 0) operand.rank = dim + 1;
  }
}

template <class Index>
Access choose_access(const Request& request, int index, const Shape<Index>& shape,
                     const GridOperand<Index>& operand, int elements) {
  const Argument& argument = request.arguments[index];
  if (argument.tensor == nullptr) return Access::kConstant;
  const bool is_input = index >= request.outputs;
  if (is_input && is_repeated(request.loop, argument, elements)) return Access::kRepeated;
  const uint64_t size = size_of(argument.dtype), packet = std::min<uint64_t>(16, size * elements);
  uint64_t misalignment = reinterpret_cast<uintptr_t>(operand.data) - shape.lead * size;
  if (operand.flat && !shape.tiled) {
    if (misalignment % packet == 0) return Access::kVector;
    return is_input ? Access::kShifted : Access::kScalar;
  }
  for (int dim = 1; dim < operand.rank; ++dim) misalignment |= operand.strides[dim];
  const bool stays_in_row = shape.tiled || shape.sizes[0].value % elements == 0;
  return stays_in_row && operand.strides[0] == size && misalignment % packet == 0 ? Access::kVector
                                                                                  : Access::kScalar;
}

// Nearly square, and wide enough for a row of it to fill several sectors.
template <class Index>
int64_t plan_tiles(Shape<Index>& shape, int tile_elements, int element_size) {
  shape.tile_cols = 32;
  while (shape.tile_cols * shape.tile_cols < tile_elements) shape.tile_cols *= 2;
  shape.tile_cols_log2 = __builtin_ctz(shape.tile_cols);
  shape.tile_rows = tile_elements / shape.tile_cols;
  shape.tile_pitch = shape.tile_cols * element_size + 16;
  const int64_t cols = shape.sizes[0].value, rows = shape.sizes[1].value;
  shape.col_tiles = make_divisor<Index>(ceil_div(cols, shape.tile_cols));
  shape.row_tiles = make_divisor<Index>(ceil_div(rows, shape.tile_rows));
  return shape.count / (cols * rows) * shape.col_tiles.value * shape.row_tiles.value;
}

}  // namespace

bool has_narrow_indices(const Request& request) {
  // Element numbers run a block past the end, and divisors need their top bit clear.
  constexpr int64_t kMaxCount = INT32_MAX - (1 << 16);
  const Loop& loop = request.loop;
  if (request.context.always_wide || loop.element_count() > kMaxCount) return false;
  return std::all_of(request.arguments.begin(), request.arguments.end(),
                     [&](const Argument& argument) {
                       int64_t reach = 0;
                       for (int dim = 0; argument.tensor && dim < loop.rank; ++dim)
                         reach += (loop.sizes[dim] - 1) * argument.tensor->strides[dim];
                       return reach <= UINT32_MAX;
                     });
}

template <class Index>
GridSize plan_grid(const Request& request, BodyShape body, int64_t outer, Shape<Index>& shape,
                   GridOperand<Index>* operands, int& staged) {
  const Loop& loop = request.loop;
  shape = {};
  shape.rank = std::min(loop.rank, kMaxGridRank);
  int order[kMaxGridRank];
  std::iota(order, order + kMaxGridRank, 0);
  const auto [transposed, along] = find_transposed(request, body, shape.rank);
  staged = transposed;
  shape.tiled = transposed != 0;
  if (shape.tiled) std::swap(order[1], order[along]);

  shape.count = 1;
  for (int dim = 0; dim < shape.rank; ++dim) {
    shape.sizes[dim] = make_divisor<Index>(loop.sizes[order[dim]]);
    shape.count *= shape.sizes[dim].value;
  }
  for (int i = 0; i < body.operands; ++i)
    describe(request.arguments[i], loop, order, shape.rank, outer, operands[i]);
  if (shape.rank == 1 && operands[0].flat) {
    const int size = size_of(operands[0].dtype);
    shape.lead =
        reinterpret_cast<uintptr_t>(operands[0].data) % std::min(16, size * body.elements) / size;
  }
  for (int i = 0; i < body.operands; ++i)
    operands[i].access = choose_access(request, i, shape, operands[i], body.elements);

  const int block_elements = body.elements * body.chunks_per_block;
  int64_t blocks = ceil_div(int64_t(shape.count) + shape.lead, block_elements);
  if (shape.tiled) {
    operands[staged].access = Access::kStaged;
    blocks = plan_tiles(shape, block_elements, size_of(operands[staged].dtype));
  }
  if (blocks > INT32_MAX)
    throw std::length_error("elemwise: the result has too many elements for one CUDA grid");
  return {uint32_t(blocks), shape.tile_rows * shape.tile_pitch};
}

template GridSize plan_grid(const Request&, BodyShape, int64_t, Shape<uint32_t>&,
                            GridOperand<uint32_t>*, int&);
template GridSize plan_grid(const Request&, BodyShape, int64_t, Shape<uint64_t>&,
                            GridOperand<uint64_t>*, int&);

}  // namespace elemwise::cuda
