#include "torch/summing.h"

#include <ATen/Parallel.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include <cstring>

#include "torch/backend.h"
#include "torch/cpu_runner.h"
#include "torch/pages.h"

namespace elemwise {
namespace {

constexpr int64_t kElementsForAThread = 1 << 15;
// Float64 sums pay only if they are this many times fewer than their terms.
constexpr int64_t kFewestTerms = 4;
// A part's rows are no shorter than this.
constexpr int64_t kShortestRow = 256;

// One summed output.
struct Sums {
  int output;
  Strided target;
  int64_t count = 1;
  at::TensorBase stored = {};  // the terms, or float64 totals with a row for each thread
};

using AllSums = c10::SmallVector<Sums, 2>;

// Finds an operand that varies along every dimension, and so can give their order.
int leader_of(const Program& program, const Loop& loop) {
  for (int i = 0; i < loop.operand_count; ++i) {
    const int64_t* const strides = loop.operands[i].strides;
    if (!(program.summed >> i & 1) && std::count(strides, strides + loop.rank, 0) == 0) return i;
  }
  return Loop::kNoLeader;
}

// Finds the dimension to divide among threads, or gives -1. Each thread needs its own copy of the
// sums that do not vary along it, so it is the one with the fewest of those.
int dim_to_divide(const Loop& loop, const AllSums& all, int64_t parts) {
  if (parts == 1) return loop.rank - 1;
  int best = -1;
  int64_t fewest = loop.element_count() / (kFewestTerms * (parts - 1));
  for (int dim = loop.row_rank; dim < loop.rank; ++dim) {
    const int64_t size = loop.sizes[dim];
    const bool is_even =
        dim == 0 ? size >= kShortestRow * parts : size >= 4 * parts || size % parts == 0;
    int64_t copied = 0;
    for (const Sums& sums : all) copied += sums.target.strides[dim] == 0 ? sums.count : 0;
    if (!is_even || copied > fewest) continue;
    best = dim;
    fewest = copied;
  }
  return best;
}

std::vector<Loop> divide(const Loop& loop, int dim, int64_t parts) {
  std::vector<Loop> loops(parts, loop);
  for (int64_t part = 0, begin = 0; part < parts; begin += loops[part++].sizes[dim]) {
    loops[part].sizes[dim] = (loop.sizes[dim] - begin) / (parts - part);
    for (int i = 0; i < loop.operand_count; ++i)
      loops[part].operands[i].data += begin * loop.operands[i].strides[dim];
  }
  return loops;
}

// Rounds the totals along the dimensions up to `dim` into the target.
void round_totals(const Sums& sums, const Loop& loop, int dim, const double* totals, char* target) {
  while (dim >= 0 && sums.target.strides[dim] == 0) --dim;
  const int64_t size = dim < 0 ? 1 : loop.sizes[dim],
                stride = dim < 0 ? 0 : sums.target.strides[dim];
  // The totals are dense, so they have a stride of 1 only in their innermost dimension.
  const int64_t step = dim < 0 ? 1 : loop.operands[sums.output].strides[dim] / sizeof(double);
  if (step == 1 && stride == sizeof(float)) {
    std::copy_n(totals, size, reinterpret_cast<float*>(target));
    return;
  }
  for (int64_t i = 0; i < size; ++i, totals += step, target += stride) {
    if (step == 1) {
      *reinterpret_cast<float*>(target) = float(*totals);
    } else {
      round_totals(sums, loop, dim - 1, totals, target);
    }
  }
}

// Adds up the threads' totals, and rounds them. ATen's ops and our own take longer to start.
void finish(const Sums& sums, const Loop& loop) {
  double* const total = sums.stored.mutable_data_ptr<double>();
  const double* const end = total + sums.stored.numel();
  for (const double* copy = total + sums.count; copy != end; copy += sums.count)
    std::transform(total, total + sums.count, copy, total, std::plus());
  round_totals(sums, loop, loop.rank - 1, total, sums.target.data);
}

// The totals lie in the loop's order, so a tile's rows are contiguous in them or fall on one.
void add_up_in_tiles(const Call& call, const Program& program, Loop& loop, AllSums& all, int dim,
                     int64_t parts) {
  for (Sums& sums : all) {
    const int64_t copies = sums.target.strides[dim] == 0 ? parts : 1;
    sums.stored = allocate({copies, sums.count}, {sums.count, 1}, DType::kFloat64, c10::kCPU);
    const HugePageRequest huge_pages = prepare_pages(sums.stored);
    Strided& totals = loop.operands[sums.output];
    totals.data =
        static_cast<char*>(std::memset(sums.stored.mutable_data_ptr(), 0, sums.stored.nbytes()));
    for (int64_t i = 0, stride = sizeof(double); i < loop.rank; ++i) {
      if (totals.strides[i] != 0) totals.strides[i] = std::exchange(stride, stride * loop.sizes[i]);
    }
  }
  if (parts == 1) {
    run_apart_checked(call, program, loop);
  } else {
    std::vector<Loop> loops = divide(loop, dim, parts);
    for (int64_t part = 0; part < parts; ++part) {
      for (const Sums& sums : all) {
        const int64_t copy = part % sums.stored.size(0);
        loops[part].operands[sums.output].data += copy * sums.count * sizeof(double);
      }
      if (loop.row_rank == 0) loops[part].drop_unit_dimensions();
    }
    run_apart_checked(call, program, loops);
  }
  for (const Sums& sums : all) finish(sums, loop);
}

void store_and_sum(const Call& call, Program program, Loop& loop, AllSums& all,
                   c10::ArrayRef<const at::Tensor*> targets) {
  at::DimVector shape(loop.rank), dense(loop.rank);
  for (int dim = 0; dim < loop.rank; ++dim) {
    shape.rbegin()[dim] = loop.sizes[dim];
    dense.rbegin()[dim] = loop.count_before(dim);
  }
  c10::SmallVector<HugePageRequest, 2> huge_pages;
  for (Sums& sums : all) {
    const DType dtype = program.nodes[program.outputs[sums.output]].dtype;
    sums.stored = allocate(shape, dense, dtype, c10::kCPU);
    huge_pages.push_back(prepare_pages(sums.stored));
    Strided& terms = loop.operands[sums.output];
    terms.data = static_cast<char*>(sums.stored.mutable_data_ptr());
    for (int dim = 0; dim < loop.rank; ++dim)
      terms.strides[dim] = loop.count_before(dim) * size_of(dtype);
  }
  program.summed = 0;
  run_checked(call, c10::kCPU, program, loop);
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  for (Sums& sums : all) {
    const at::Tensor &target = *targets[sums.output], terms(std::move(sums.stored));
    const int64_t size = target.element_size(),
                  offset = sums.target.data - static_cast<const char*>(target.const_data_ptr());
    at::DimVector kept = shape, strides(loop.rank), dims;
    for (int dim = 0; dim < loop.rank; ++dim) {
      strides[dim] = sums.target.strides[loop.rank - 1 - dim] / size;
      if (strides[dim] != 0) continue;
      dims.push_back(dim);
      kept[dim] = 1;
    }
    target.as_strided(kept, strides, offset / size)
        .copy_(dims.empty() ? terms : terms.sum(dims, true));
  }
}

}  // namespace

void run_summed(const Call& call, c10::Device device, const Program& program, Loop& loop,
                c10::ArrayRef<const at::Tensor*> targets) {
  loop.row_rank == 0 ? loop.simplify(leader_of(program, loop))
                     : loop.simplify_rows(!program.has_spans());
  if (!device.is_cpu()) return run_checked(call, device, program, loop);
  const int64_t count = loop.element_count();
  AllSums all;
  bool pays = true;
  for (int i = 0; i < int(program.outputs.size()); ++i) {
    if (!(program.summed >> i & 1)) continue;
    Sums& sums = all.emplace_back(Sums{i, loop.operands[i]});
    for (int dim = 0; dim < loop.rank; ++dim)
      sums.count *= sums.target.strides[dim] == 0 ? 1 : loop.sizes[dim];
    pays &= program.nodes[program.outputs[i]].dtype == DType::kFloat32 &&
            sums.count * kFewestTerms <= count;
  }
  const int64_t parts = std::clamp<int64_t>(count / kElementsForAThread, 1, at::get_num_threads());
  const int dim = pays ? dim_to_divide(loop, all, parts) : -1;
  dim < 0 ? store_and_sum(call, program, loop, all, targets)
          : add_up_in_tiles(call, program, loop, all, dim, parts);
}

}  // namespace elemwise
