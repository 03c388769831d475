// One call of an op, as the dispatcher and the Python short cut both hand it over.
#pragma once

#include <ATen/core/TensorBase.h>

#include <optional>
#include <string>
#include <vector>

#include "plan/number.h"
#include "plan/op.h"

namespace elemwise {

struct Call;

struct Parameter {
  enum class Kind : uint8_t {
    kOperand,
    kOptionalOperand,
    kDType,
    kOptionalDType,
    kUpper,
    kOptionalInt,
    kRounding
  };

  const char* name;
  Kind kind = Kind::kOperand;
  const char* default_value = nullptr;  // as schema text
  bool keyword_only = false;
  std::optional<int64_t> Call::* integer = nullptr;  // where a kOptionalInt goes

  bool is_operand() const { return kind <= Kind::kOptionalOperand; }
  const char* schema_type() const {
    constexpr const char* kTypes[] = {"Tensor", "Tensor?", "ScalarType", "ScalarType?",
                                      "bool",   "int?",    "str"};
    return kTypes[int(kind)];
  }
};

struct Signature {
  std::string name;
  const char* family;
  Op op;
  std::vector<Parameter> parameters;
  at::TensorBase (*run)(const Call&);
  bool may_give_floats = true;
};

// Every public op.
const std::vector<Signature>& signatures();

struct Operand {
  const char* name = nullptr;  // null where an optional operand was left out
  // Null for a number or a 0-dim CPU tensor, which travel by value so that they can meet tensors
  // on any device.
  const at::TensorBase* tensor = nullptr;
  Number value;
  DType dtype{};
  bool weak = false;  // it was a number, and promotes as one

  bool is_present() const { return name != nullptr; }
  bool is_by_value() const { return tensor == nullptr; }
};

struct Call {
  static constexpr int kMaxOperands = 8;

  explicit Call(const Signature& signature) : signature(signature) {}

  // These append an operand. The tensor must outlive the call.
  void add_tensor(const char* name, const at::TensorBase& tensor, bool weak);
  void add_number(const char* name, Number value, DType dtype);
  void add_absent() { ++operand_count; }
  void set_out(const at::TensorBase& tensor);

  DType checked_dtype(c10::ScalarType type, const char* what) const;

  const Operand* begin() const { return operands; }
  const Operand* end() const { return operands + operand_count; }

  const Signature& signature;
  Operand operands[kMaxOperands];
  int operand_count = 0;
  const at::TensorBase* out = nullptr;
  c10::Device device = c10::kCPU;

  std::optional<DType> dtype;
  bool upper = true;
  std::optional<int64_t> axis, quant_min, quant_max;
  std::string_view rounding;

 private:
  DType check_tensor(const char* name, const at::TensorBase& tensor) const;
  void join_device(const char* name, const at::TensorBase& tensor);

  const char* device_source_ = nullptr;
};

c10::ScalarType to_torch(DType dtype);
const char* name_of(DType dtype);

}  // namespace elemwise

// Raises c10's `Error` with a message that starts with the op's name.
#define ELEMWISE_CHECK_AS(Error, condition, call, ...) \
  TORCH_CHECK_WITH(Error, condition, "elemwise.", (call).signature.name, ": ", __VA_ARGS__)
#define ELEMWISE_CHECK(...) ELEMWISE_CHECK_AS(Error, __VA_ARGS__)
