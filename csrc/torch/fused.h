// torch.ops.elemwise.fused.
#pragma once

#include <memory>

#include "ir/script.h"
#include "torch/layout.h"

namespace elemwise {

// Parses a program, or finds it among those parsed lately.
std::shared_ptr<const Script> script_of(std::string_view text);

class FusedCall {
 public:
  using Results = c10::SmallVector<at::TensorBase, Script::kMaxOutputs>;

  FusedCall(std::string_view text, size_t input_count);

  const Script& script() const { return *script_; }
  const char* next_name() const;
  Results run() const;

  // The inputs that `mask` selects, none of which travels by value.
  Inputs tensors(uint32_t mask) const;
  // Makes those the loop's next operands, and gives the part of `program` that its outputs need.
  Program add_inputs(const Program& program, uint32_t mask, c10::IntArrayRef shape,
                     Loop& loop) const;

  Call call;  // has the device, and the name for errors; it holds no operands
  c10::SmallVector<Operand, Script::kMaxInputs> inputs;

 private:
  std::shared_ptr<const Script> script_;
};

}  // namespace elemwise
