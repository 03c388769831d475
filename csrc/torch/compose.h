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
    DType type;  // in which its last step computes
  };

  // Only the dtypes of the inputs matter, and the values of those that travel by value.
  Composition(const Script& script, c10::ArrayRef<Operand> inputs);

  const Value& operator[](int number) const { return values_[number]; }

  // Makes a value, in its own dtype, the program's next output.
  void add_output(int number);

  Builder builder;

 private:
  Value apply(const Script::Statement& statement);
  Number evaluate(const Call& call, NodeId step) const;

  c10::SmallVector<Value, 32> values_;
};

}  // namespace elemwise
