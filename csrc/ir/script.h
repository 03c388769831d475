// The text of a fused program, parsed. docs/reference/program-text.md has the grammar.
#pragma once

#include "ir/number.h"
#include "ir/signature.h"
#include "ir/sizes.h"

namespace elemwise {

// Calls of public ops. Dtypes are left open: they follow from the inputs, as in unfused calls.
// Values are numbered: first the inputs, then one for each statement.
struct Script {
  static constexpr int kLatestVersion = 3, kMaxInputs = 16, kMaxOutputs = 8;
  // By version. The later ones leave room for the several statements that one op of PyTorch's can
  // take.
  static constexpr int kMaxStatements[kLatestVersion] = {512, 16384, 16384};
  // Each reduction takes the room of an input or an output.
  static constexpr int kMaxOperands = kMaxInputs + kMaxOutputs;
  static constexpr size_t kMaxTextBytes = 1 << 20;

  struct Argument {
    enum class Kind : uint8_t { kAbsent, kValue, kNumber, kSize };

    Kind kind = Kind::kAbsent;
    int value = 0;  // the number of a value, or of a size
    Number number;
    DType dtype{};  // of a number: bool, int64 or float64
  };

  struct Statement {
    const Signature* signature;
    std::vector<Argument> operands;  // one for each that the signature has
    Options options;
    std::vector<Argument> sizes = {};  // of a move: integers, or sizes of the script
  };

  // The op is kSize, of an input and a dimension, or else arithmetic on integers and earlier sizes.
  struct Size {
    SizeOp op;
    Argument a, b;
  };

  int version = 1;
  int input_count = 0, reduction_count = 0;
  bool has_spans = false;
  bool has_moves = false;  // or sizes
  std::vector<Size> sizes;
  std::vector<Statement> statements;
  std::vector<int> outputs;
};

// The text comes from users' files. Throws std::invalid_argument unless it is well formed and
// within the limits; the result holds no part of it.
Script parse_script(std::string_view text);

}  // namespace elemwise
