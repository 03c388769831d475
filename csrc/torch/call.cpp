#include "torch/call.h"

namespace elemwise {
namespace {

#define X(name, T, bytes, text, torch_name) c10::ScalarType::torch_name,
constexpr c10::ScalarType kTorchTypes[] = {ELEMWISE_ALL_DTYPES(X)};
#undef X

const char* kind_of(c10::ScalarType type) {
  if (c10::isComplexType(type)) return "complex dtype ";
  return c10::isQIntType(type) ? "qint dtype " : "dtype ";
}

}  // namespace

c10::ScalarType to_torch(DType dtype) { return kTorchTypes[int(dtype)]; }

DType Call::checked_dtype(c10::ScalarType type, const char* what) const {
  if (type == c10::kFloat) return DType::kFloat32;
  for (int i = 0; i < kAllDTypeCount; ++i) {
    if (kTorchTypes[i] == type) return DType(i);
  }
  ELEMWISE_CHECK_AS(NotImplementedError, false, *this, what, " has the ", kind_of(type),
                    c10::getDtypeNames(type).first, ", which is not supported");
}

void Call::check_storage(const char* name, const at::TensorBase& tensor) const {
  ELEMWISE_CHECK(tensor.is_meta() || tensor.numel() == 0 || tensor.storage().data() != nullptr,
                 *this, name, " has elements, but its storage was freed");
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
  check_storage(name, tensor);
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

Operand Call::operand_of(const char* name, const at::TensorBase& tensor, bool is_number) {
  const bool by_value =
      tensor.defined() && tensor.is_cpu() && !tensor.is_nested() && tensor.dim() == 0;
  if (by_value && is_number && tensor.scalar_type() == c10::kUInt64) {
    // How an integer number past int64 is boxed.
    check_storage(name, tensor);
    return Operand::number(name, Number(*static_cast<const uint64_t*>(tensor.const_data_ptr())),
                           DType::kInt64);
  }
  const DType dtype = check_tensor(name, tensor);
  if (by_value)
    return {name, nullptr, Number::load(tensor.const_data_ptr(), dtype), dtype, is_number};
  join_device(name, tensor);
  return {name, &tensor, {}, dtype, is_number, tensor.dim() != 0};
}

void Call::set_out(const at::TensorBase& tensor) {
  check_tensor("out", tensor);
  join_device("out", tensor);
  out = &tensor;
}

}  // namespace elemwise
