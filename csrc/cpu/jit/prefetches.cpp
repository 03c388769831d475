// A row is read in one sweep and written in another, so the processor's own prefetchers would leave
// the memory idle in turns. Each sweep therefore fetches what the others will need.
#include "cpu/jit/prefetches.h"

#include "cpu/lower.h"
#include "ir/ceil_div.h"

namespace elemwise::cpu::jit {
namespace {

// Smaller loops stay in the second-level cache from call to call.
constexpr int64_t kFewestBytes = 512 << 10;
// How far ahead of its place a lone sweep fetches, in bytes.
constexpr int64_t kAhead = 2048;
// What lies further ahead is fetched only into the second-level cache.
constexpr int64_t kNear = 8192;
// How many rows ahead a sweep fetches whose vectors run across rows.
constexpr int kRowsAhead = 4;
// A larger batch would push the one in use out of the second-level cache.
constexpr int64_t kLargestFetched = 64 << 10;
// In a shorter row, one more address costs more than it gains.
constexpr int64_t kFewestColumns = 32;

struct Stream {
  Place place;
  bool is_written;
  Sweep* first_user;
};

// A processor that follows streams well gains only where the memory would be idle for long.
bool is_worth_prefetching(int64_t bytes, size_t sweeps) {
  constexpr int64_t kFewestForTwoSweeps = 8 << 20;
  if (!kFollowsStreams || sweeps > 2) return bytes >= kFewestBytes;
  return sweeps == 2 && bytes >= kFewestForTwoSweeps;
}

bool uses(const Sweep& sweep, const Stream& stream) {
  return std::any_of(sweep.places.begin(), sweep.places.end(),
                     [&](const Place& place) { return place.operand == stream.place.operand; });
}

void add(const Loop& loop, const Batch& batch, Sweep& sweep, const Stream& stream, int64_t ahead) {
  if (sweep.places.size() == kMostOperands || sweep.walk.sizes[0] < kFewestColumns) return;
  sweep.places.push_back(stream.place);
  sweep.places.back().offset = ahead;
  const std::optional<Walk> walk = find_walk(loop, batch, sweep.places, sweep.dims, sweep.columns);
  if (walk && walk->rank == sweep.walk.rank && walk->sizes[0] == sweep.walk.sizes[0] &&
      walk->sizes[1] == sweep.walk.sizes[1] && is_contiguous(walk->columns.end()[-1])) {
    sweep.spec.prefetches.push_back(
        {int8_t(stream.place.strides[walk->dims[0]]), stream.is_written, std::abs(ahead) > kNear});
  } else {
    sweep.places.pop_back();
  }
}

// Gives the offset of what a sweep will reach about kAhead bytes later. Where the rows follow each
// other against the direction of their columns, that lies in a later row.
int64_t ahead_in(const Sweep& sweep, const Place& place) {
  const auto stride_along = [&](int dim) {
    return sweep.walk.dims[dim] < 0 ? 0 : place.strides[sweep.walk.dims[dim]];
  };
  const int64_t step = stride_along(0), row_stride = stride_along(1),
                row_bytes = sweep.walk.sizes[0] * place.element_size;
  if (row_stride != 0 && (step < 0) != (row_stride < 0) && row_bytes <= kLargestFetched)
    return row_stride * ceil_div(kAhead, row_bytes);
  return step < 0 ? -kAhead : kAhead;
}

// Says whether a lone sweep may take its columns in any order, and has enough of them.
bool may_alternate(const Loop& loop, const Sweep& sweep) {
  const auto is_plain = [](Columns x) { return x == Columns::kDense || x == Columns::kRepeated; };
  return loop.row_rank == 0 && sweep.spec.program.summed == 0 &&
         sweep.walk.sizes[0] >= 2 * kAlternatingRun &&
         std::all_of(sweep.walk.columns.begin(), sweep.walk.columns.end(), is_plain);
}

}  // namespace

void add_prefetches(const Loop& loop, SweepPlan& plan) {
  const Batch& batch = plan.batch;
  std::vector<Sweep*> whole;
  std::vector<Stream> streams;
  int64_t bytes = 0;
  for (Sweep& sweep : plan.sweeps) {
    if (sweep.dims != batch.dims) continue;
    whole.push_back(&sweep);
    for (size_t i = 0; i < sweep.places.size(); ++i) {
      const Place& place = sweep.places[i];
      if (!place.is_operand() || place.is_iota ||
          loop.varying_dims(place.operand) != loop.all_dims())
        continue;
      const auto is_same = [&](const Stream& other) {
        return loop.operands[other.place.operand].data == loop.operands[place.operand].data;
      };
      if (std::any_of(streams.begin(), streams.end(), is_same)) continue;
      streams.push_back({place, i < sweep.spec.program.outputs.size(), &sweep});
      bytes += place.element_size * loop.element_count();
    }
  }
  if (!is_worth_prefetching(bytes, whole.size())) return;
  if (batch.across != 0) {
    // Rows that lie apart are no stream to the processor.
    for (Sweep* sweep : whole) {
      const int rows = sweep->parts.size() != 0 ? kPartials : kRowsAhead;
      for (const Stream& stream : streams) {
        if (!uses(*sweep, stream) || sweep->walk.dims[1] < 0) continue;
        add(loop, batch, *sweep, stream, rows * stream.place.strides[sweep->walk.dims[1]]);
      }
    }
    return;
  }
  if (whole.size() == 1 && may_alternate(loop, *whole[0])) {
    whole[0]->spec.alternates = true;
    for (const Stream& stream : streams) add(loop, batch, *whole[0], stream, 0);
    return;
  }
  for (const Stream& stream : streams) {
    Sweep* best = nullptr;
    for (Sweep* sweep : whole) {
      if (sweep != stream.first_user &&
          (!best || cost_of(sweep->spec.program) > cost_of(best->spec.program)))
        best = sweep;
    }
    if (batch.count(batch.dims) * stream.place.element_size > kLargestFetched) best = nullptr;
    if (best == nullptr) {
      add(loop, batch, *stream.first_user, stream, ahead_in(*stream.first_user, stream.place));
    } else {
      const int64_t next_batch = batch.extent * stream.place.strides[batch.dim];
      add(loop, batch, *best, stream, best < stream.first_user ? 0 : next_batch);
    }
  }
}

}  // namespace elemwise::cpu::jit
