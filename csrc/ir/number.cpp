#include "ir/number.h"

#include <charconv>
#include <type_traits>

#include "math/conversion.h"

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "elements travel in a word's low bytes");

namespace elemwise {
namespace {

template <class T>
T read(const void* element) {
  T value;
  memcpy(&value, element, sizeof value);
  return value;
}

template <class T>
Number load_native(const void* element) {
  if constexpr (std::is_same_v<T, bool>) {
    return Number(int64_t{read<uint8_t>(element) != 0});
  } else {
    return Number(std::conditional_t<std::is_integral_v<T>, int64_t, double>{read<T>(element)});
  }
}

}  // namespace

Number Number::load(const void* element, DType dtype) {
  switch (uncoded(dtype)) {
#define X(name, T, ...) \
  case DType::name:     \
    return load_native<T>(element);
    ELEMWISE_NATIVE_DTYPES(X)
#undef X
    case DType::kFloat16:
      return Number(double{scalar::from_float16<float>(read<uint16_t>(element))});
    default:
      return Number(double{scalar::bit_cast<float>(uint32_t{read<uint16_t>(element)} << 16)});
  }
}

template <class T>
T Number::as() const {
  if (is_real()) return scalar::convert<T>(real_);
  return is_past_int64() ? scalar::convert<T>(uint64_t(integer_)) : scalar::convert<T>(integer_);
}

bool Number::fits(DType dtype) const {
  if (is_past_int64()) return false;
  if (is_real() && !(real_ == ::floor(real_) && real_ >= -0x1p63 && real_ < 0x1p63)) return false;
  return to_int64() >= min_of(dtype) && to_int64() <= max_of(dtype);
}

double Number::to_double() const { return as<double>(); }

int64_t Number::to_int64() const { return as<int64_t>(); }

uint64_t Number::to_element(DType dtype) const {
  switch (uncoded(dtype)) {
#define X(name, T, ...) \
  case DType::name:     \
    return scalar::bit_cast<scalar::Unsigned<T>>(as<T>());
    ELEMWISE_NATIVE_DTYPES(X)
#undef X
    case DType::kFloat16:
      return scalar::round_to_float16(as<float>());
    default:
      return scalar::round_to_bfloat16(as<float>()) >> 16;
  }
}

std::string Number::to_string() const {
  if (is_past_int64()) return std::to_string(uint64_t(integer_));
  if (!is_real()) return std::to_string(integer_);
  char text[32];
  return {text, std::to_chars(text, text + sizeof text, real_).ptr};
}

}  // namespace elemwise
