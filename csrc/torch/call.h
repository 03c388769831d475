// One call of an op, as the dispatcher, the Python short cut and a fused program all hand it over.
#pragma once

#include <ATen/core/TensorBase.h>

#include "ir/program.h"
#include "ir/signature.h"

namespace elemwise {

// A tensor, a node of a fused program, or else a number or 0-dim CPU tensor. Those travel by value,
// so that they can meet tensors on any device.
struct Operand {
  const char* name = nullptr;  // null where an optional operand was left out
  const at::TensorBase* tensor = nullptr;
  Number value;
  DType dtype{};
  bool is_number = false;  // and promotes as one, even if it came boxed
  bool has_dims = false;
  NodeId node = -1;

  // `dtype` is bool, int64 or float64.
  static Operand number(const char* name, Number value, DType dtype) {
    return {name, nullptr, value, dtype, true};
  }

  bool is_present() const { return name != nullptr; }
  bool is_by_value() const { return tensor == nullptr && node < 0; }
};

struct Call : Options {
  explicit Call(const Signature& signature) : signature(signature) {}

  // Checks a tensor, which must outlive the call, and notes its device.
  Operand operand_of(const char* name, const at::TensorBase& tensor, bool is_number);
  void add(const Operand& operand) { operands[operand_count++] = operand; }
  void set_out(const at::TensorBase& tensor);

  DType checked_dtype(c10::ScalarType type, const char* what) const;
  void check_storage(const char* name, const at::TensorBase& tensor) const;

  const Operand* begin() const { return operands; }
  const Operand* end() const { return operands + operand_count; }

  const Signature& signature;
  union {  // so that a small call need not initialise them all
    Operand operands[Signature::kMaxOperands];
  };
  int operand_count = 0;
  const at::TensorBase* out = nullptr;
  c10::Device device = c10::kCPU;

 private:
  DType check_tensor(const char* name, const at::TensorBase& tensor) const;
  void join_device(const char* name, const at::TensorBase& tensor);

  const char* device_source_ = nullptr;
};

c10::ScalarType to_torch(DType dtype);

}  // namespace elemwise

// Raises c10's `Error` with a message that starts with the op's name.
#define ELEMWISE_CHECK_AS(Error, condition, call, ...) \
  TORCH_CHECK_WITH(Error, condition, "elemwise.", (call).signature.name, ": ", __VA_ARGS__)
#define ELEMWISE_CHECK(...) ELEMWISE_CHECK_AS(Error, __VA_ARGS__)
