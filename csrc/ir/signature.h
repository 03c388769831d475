// The public ops and their parameters.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "ir/op.h"

namespace elemwise {

// The arguments of a call that are not operands.
struct Options {
  std::optional<DType> dtype;
  bool upper = true;
  std::optional<int64_t> axis, quant_min, quant_max, span;
  std::string_view rounding = "half_even";
};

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
  std::optional<int64_t> Options::* integer = nullptr;  // where a kOptionalInt goes

  bool is_operand() const { return kind <= Kind::kOptionalOperand; }
  bool is_dtype() const { return kind == Kind::kDType || kind == Kind::kOptionalDType; }
  const char* schema_type() const {
    constexpr const char* kTypes[] = {"Tensor", "Tensor?", "ScalarType", "ScalarType?",
                                      "bool",   "int?",    "str"};
    return kTypes[int(kind)];
  }
};

struct Signature {
  static constexpr int kMaxOperands = 8;

  enum class Kind : uint8_t {
    kElementwise,
    kQuantize,
    kDequantize,
    kFakeQuantize,
    kQuantizedOp,  // qNAME, and requantize, whose op is `cast`
    kAddMul,       // mul_add, with the addend first
    kRounded,      // a cast to the operand's own dtype
    kUpdate,       // a cast of the second operand to the first's dtype
    kWithSlopes,   // these four give their first operand's values
    kDetach,
    kContiguous,
    kChannelsLast,
    kTrilu,
    kTril,
    kSlice,  // the moves, which take sizes after their operands
    kPermute,
    kReshape,
    kExpand,
    kBitcast,
    kCat,
    kIota,
    kSumTo,
  };

  std::string name;
  const char* family;
  Op op;
  std::vector<Parameter> parameters;
  Kind kind;
  bool may_give_floats = true;

  bool is_quantized() const { return kind >= Kind::kQuantize && kind <= Kind::kQuantizedOp; }
  // The first version of program text that has it.
  int version() const;
  bool is_triangle() const { return kind == Kind::kTrilu || kind == Kind::kTril; }
  bool is_move() const { return kind >= Kind::kSlice; }
};

// Every public op but `fused`.
const std::vector<Signature>& signatures();
// The ops that only program text has, from version 2 on.
const std::vector<Signature>& statement_signatures();
// The statements of version 3 that need the shapes of their operands.
const std::vector<Signature>& move_signatures();

}  // namespace elemwise
