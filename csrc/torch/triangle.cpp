#include "torch/triangle.h"

#include <algorithm>

#include "torch/backend.h"
#include "torch/destination.h"

namespace elemwise {
namespace {

void check_diagonal(const Call& call, const Operand& diagonal, c10::IntArrayRef batch) {
  if (!diagonal.is_present()) return;
  ELEMWISE_CHECK_AS(TypeError, is_integer(diagonal.dtype), call,
                    "diagonal must be an integer or an integer tensor, not ",
                    name_of(diagonal.dtype));
  ELEMWISE_CHECK_AS(ValueError, !diagonal.value.is_past_int64(), call, "diagonal is ",
                    diagonal.value.to_string(), ", which overflows int64");
  if (diagonal.is_by_value() || diagonal.tensor->numel() == 1) return;
  const c10::IntArrayRef sizes = diagonal.tensor->sizes();
  const auto broadcasts = [](int64_t size, int64_t to) { return size == 1 || size == to; };
  ELEMWISE_CHECK(std::equal(sizes.begin(), sizes.end(), batch.begin(), batch.end(), broadcasts),
                 call, "diagonal has shape ", sizes,
                 ", but must have one element, or the rank of x's batch shape ", batch,
                 " and broadcast to it");
}

uint64_t fill_element(const Call& call, const Operand& fill, DType dtype) {
  ELEMWISE_CHECK_AS(TypeError,
                    fill.is_by_value() || (fill.tensor->is_meta() && fill.tensor->dim() == 0), call,
                    "fill must be a number, not a tensor of shape ", fill.tensor->sizes(), " on ",
                    fill.tensor->device());
  ELEMWISE_CHECK(is_float(dtype) || fill.value.fits(dtype), call, "fill is ",
                 fill.value.to_string(), ", which cannot be converted to ", name_of(dtype),
                 " exactly");
  return fill.value.to_element(dtype);
}

Triangle::MatrixStrides matrix_strides(const at::TensorBase& tensor) {
  return {tensor.stride(-2) * tensor.element_size(), tensor.stride(-1) * tensor.element_size()};
}

}  // namespace

at::TensorBase run_triangle(const Call& call) {
  const Operand &x = call.operands[0], &diagonal = call.operands[1];
  const c10::IntArrayRef shape = x.is_by_value() ? c10::IntArrayRef() : x.tensor->sizes();
  ELEMWISE_CHECK(shape.size() >= 2, call, "x must have at least 2 dimensions, but has shape ",
                 shape);
  const c10::IntArrayRef batch = shape.slice(0, shape.size() - 2);
  check_diagonal(call, diagonal, batch);

  Triangle triangle;
  triangle.fill = fill_element(call, call.operands[2], x.dtype);
  check_device(call);
  Destination result{0, call.out ? *call.out : at::TensorBase(), at::DimVector(shape),
                     contiguous_strides(shape)};
  result.open(call, x.dtype, call.device);
  if (!result.has_elements()) return result.tensor;

  ReadFirst read_first(call);
  const auto readable = [&](const Operand& operand, bool elementwise) {
    const Input input(operand.name, *operand.tensor);
    return call.out ? read_first(input, *call.out, elementwise) : input;
  };
  const at::TensorBase& in = *readable(x, true).tensor;
  triangle.rows = in.size(-2);
  triangle.cols = in.size(-1);
  triangle.out = matrix_strides(result.tensor);
  triangle.in = matrix_strides(in);
  triangle.dtype = x.dtype;
  triangle.upper = call.upper && call.signature.kind != Signature::Kind::kTril;

  Loop& loop = triangle.batch;
  start_loop(loop, batch);
  add_operand(loop, batch, {"out", result.tensor, -2});
  add_operand(loop, batch, {x.name, in, -2});
  if (diagonal.is_by_value()) {
    triangle.set_diagonal(diagonal.value.to_int64());
  } else {
    add_operand(loop, batch, readable(diagonal, false));
    triangle.diagonal_dtype = diagonal.dtype;
  }
  loop.simplify();
  run_on(call.device, triangle);
  return result.tensor;
}

}  // namespace elemwise
