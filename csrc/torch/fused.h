// torch.ops.elemwise.fused.
#pragma once

#include <ATen/core/Tensor.h>

#include <memory>

#include "ir/script.h"
#include "torch/destination.h"

namespace elemwise {

struct ParsedText {
  std::string text;
  Script script;
  std::vector<uint32_t> sources;  // see passes/shapes.h
};

// For the name in errors.
const Signature& fused_signature();

// Gives what errors call a program's input.
const char* input_name(size_t position);

// Parses a program, or finds it among those parsed lately.
std::shared_ptr<const ParsedText> parsed(std::string_view text);

class FusedCall {
 public:
  FusedCall(std::shared_ptr<const ParsedText> program, size_t input_count);

  const Script& script() const { return parsed_->script; }
  const char* next_name() const { return input_name(inputs.size()); }
  // Bit i of `numbers` says that tensor i stands for a number.
  void add_inputs(c10::ArrayRef<at::Tensor> tensors, int64_t numbers);
  // Fills the destinations, for a program that has no moves.
  void run();
  std::vector<at::Tensor> take_results();

  Call call;  // has the device, and the name for errors; it holds no operands
  c10::SmallVector<Operand, Script::kMaxInputs> inputs;
  c10::SmallVector<Destination, 2> destinations;  // one for each output

 private:
  uint32_t tensors_behind(int value) const;
  void check_updates(const Inputs& tensors) const;

  std::shared_ptr<const ParsedText> parsed_;
};

}  // namespace elemwise
