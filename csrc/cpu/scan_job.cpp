#include "cpu/scan_job.h"

#include <ostream>

#include "cpu/planes.h"
#include "cpu/scratch.h"

namespace elemwise::cpu {
namespace {

static_assert(kScanMemoryBytes <= Scratch::kTileBytes);

// So many elements take about as long as waking a thread.
constexpr int64_t kGrain = 1 << 13, kCostlyGrain = 1 << 11;
// The widest vector has this many rows in its lanes.
constexpr int64_t kRowsInAVector = 8;

// Finds the dimension across which vectors run. It is the one along which the terms or the result
// lie closest, among those that fill a vector.
int dim_across(const Loop& loop) {
  const Strided& guide = loop.operands[loop.operands[0].strides[0] == 0];
  const auto merit = [&](int dim) {
    return std::pair(std::min(loop.sizes[dim], kRowsInAVector), -std::abs(guide.strides[dim]));
  };
  int best = 1;
  for (int dim = 2; dim < loop.rank; ++dim) best = merit(dim) > merit(best) ? dim : best;
  return best;
}

}  // namespace

void run(const Scan& scan, const KernelSet& kernels, const Pool& pool, std::ostream* plan) {
  int order[kMaxRank];
  std::iota(order, order + scan.loop.rank, 0);
  std::swap(order[1], order[dim_across(scan.loop)]);
  Loop loop;
  reorder(scan.loop, order, loop);
  const int64_t grain = scan.op == Scan::Op::kLogSumExp ? kCostlyGrain : kGrain;
  const Planes planes(loop, loop.all_dims() & ~uint64_t{1}, busy_threads(loop, pool, grain));
  if (plan != nullptr) *plan << "scan for " << kernels.name << ", across " << loop.sizes[1] << "\n";
  run_each(pool, planes.task_count(), [&](int64_t task) {
    char* const memory = Scratch::of_this_thread().tiles;
    return planes.walk(task,
                       [&](const Plane& plane) { return kernels.scan(scan, plane, memory), true; });
  });
}

}  // namespace elemwise::cpu
