#include "torch/layout.h"

#include <algorithm>
#include <numeric>

namespace elemwise {
namespace {

// `order` lists dimensions, counted from the last, from the innermost outwards.
at::DimVector dense_strides(c10::IntArrayRef shape, c10::IntArrayRef order) {
  at::DimVector strides(shape.size());
  uint64_t stride = 1;  // may wrap for a shape that allocation then refuses
  for (int64_t back : order) {
    strides[shape.size() - 1 - back] = static_cast<int64_t>(stride & INT64_MAX);
    stride *= std::max<int64_t>(shape[shape.size() - 1 - back], 1);
  }
  return strides;
}

at::DimVector natural_order(size_t rank) {
  at::DimVector order(rank);
  std::iota(order.begin(), order.end(), 0);
  return order;
}

// Positive if dimension `a` belongs outside `b`, negative if inside, 0 if no input has a say.
int compare_dims(c10::IntArrayRef shape, c10::ArrayRef<Input> inputs, int64_t a, int64_t b) {
  const int64_t size_a = shape[shape.size() - 1 - a], size_b = shape[shape.size() - 1 - b];
  for (const Input& input : inputs) {
    const int64_t stride_a = input.stride(a, size_a), stride_b = input.stride(b, size_b);
    if (stride_a == 0 || stride_b == 0) continue;
    if (stride_a != stride_b) return stride_a < stride_b ? -1 : 1;
    if (size_a > size_b) return 1;
  }
  return 0;
}

}  // namespace

Inputs selected(const Inputs& inputs, uint32_t mask) {
  Inputs chosen;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (mask >> i & 1) chosen.push_back(inputs[i]);
  }
  return chosen;
}

at::DimVector broadcast_shape(const Call& call, c10::ArrayRef<Input> inputs) {
  int64_t rank = 0;
  for (const Input& input : inputs) rank = std::max(rank, input.rank());
  at::DimVector shape(rank, 1);
  for (int64_t back = 0; back < rank; ++back) {
    const Input* source = nullptr;
    for (const Input& input : inputs) {
      if (input.size(back) == 1) continue;
      if (source == nullptr) source = &input;
      ELEMWISE_CHECK(input.size(back) == source->size(back), call, source->name, " of shape ",
                     source->sizes, " and ", input.name, " of shape ", input.sizes,
                     " do not broadcast: size ", source->size(back), " must match size ",
                     input.size(back), " at dimension ", rank - 1 - back);
    }
    if (source != nullptr) shape[rank - 1 - back] = source->size(back);
  }
  return shape;
}

at::DimVector contiguous_strides(c10::IntArrayRef shape) {
  return dense_strides(shape, natural_order(shape.size()));
}

at::DimVector channels_last_strides(c10::IntArrayRef shape) {
  return dense_strides(shape, {2, 0, 1, 3});
}

at::DimVector result_strides(c10::IntArrayRef shape, c10::ArrayRef<Input> inputs, StrideRule rule) {
  const auto all = [&](auto test) { return std::all_of(inputs.begin(), inputs.end(), test); };
  if (rule == StrideRule::kCopy && inputs[0].tensor->is_non_overlapping_and_dense()) {
    return at::DimVector(inputs[0].strides);
  }
  if (rule == StrideRule::kTensorsOnly && all([&](const Input& in) { return in.sizes == shape; })) {
    if (all([](const Input& in) { return in.tensor->is_contiguous(); }))
      return contiguous_strides(shape);
    if (all([](const Input& in) {
          return in.tensor->is_contiguous(c10::MemoryFormat::ChannelsLast);
        })) {
      return channels_last_strides(shape);
    }
    if (inputs[0].tensor->is_non_overlapping_and_dense() &&
        all([&](const Input& in) { return in.strides == inputs[0].strides; })) {
      return at::DimVector(inputs[0].strides);
    }
  }
  // An insertion sort that looks past the dimensions on which the inputs are silent.
  at::DimVector order = natural_order(shape.size());
  for (int64_t next = 1; next < static_cast<int64_t>(order.size()); ++next) {
    for (int64_t moving = next, other = next - 1; other >= 0; --other) {
      const int comparison = compare_dims(shape, inputs, order[other], order[moving]);
      if (comparison < 0) break;
      if (comparison == 0) continue;
      std::swap(order[other], order[moving]);
      moving = other;
    }
  }
  return dense_strides(shape, order);
}

void start_loop(Loop& loop, c10::IntArrayRef shape) {
  for (auto size = shape.rbegin(); size != shape.rend(); ++size) {
    if (*size != 1) loop.sizes[loop.rank++] = *size;
  }
}

void add_operand(Loop& loop, c10::IntArrayRef shape, const Input& operand) {
  Strided& strided = loop.operands[loop.operand_count++];
  strided.data = static_cast<char*>(const_cast<void*>(operand.tensor->const_data_ptr()));
  const int64_t element_size = operand.tensor->element_size();
  int64_t* stride = strided.strides;
  for (size_t back = 0; back < shape.size(); ++back) {
    const int64_t extent = shape[shape.size() - 1 - back];
    if (extent != 1) *stride++ = operand.stride(back, extent) * element_size;
  }
}

}  // namespace elemwise
