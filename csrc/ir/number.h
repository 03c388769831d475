// A value known on the host: a Python number or the content of a 0-dim CPU tensor.
#pragma once

#include <string>

#include "ir/dtype.h"

namespace elemwise {

class Number {
 public:
  Number() = default;
  explicit Number(int64_t value) : integer_(value) {}
  explicit Number(uint64_t value)
      : kind_(value > INT64_MAX ? Kind::kPastInt64 : Kind::kInteger), integer_(value) {}
  explicit Number(double value) : kind_(Kind::kReal), real_(value) {}

  // An element of a coded dtype stays its code, here and in to_element.
  static Number load(const void* element, DType dtype);

  bool is_real() const { return kind_ == Kind::kReal; }
  bool is_past_int64() const { return kind_ == Kind::kPastInt64; }
  // Whether bool or an integer dtype holds exactly this value.
  bool fits(DType dtype) const;

  double to_double() const;
  int64_t to_int64() const;
  // The element of `dtype` that `cast` gives, in the low bytes.
  uint64_t to_element(DType dtype) const;
  std::string to_string() const;

 private:
  enum class Kind : uint8_t { kInteger, kPastInt64, kReal };

  template <class T>
  T as() const;

  Kind kind_ = Kind::kInteger;
  int64_t integer_ = 0;
  double real_ = 0;
};

}  // namespace elemwise
