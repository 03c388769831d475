#include "cpu/jit/batch.h"

#include "cpu/jit/spec.h"
#include "cpu/prepared_row.h"

namespace elemwise::cpu::jit {
namespace {

// A few operands of so many bytes stay in the first-level cache from one sweep to the next.
constexpr int64_t kBytesOfRows = 4096;
constexpr int64_t kLargestBatch = 1 << 15, kSmallestBatch = 4096, kBatchesForAThread = 8;
constexpr int64_t kSharedBatch = 1 << 14;
// Of vectors that run across rows.
constexpr int64_t kFewestColumns = 8;
constexpr int64_t kUsualColumns = 256;

// Gives the dimensions along which the rows of the largest input lie side by side, if they do.
Dims dims_across_rows(const Program& program, const Loop& loop) {
  const int outer = loop.row_rank;
  if (outer == 0 || program.has_spans()) return 0;
  for (const Node& node : program.nodes) {
    if (node.kind != Node::Kind::kInput || node.is_iota) continue;
    const int64_t *const strides = loop.operands[node.operand].strides, size = size_of(node.dtype);
    if (strides[0] == 0 || strides[outer] == 0) continue;
    if (std::abs(strides[0]) == size) return 0;
    if (std::abs(strides[outer]) == size)
      return loop.sizes[outer] >= kFewestColumns ? 1 << outer : 0;
    // As in a channels-last group norm, a row's last dimension may lie between them. The order of
    // a sum allows that only if no stretch has elements from two of its positions.
    const int last = outer - 1;
    if (strides[last] == size && strides[outer] == size * loop.sizes[last] &&
        loop.count_before(last) % kReducedStretch == 0)
      return 3 << last;
  }
  return 0;
}

// Says whether a large input is the same for each plane, as RoPE's tables are for each head.
bool has_shared_planes(const Program& program, const Loop& loop) {
  return loop.rank > 2 && loop.count_before(2) >= 2 * kLargestBatch &&
         std::any_of(program.nodes.begin(), program.nodes.end(), [&](const Node& node) {
           return node.kind == Node::Kind::kInput && (loop.varying_dims(node.operand) & 7) == 3;
         });
}

// Gives the largest element among the inputs that vary along a row.
int widest_input(const Program& program, const Loop& loop) {
  int size = 1;
  for (const Node& node : program.nodes) {
    if (node.kind == Node::Kind::kInput && !node.is_iota &&
        loop.operands[node.operand].strides[0] != 0)
      size = std::max(size, size_of(node.dtype));
  }
  return size;
}

}  // namespace

int64_t Batch::count(Dims some) const {
  int64_t count = 1;
  for (int i = 0; i <= dim; ++i) count *= some >> i & 1 ? sizes[i] : 1;
  return count;
}

std::optional<Batch> choose_batch(const Program& program, const Loop& loop, int threads) {
  if (loop.row_rank >= kMostBatchRank) return std::nullopt;
  Batch batch;
  batch.across = dims_across_rows(program, loop);
  batch.dim = loop.row_rank;
  int64_t wanted;  // along `dim`
  if (batch.across != 0) {
    const int64_t inner = batch.across == 1u << batch.dim ? 1 : loop.sizes[batch.dim - 1];
    const int64_t others = loop.element_count() / loop.count_before(batch.dim + 1);
    const int64_t share = ceil_div(loop.sizes[batch.dim] * inner, ceil_div(threads, others));
    wanted = std::min(round_up(share, kPartials),
                      std::max(kUsualColumns, kSmallestBatch / loop.row_length())) /
             inner;
  } else {
    const int64_t rows = loop.element_count() / loop.row_length();
    const bool is_shared_evenly = rows % threads == 0 || rows >= kBatchesForAThread * threads;
    if (loop.row_rank != 0 && !is_shared_evenly && cuts_rows(program, loop, threads))
      return std::nullopt;
    int64_t share = loop.element_count() / (threads * kBatchesForAThread);
    share -= share % (2 * kAlternatingRun);
    int64_t elements =
        threads == 1 ? kLargestBatch : std::clamp(share, kSmallestBatch, kLargestBatch);
    if (loop.row_rank == 0 && has_shared_planes(program, loop))
      elements = std::min(elements, kSharedBatch);
    if (loop.row_rank != 0) elements = kBytesOfRows / widest_input(program, loop);
    // Values of short rows are computed in vectors across the rows.
    if (loop.row_rank != 0 && loop.row_length() <= kShortRow)
      elements = std::max(elements, std::min(kPartials * loop.row_length(), kSmallestBatch));
    while (batch.dim + 1 < std::min(loop.rank, kMostBatchRank) &&
           2 * loop.count_before(batch.dim + 1) <= elements)
      ++batch.dim;
    wanted = elements / loop.count_before(batch.dim);
  }
  batch.goes_outwards = loop.row_rank == 0 && batch.dim == 1 && has_shared_planes(program, loop);
  if (wanted > kPartials) wanted -= wanted % kPartials;
  const int64_t size = loop.sizes[batch.dim];
  batch.extent = std::clamp<int64_t>(wanted, 1, size);
  batch.last_extent = (size - 1) % batch.extent + 1;
  for (int dim = 0; dim <= batch.dim; ++dim) {
    batch.sizes[dim] = dim == batch.dim ? batch.extent : loop.sizes[dim];
    batch.dims |= Dims{batch.sizes[dim] > 1} << dim;
  }
  for (Dims some : {batch.across, ~batch.across}) {
    for (int dim = 0; dim <= batch.dim; ++dim) {
      if ((batch.dims & some) >> dim & 1) batch.order.push_back(dim);
    }
  }
  return batch;
}

}  // namespace elemwise::cpu::jit
