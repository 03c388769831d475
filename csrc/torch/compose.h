// Gives a script its dtypes: each statement is checked and built as the unfused call would be.
#pragma once

#include "ir/script.h"
#include "torch/builder.h"

namespace elemwise {

class Composition {
 public:
  struct Value {
    // Its dtype is that of the unfused expression. Where that is a half, the node may be float32.
    Operand operand;
    DType type;       // in which its last step computes
    uint32_t inputs;  // a bit for each input that it depends on, unless that travels by value
  };

  // Only the dtypes of the inputs matter, and the values of those that travel by value.
  Composition(const Script& script, c10::ArrayRef<Operand> inputs);

  const Value& operator[](int number) const { return values_[number]; }

  // The program so far. Its input nodes hold positions among the script's inputs.
  Program& program() { return builder_.program; }

  // A step that gives a value in its own dtype, and is not yet among the program's outputs.
  NodeId output_step(int number);

 private:
  Value apply(const Script::Statement& statement);
  Number evaluate(const Call& call, NodeId step);

  Builder builder_;
  c10::SmallVector<Value, 32> values_;
};

}  // namespace elemwise
