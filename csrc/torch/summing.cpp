#include "torch/summing.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include <cstring>
#include <numeric>

#include "torch/backend.h"
#include "torch/cpu_runner.h"

namespace elemwise {
namespace {

constexpr int64_t kElementsForAThread = 1 << 15;
// Float64 sums pay only if they are this many times fewer than their terms.
constexpr int64_t kFewestTerms = 4;
// A part's rows are no shorter than this.
constexpr int64_t kShortestRow = 256;

using Sums = Summation::Sums;

void add_strides(Loop& loop, c10::IntArrayRef shape, c10::IntArrayRef strides) {
  Strided& operand = loop.operands[loop.operand_count++];
  operand.data = nullptr;
  int64_t* next = operand.strides;
  for (int64_t dim = shape.size() - 1; dim >= 0; --dim) {
    if (shape[dim] != 1) *next++ = strides[dim] * sizeof(double);
  }
}

// The dimension to divide among threads, or -1. Each thread needs its own copy of the sums that do
// not vary along it, so it is the one with the fewest of those.
int dim_to_divide(const Loop& loop, c10::ArrayRef<Sums> all, int64_t parts) {
  if (parts == 1) return 0;
  int best = -1;
  int64_t fewest = loop.element_count() / (kFewestTerms * (parts - 1));
  for (int dim = 0; dim < loop.rank; ++dim) {
    const int64_t size = loop.sizes[dim];
    const bool is_even =
        dim == 0 ? size >= kShortestRow * parts : size >= 4 * parts || size % parts == 0;
    int64_t copied = 0;
    for (const Sums& sums : all)
      copied += loop.operands[sums.output].strides[dim] == 0 ? sums.count : 0;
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

// Adds up the threads' copies, which are the rows of `totals`. ATen's ops take longer to start.
void round_totals(const at::TensorBase& totals, const at::TensorBase& result) {
  const int64_t count = totals.size(1);
  double* const total = totals.mutable_data_ptr<double>();
  for (const double* copy = total + count; copy != total + totals.numel(); copy += count)
    std::transform(total, total + count, copy, total, std::plus());
  Program cast;
  cast.outputs = {
      cast.step(Op::cast, DType::kFloat32, DType::kFloat32, {cast.input(1, DType::kFloat64)})};
  Loop loop;
  loop.sizes[loop.rank++] = count;
  for (const at::TensorBase* tensor : {&result, &totals}) {
    Strided& operand = loop.operands[loop.operand_count++];
    operand.data = static_cast<char*>(tensor->mutable_data_ptr());
    operand.strides[0] = tensor->element_size();
  }
  cpu_runner().run(cast, loop, nullptr);
}

}  // namespace

bool Summation::pays(const Destination& destination, DType dtype) {
  const int64_t count = c10::multiply_integers(destination.shape);
  return dtype == DType::kFloat32 && count != 0 &&
         c10::multiply_integers(*destination.summed_to) * kFewestTerms <= count;
}

// In the order of `dense`, so that a tile's rows are contiguous in the sums or fall on one of them.
void Summation::add(Destination& destination, c10::IntArrayRef dense, Loop& loop) {
  const c10::IntArrayRef wanted = *destination.summed_to;
  Sums sums{&destination, loop.operand_count, at::DimVector(dense.size())};
  at::DimVector order(wanted.size());
  const int64_t skipped = dense.size() - wanted.size();
  std::iota(order.begin(), order.end(), skipped);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return dense[a] < dense[b]; });
  for (int64_t dim : order) {
    if (wanted[dim - skipped] != 1) sums.strides[dim] = sums.count;
    sums.count *= wanted[dim - skipped];
  }
  add_strides(loop, destination.shape, sums.strides);
  all_.push_back(sums);
}

bool Summation::run(const Call& call, Program& program, c10::IntArrayRef dense, Loop& loop) {
  if (loop.operand_count == kMaxOperands) return false;
  // No real operand need span every dimension, so one that does sets their order.
  add_strides(loop, all_[0].destination->shape, dense);
  loop.simplify(loop.operand_count - 1);
  --loop.operand_count;

  const int64_t parts =
      std::clamp<int64_t>(loop.element_count() / kElementsForAThread, 1, at::get_num_threads());
  const int dim = dim_to_divide(loop, all_, parts);
  if (dim < 0) return false;
  for (Sums& sums : all_) {
    const int64_t copies = loop.operands[sums.output].strides[dim] == 0 ? parts : 1;
    sums.totals = allocate({copies, sums.count}, {sums.count, 1}, DType::kFloat64, c10::kCPU);
    const HugePageRequest huge_pages = prepare_pages(sums.totals);
    loop.operands[sums.output].data =
        static_cast<char*>(std::memset(sums.totals.mutable_data_ptr(), 0, sums.totals.nbytes()));
    program.summed |= 1 << sums.output;
  }
  std::vector<Loop> loops = divide(loop, dim, parts);
  for (int64_t part = 0; part < parts; ++part) {
    for (const Sums& sums : all_) {
      const int64_t copy = part % sums.totals.size(0);
      loops[part].operands[sums.output].data += copy * sums.count * sizeof(double);
    }
    loops[part].drop_unit_dimensions();
  }
  run_apart_checked(call, program, loops);

  for (const Sums& sums : all_) {
    const c10::IntArrayRef sizes = *sums.destination->summed_to;
    at::DimVector strides(sums.strides.end() - sizes.size(), sums.strides.end());
    for (int64_t& stride : strides) stride = std::max<int64_t>(stride, 1);
    at::TensorBase& result = sums.destination->tensor;
    if (!result.defined()) result = allocate(sizes, strides, DType::kFloat32, c10::kCPU);
    round_totals(sums.totals, result);
  }
  return true;
}

void Summation::give_up(const Call& call) {
  for (const Sums& sums : all_) {
    sums.destination->summed_to.reset();
    sums.destination->open(call, DType::kFloat32, c10::kCPU);
  }
}

}  // namespace elemwise
