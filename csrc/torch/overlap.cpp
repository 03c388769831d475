#include "torch/overlap.h"

#include <algorithm>
#include <vector>

namespace elemwise {
namespace {

struct Dim {
  int64_t stride, size;
  int64_t reach() const { return stride * (size - 1); }
};
using Dims = c10::SmallVector<Dim, 8>;

// The dimensions that have more than one element, innermost first.
Dims sorted_dims(const Extent& view) {
  Dims dims;
  for (size_t i = 0; i < view.sizes.size(); ++i) {
    if (view.sizes[i] > 1) dims.push_back({view.strides[i] * view.element_size, view.sizes[i]});
  }
  std::sort(dims.begin(), dims.end(), [](Dim a, Dim b) { return a.stride < b.stride; });
  return dims;
}

// Marks every offset that the dimensions reach from `offset`; true if one was marked before.
bool revisits(c10::ArrayRef<Dim> dims, int64_t offset, std::vector<bool>& seen) {
  if (dims.empty()) {
    const bool before = seen[offset];
    seen[offset] = true;
    return before;
  }
  for (int64_t i = 0; i < dims[0].size; ++i) {
    if (revisits(dims.slice(1), offset + i * dims[0].stride, seen)) return true;
  }
  return false;
}

// The bytes that a tensor covers, with the dimensions that step by whole periods folded away.
int64_t span(const Dims& dims, int64_t element_size, int64_t period) {
  int64_t bytes = element_size;
  for (Dim dim : dims) bytes += dim.stride % period == 0 ? 0 : dim.reach();
  return bytes;
}

}  // namespace

bool overlaps_itself(const at::TensorBase& tensor) {
  if (tensor.is_non_overlapping_and_dense()) return false;
  const Dims dims = sorted_dims({0, tensor.sizes(), tensor.strides(), 1});
  // Only dimensions up to the last one that steps inside the span of the lower ones can collide.
  int64_t reach = 0, tangled_reach = 0;
  size_t tangled = 0;
  for (size_t i = 0; i < dims.size(); ++i) {
    if (dims[i].stride == 0) return true;
    const bool steps_inside = dims[i].stride <= reach;
    reach += dims[i].reach();
    if (steps_inside) {
      tangled = i + 1;
      tangled_reach = reach;
    }
  }
  if (tangled == 0) return false;
  std::vector<bool> seen(tangled_reach + 1);
  return revisits({dims.data(), tangled}, 0, seen);
}

bool may_overlap(const at::TensorBase& a, const at::TensorBase& b) {
  // Addresses, since distinct storages can share memory (torch.from_numpy, DLPack).
  const auto extent_of = [](const at::TensorBase& x) {
    return Extent{reinterpret_cast<intptr_t>(x.const_data_ptr()), x.sizes(), x.strides(),
                  x.element_size()};
  };
  const Extent first = extent_of(a), second = extent_of(b);
  const int64_t gap = second.address - first.address;
  return gap < static_cast<int64_t>(a.storage().nbytes()) &&
         -gap < static_cast<int64_t>(b.storage().nbytes()) && may_overlap(first, second);
}

bool may_overlap(const Extent& a, const Extent& b) {
  const int64_t gap = b.address - a.address, size_a = a.element_size, size_b = b.element_size;
  const Dims dims_a = sorted_dims(a), dims_b = sorted_dims(b);
  if (gap >= span(dims_a, size_a, INT64_MAX) || -gap >= span(dims_b, size_b, INT64_MAX))
    return false;
  // Interleaved views, such as the two halves of every row, occupy different parts of a period.
  return std::none_of(dims_a.begin(), dims_a.end(), [&](Dim dim) {
    const int64_t period = dim.stride;
    if (period == 0) return false;
    const int64_t phase = (gap % period + period) % period;
    return span(dims_a, size_a, period) <= phase && phase + span(dims_b, size_b, period) <= period;
  });
}

}  // namespace elemwise
