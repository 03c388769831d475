#include "torch/quantization_checks.h"

#include <cmath>

namespace elemwise {
namespace {

bool is_quantized(DType dtype) { return is_integer(dtype) && dtype != DType::kInt64; }

}  // namespace

DType stored_dtype(const Operand& operand) {
  if (!operand.is_number || operand.dtype == DType::kBool) return operand.dtype;
  return is_float(operand.dtype) ? DType::kFloat32 : DType::kInt32;
}

void check_quantized_operand(const Call& call, const Operand& operand) {
  const DType dtype = stored_dtype(operand);
  ELEMWISE_CHECK(is_float(dtype) || is_quantized(dtype), call, operand.name,
                 " must be int8, uint8, int16, int32 or a float dtype, not ", name_of(dtype));
  ELEMWISE_CHECK(is_float(dtype) || operand.value.fits(dtype), call, operand.name, " is ",
                 operand.value.to_string(),
                 ", which cannot be converted to int32 without overflow");
}

void check_scale(const Call& call, const Operand& scale) {
  ELEMWISE_CHECK_AS(TypeError, scale.dtype != DType::kBool, call, scale.name, " must not be bool");
  if (!scale.is_by_value()) return;
  const auto rounded = static_cast<float>(scale.value.to_double());
  ELEMWISE_CHECK(rounded > 0 && std::isfinite(rounded) && std::isfinite(1 / rounded), call,
                 scale.name, " is ", scale.value.to_string(),
                 ", but a scale and its reciprocal must be positive and finite in float32");
}

void check_zero_point(const Call& call, const Operand& zero_point, DType quantized) {
  if (!zero_point.is_present()) return;
  ELEMWISE_CHECK_AS(TypeError, is_integer(zero_point.dtype), call, zero_point.name,
                    " must be an integer or an integer tensor, not ", name_of(zero_point.dtype));
  if (!zero_point.is_by_value()) return;
  const Number& value = zero_point.value;
  if (is_float(quantized)) {
    ELEMWISE_CHECK(value.to_double() == 0, call, zero_point.name, " is ", value.to_string(),
                   ", but a float operand's zero point must be 0");
  } else {
    ELEMWISE_CHECK(value.fits(quantized), call, zero_point.name, " is ", value.to_string(),
                   ", which lies outside ", name_of(quantized));
  }
}

DType checked_quantized_dtype(const Call& call, DType dtype, const char* name) {
  ELEMWISE_CHECK(is_quantized(dtype), call, name, " must be int8, uint8, int16 or int32, not ",
                 name_of(dtype));
  return dtype;
}

QuantRange checked_range(const Call& call, DType dtype) {
  const int64_t low = call.quant_min.value_or(min_of(dtype)),
                high = call.quant_max.value_or(max_of(dtype));
  ELEMWISE_CHECK(min_of(dtype) <= low && low <= high && high <= max_of(dtype), call, "quant_min ",
                 low, " and quant_max ", high, " must be in order and lie within ", name_of(dtype));
  ELEMWISE_CHECK_AS(ValueError, call.rounding == "half_even" || call.rounding == "half_away", call,
                    "rounding must be 'half_even' or 'half_away', not '", call.rounding, "'");
  return {static_cast<int32_t>(low), static_cast<int32_t>(high), call.rounding == "half_away"};
}

}  // namespace elemwise
