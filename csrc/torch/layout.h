// Broadcasting, and the strides of a new result. These follow TensorIterator's rules.
#pragma once

#include <ATen/core/DimVector.h>

#include "ir/loop.h"
#include "torch/call.h"

namespace elemwise {

// A tensor as broadcasting sees it. `back` counts dimensions from the last, which is 0.
struct Input {
  const char* name;
  c10::IntArrayRef sizes, strides;
  const at::TensorBase* tensor;
  int64_t trailing = 0;  // dimensions of size 1 that follow its own; negative hides its last ones

  Input(const char* name, const at::TensorBase& tensor, int64_t trailing = 0)
      : name(name),
        sizes(tensor.sizes()),
        strides(tensor.strides()),
        tensor(&tensor),
        trailing(trailing) {}

  int64_t rank() const { return static_cast<int64_t>(sizes.size()) + trailing; }
  bool has(int64_t back) const { return back >= trailing && back < rank(); }
  int64_t size(int64_t back) const { return has(back) ? sizes[rank() - 1 - back] : 1; }
  // Along a dimension whose size in the result is `extent`.
  int64_t stride(int64_t back, int64_t extent) const {
    return has(back) && size(back) == extent ? strides[rank() - 1 - back] : 0;
  }
};

using Inputs = c10::SmallVector<Input, 8>;

// Those that have a bit in `mask`.
Inputs selected(const Inputs& inputs, uint32_t mask);

at::DimVector broadcast_shape(const Call& call, c10::ArrayRef<Input> inputs);

// PyTorch has three rules, which differ only in the strides of dimensions of size 1.
enum class StrideRule { kTensorsOnly, kBesideScalar, kCopy };

at::DimVector result_strides(c10::IntArrayRef shape, c10::ArrayRef<Input> inputs, StrideRule rule);
at::DimVector contiguous_strides(c10::IntArrayRef shape);
at::DimVector channels_last_strides(c10::IntArrayRef shape);

// Begins a loop over a shape that is not empty.
void start_loop(Loop& loop, c10::IntArrayRef shape);
void add_operand(Loop& loop, c10::IntArrayRef shape, const Input& operand);

}  // namespace elemwise
