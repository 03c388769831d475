#include "torch/destination.h"

#include "torch/backend.h"
#include "torch/execute.h"
#include "torch/overlap.h"

namespace elemwise {
namespace {

bool is_same_view(const Input& input, const at::TensorBase& out) {
  if (input.tensor->const_data_ptr() != out.const_data_ptr()) return false;
  if (input.tensor->element_size() != out.element_size()) return false;
  for (int64_t dim = 0; dim < out.dim(); ++dim) {
    const int64_t size = out.size(dim);
    if (size > 1 && input.stride(out.dim() - 1 - dim, size) != out.stride(dim)) return false;
  }
  return true;
}

at::TensorBase copy_of(const Call& call, const Input& input) {
  const DType dtype = call.checked_dtype(input.tensor->scalar_type(), input.name);
  Builder copy;
  const NodeId source = copy.node({input.name, input.tensor, {}, dtype}, dtype);
  copy.program.outputs = {copy.program.step(Op::cast, compute_type(dtype), dtype, {source})};
  Destination destination;
  destination.sources = 1;
  execute(call, copy, &destination);
  return destination.tensor;
}

}  // namespace

void Destination::open(const Call& call, DType dtype, c10::Device device) {
  if (!tensor.defined()) {
    tensor = allocate(shape, strides, dtype, device);
    huge_pages = prepare_pages(tensor);
    return;
  }
  ELEMWISE_CHECK(tensor.sizes() == c10::IntArrayRef(shape), call, "out has shape ", tensor.sizes(),
                 ", but the result has shape ", shape);
  ELEMWISE_CHECK(tensor.scalar_type() == to_torch(dtype), call, "out has dtype ",
                 name_of(call.checked_dtype(tensor.scalar_type(), "out")),
                 ", but the result has dtype ", name_of(dtype));
  ELEMWISE_CHECK(!has_elements() || !overlaps_itself(tensor), call, "out, of shape ", shape,
                 " and strides ", tensor.strides(),
                 ", overlaps itself: more than one element refers to a single memory location");
  tensor.unsafeGetTensorImpl()->bump_version();
  if (has_elements()) tensor.mutable_data_ptr();  // gives a lazy clone memory of its own
}

Input ReadFirst::operator()(const Input& input, const at::TensorBase& out, bool elementwise) {
  if ((elementwise && is_same_view(input, out)) || !may_overlap(out, *input.tensor)) return input;
  copies_.push_front(copy_of(call_, input));
  return {input.name, copies_.front(), input.trailing};
}

}  // namespace elemwise
