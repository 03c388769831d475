#include "torch/promotion.h"

#include <c10/core/DefaultDtype.h>

#include <algorithm>
#include <optional>

namespace elemwise {
namespace {

int kind_rank(DType dtype) { return is_float(dtype) ? 2 : is_integer(dtype); }

}  // namespace

DType promote(DType a, DType b) {
  if (a == DType::kUInt8 && b == DType::kInt8) return DType::kInt16;
  if (a == DType::kFloat16 && b == DType::kBFloat16) return DType::kFloat32;
  return a <= b ? b : promote(b, a);
}

DType default_float_dtype(const Call& call) {
  return call.checked_dtype(c10::get_default_dtype_as_scalartype(), "torch.get_default_dtype()");
}

DType common_dtype(const Call& call, const Operand* begin, const Operand* end) {
  std::optional<DType> by_rank[3];
  for (const Operand* operand = begin; operand != end; ++operand) {
    if (!operand->is_present()) continue;
    const int rank = operand->is_number ? 2 : !operand->has_dims;
    const DType dtype =
        operand->is_number && is_float(operand->dtype) ? default_float_dtype(call) : operand->dtype;
    by_rank[rank] = promote(by_rank[rank].value_or(dtype), dtype);
  }
  DType common = DType::kBool;
  for (const std::optional<DType>& dtype : by_rank) {
    if (dtype && kind_rank(*dtype) > kind_rank(common)) common = *dtype;
  }
  return common;
}

}  // namespace elemwise
