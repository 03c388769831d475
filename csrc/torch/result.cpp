#include "torch/result.h"

#include "torch/backend.h"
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
  const Input whole(input.name, *input.tensor);
  const DType dtype = call.checked_dtype(input.tensor->scalar_type(), input.name);
  at::TensorBase copy = allocate(whole.sizes, result_strides(whole.sizes, whole, StrideRule::kCopy),
                                 dtype, call.device);
  Program program;
  program.outputs = {program.step(Op::cast, compute_type(dtype), dtype, {program.input(1, dtype)})};
  Loop loop;
  start_loop(loop, whole.sizes);
  add_operand(loop, whole.sizes, {"copy", copy});
  add_operand(loop, whole.sizes, whole);
  loop.simplify();
  run_checked(call, call.device, program, loop);
  return copy;
}

}  // namespace

Result::Result(const Call& call, c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype)
    : call_(call) {
  check_device(call);
  if (call.out == nullptr) {
    tensor_ = allocate(shape, strides, dtype, call.device);
    return;
  }
  tensor_ = *call.out;
  ELEMWISE_CHECK(tensor_.sizes() == shape, call, "out has shape ", tensor_.sizes(),
                 ", but the result has shape ", shape);
  ELEMWISE_CHECK(tensor_.scalar_type() == to_torch(dtype), call, "out has dtype ",
                 name_of(call.checked_dtype(tensor_.scalar_type(), "out")),
                 ", but the result has dtype ", name_of(dtype));
  ELEMWISE_CHECK(!has_elements() || !overlaps_itself(tensor_), call, "out, of shape ", shape,
                 " and strides ", tensor_.strides(),
                 ", overlaps itself: more than one element refers to a single memory location");
  tensor_.unsafeGetTensorImpl()->bump_version();
  if (has_elements()) tensor_.mutable_data_ptr();  // gives a lazy clone memory of its own
}

Input Result::readable(const Input& input, bool elementwise) {
  if (call_.out == nullptr || (elementwise && is_same_view(input, tensor_)) ||
      !may_overlap(tensor_, *input.tensor)) {
    return input;
  }
  copies_.push_front(copy_of(call_, input));
  return {input.name, copies_.front(), input.trailing};
}

at::TensorBase run_program(const Call& call, const Program& program, c10::ArrayRef<Input> inputs,
                           StrideRule rule) {
  const at::DimVector shape = broadcast_shape(call, inputs);
  Result result(call, shape, result_strides(shape, inputs, rule),
                program.nodes[program.outputs[0]].dtype);
  if (!result.has_elements()) return result.tensor();

  Loop loop;
  start_loop(loop, shape);
  add_operand(loop, shape, {"out", result.tensor()});
  for (const Input& input : inputs) add_operand(loop, shape, result.readable(input));
  loop.simplify();
  run_checked(call, call.device, program, loop);
  return result.tensor();
}

}  // namespace elemwise
