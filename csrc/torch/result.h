// The tensor that a call writes: a new one, or the caller's `out`.
#pragma once

#include <forward_list>

#include "ir/program.h"
#include "torch/layout.h"

namespace elemwise {

class Result {
 public:
  // `strides` serve a new tensor. Every check of `out` is made here, so construct this last.
  Result(const Call& call, c10::IntArrayRef shape, c10::IntArrayRef strides, DType dtype);

  const at::TensorBase& tensor() const { return tensor_; }
  bool has_elements() const { return tensor_.numel() != 0 && !tensor_.is_meta(); }

  // `input`, or a copy of it if writing the result could change an element before it is read.
  // `elementwise` says that each element is read only for the result at its own position.
  Input readable(const Input& input, bool elementwise = true);

 private:
  const Call& call_;
  at::TensorBase tensor_;
  std::forward_list<at::TensorBase> copies_;
};

// Runs a program of one output, whose input i is loop operand i + 1.
at::TensorBase run_program(const Call& call, const Program& program, c10::ArrayRef<Input> inputs,
                           StrideRule rule);

}  // namespace elemwise
