#include "torch/summing.h"

#include <ATen/Parallel.h>
#include <c10/util/accumulate.h>

#include <numeric>

#include "torch/backend.h"
#include "torch/compose.h"
#include "torch/cpu_runner.h"

namespace elemwise {
namespace {

constexpr int64_t kElementsForAThread = 1 << 15;
// Float64 sums pay only if they are this many times fewer than their terms.
constexpr int64_t kFewestTerms = 4;
// A part's rows are no shorter than this.
constexpr int64_t kShortestRow = 256;

// Where the sums of one output lie.
struct Sums {
  int output;
  at::DimVector strides;  // for each dimension of the result; 0 where it is summed over
  int64_t count = 1;
};

// In the order of `dense`, so that a tile's rows are contiguous in them or fall on one element.
Sums lay_out(int output, c10::IntArrayRef wanted, c10::IntArrayRef dense) {
  Sums sums{output, at::DimVector(dense.size())};
  at::DimVector order(wanted.size());
  const int64_t skipped = dense.size() - wanted.size();
  std::iota(order.begin(), order.end(), skipped);
  std::sort(order.begin(), order.end(), [&](int64_t a, int64_t b) { return dense[a] < dense[b]; });
  for (int64_t dim : order) {
    if (wanted[dim - skipped] != 1) sums.strides[dim] = sums.count;
    sums.count *= wanted[dim - skipped];
  }
  return sums;
}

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

}  // namespace

std::vector<at::Tensor> run_and_sum(const FusedCall& fused,
                                    c10::ArrayRef<c10::IntArrayRef> wanted) {
  Composition values(fused.script(), fused.inputs);
  const std::vector<int>& outputs = fused.script().outputs;
  uint32_t needed = 0;
  for (int output : outputs) needed |= values[output].inputs;
  const Inputs sources = fused.tensors(needed);
  const at::DimVector shape = broadcast_shape(fused.call, sources);
  const int64_t count = c10::multiply_integers(shape);
  if (count < kElementsForAThread || outputs.size() + sources.size() >= kMaxOperands) return {};
  const at::DimVector dense = result_strides(shape, sources, StrideRule::kTensorsOnly);

  Loop loop;
  start_loop(loop, shape);
  std::vector<at::Tensor> results(outputs.size());
  c10::SmallVector<Sums, Script::kMaxOutputs> all;
  for (size_t i = 0; i < outputs.size(); ++i) {
    const DType dtype = values[outputs[i]].operand.dtype;
    if (dtype == DType::kFloat32 && c10::multiply_integers(wanted[i]) * kFewestTerms <= count)
      all.push_back(lay_out(i, wanted[i], dense));
  }
  if (all.empty()) return {};
  const Sums* next = all.begin();
  for (size_t i = 0; i < outputs.size(); ++i) {
    const Composition::Value& value = values[outputs[i]];
    values.program().outputs.push_back(values.output_step(outputs[i]));
    if (next != all.end() && size_t(next->output) == i) {
      add_strides(loop, shape, next++->strides);
    } else {
      results[i] = at::Tensor(allocate(shape, dense, value.operand.dtype, c10::kCPU));
      add_operand(loop, shape, {"out", results[i]});
    }
  }
  Program program = fused.add_inputs(values.program(), needed, shape, loop);
  // No real operand need span every dimension, so one that does sets their order.
  add_strides(loop, shape, dense);
  loop.simplify(loop.operand_count - 1);
  --loop.operand_count;

  const int64_t parts = std::min<int64_t>(at::get_num_threads(), count / kElementsForAThread);
  const int dim = dim_to_divide(loop, all, parts);
  if (dim < 0) return {};
  for (const Sums& sums : all) {
    const int64_t copies = loop.operands[sums.output].strides[dim] == 0 ? parts : 1;
    at::Tensor& totals = results[sums.output];
    totals =
        at::Tensor(allocate({copies, sums.count}, {sums.count, 1}, DType::kFloat64, c10::kCPU));
    loop.operands[sums.output].data = static_cast<char*>(totals.zero_().mutable_data_ptr());
    program.summed |= 1 << sums.output;
  }
  std::vector<Loop> loops = divide(loop, dim, parts);
  for (int64_t part = 0; part < parts; ++part) {
    for (const Sums& sums : all) {
      const int64_t copy = part % results[sums.output].size(0);
      loops[part].operands[sums.output].data += copy * sums.count * sizeof(double);
    }
    loops[part].drop_unit_dimensions();
  }
  ELEMWISE_CHECK(run_apart(program, loops.data(), parts), fused.call,
                 "ZeroDivisionError: an integer divisor is 0");

  for (const Sums& sums : all) {
    at::Tensor& totals = results[sums.output];
    const c10::IntArrayRef sizes = wanted[sums.output];
    at::DimVector strides(sums.strides.end() - sizes.size(), sums.strides.end());
    for (int64_t& stride : strides) stride = std::max<int64_t>(stride, 1);
    totals =
        (totals.size(0) == 1 ? totals : totals.sum(0)).to(c10::kFloat).as_strided(sizes, strides);
  }
  return results;
}

}  // namespace elemwise
