#include "ops/call.h"

namespace elemwise {
namespace {

struct TorchType {
  c10::ScalarType type;
  const char* name;
};

constexpr TorchType kTorchTypes[kDTypeCount] = {
    {c10::kBool, "bool"},      {c10::kByte, "uint8"},        {c10::kChar, "int8"},
    {c10::kShort, "int16"},    {c10::kInt, "int32"},         {c10::kLong, "int64"},
    {c10::kHalf, "float16"},   {c10::kBFloat16, "bfloat16"}, {c10::kFloat, "float32"},
    {c10::kDouble, "float64"},
};

const char* kind_of(c10::ScalarType type) {
  if (c10::isComplexType(type)) return "complex dtype ";
  return c10::isQIntType(type) ? "qint dtype " : "dtype ";
}

}  // namespace

c10::ScalarType to_torch(DType dtype) { return kTorchTypes[int(dtype)].type; }

const char* name_of(DType dtype) { return kTorchTypes[int(dtype)].name; }

DType Call::checked_dtype(c10::ScalarType type, const char* what) const {
  for (int i = kDTypeCount - 1; i >= 0; --i) {
    if (kTorchTypes[i].type == type) return DType(i);
  }
  ELEMWISE_CHECK_AS(NotImplementedError, false, *this, what, " has the ", kind_of(type),
                    c10::getDtypeNames(type).first, ", which is not supported");
}

DType Call::check_tensor(const char* name, const at::TensorBase& tensor) const {
  ELEMWISE_CHECK_AS(TypeError, tensor.defined(), *this, name,
                    " must be a tensor or a number, not None");
  ELEMWISE_CHECK_AS(NotImplementedError, !tensor.is_nested(), *this, name,
                    " is a nested tensor, which is not supported");
  ELEMWISE_CHECK_AS(NotImplementedError, tensor.layout() == c10::kStrided, *this, name, " is ",
                    tensor.is_mkldnn() ? "an mkldnn" : "a sparse", " tensor (", tensor.layout(),
                    "), which is not supported; call to_dense() first");
  const DType dtype = checked_dtype(tensor.scalar_type(), name);
  ELEMWISE_CHECK(tensor.is_meta() || tensor.numel() == 0 || tensor.storage().data() != nullptr,
                 *this, name, " has elements, but its storage was freed");
  return dtype;
}

void Call::join_device(const char* name, const at::TensorBase& tensor) {
  if (device_source_ == nullptr) {
    device_source_ = name;
    device = tensor.device();
  }
  ELEMWISE_CHECK(tensor.device() == device, *this,
                 "expected all tensors to be on the same device, but ", device_source_, " is on ",
                 device, " and ", name, " is on ", tensor.device());
}

void Call::add_number(const char* name, Number value, DType dtype) {
  operands[operand_count++] = {name, nullptr, value, dtype, true};
}

void Call::add_tensor(const char* name, const at::TensorBase& tensor, bool weak) {
  const bool by_value =
      tensor.defined() && tensor.is_cpu() && !tensor.is_nested() && tensor.dim() == 0;
  if (by_value && weak && tensor.scalar_type() == c10::kUInt64) {
    // How an integer number past int64 is boxed.
    return add_number(name, Number(*static_cast<const uint64_t*>(tensor.const_data_ptr())),
                      DType::kInt64);
  }
  Operand& operand = operands[operand_count++];
  operand = {name, nullptr, {}, check_tensor(name, tensor), weak};
  if (by_value) {
    operand.value = Number::load(tensor.const_data_ptr(), operand.dtype);
  } else {
    operand.tensor = &tensor;
    join_device(name, tensor);
  }
}

void Call::set_out(const at::TensorBase& tensor) {
  check_tensor("out", tensor);
  join_device("out", tensor);
  out = &tensor;
}

}  // namespace elemwise
