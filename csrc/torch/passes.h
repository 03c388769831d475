// Runs what torch_elemwise/_flow has planned for a function that needs its shapes: programs
// whose operands are strided parts of the call's tensors. No tensor is made for a view.
#pragma once

#include "torch/fused.h"

namespace elemwise {

// A call's *buffers* are its inputs, and then the tensors that it makes.
struct NewBuffer {
  std::vector<int64_t> shape, strides;
  DType dtype;
  c10::Device device;
};

// An operand of a pass. The offset and the strides are in elements.
struct Access {
  int buffer;
  DType dtype;
  int64_t offset;
  std::vector<int64_t> strides;
  bool is_by_value;  // a number, or a 0-dim CPU tensor among the inputs
};

// A pass with reductions runs them over the last `row_rank` dimensions of its shape. One that is
// summed adds up each output, a whole buffer, along the dimensions where it has a stride of 0.
struct Pass {
  std::shared_ptr<const ParsedText> program;
  std::vector<int64_t> shape;
  std::vector<Access> outputs, inputs;
  int row_rank;
  bool is_summed;
};

inline constexpr const char* kSharesMemory =
    "a tensor that the function writes to shares memory with another that it uses, so nothing was "
    "written. Clone one of them, or make the view inside the function.";

// A tensor, or else a number.
struct Given {
  const at::Tensor* tensor;
  Operand number;
};

class Passes {
 public:
  Passes(std::vector<NewBuffer> buffers, std::vector<Pass> passes, std::vector<int> written);

  // The inputs have the dtypes, shapes and strides that were planned for. Gives the new buffers.
  // It raises only before it writes to an input.
  c10::SmallVector<at::Tensor, 4> run(c10::ArrayRef<Given> inputs) const;
  int64_t element_count() const { return element_count_; }

 private:
  void check_writes(const Call& call, c10::ArrayRef<Given> inputs) const;

  std::vector<NewBuffer> buffers_;
  std::vector<Pass> passes_;
  std::vector<int> written_;                   // among the inputs
  std::vector<std::optional<Program>> fixed_;  // of the passes that take nothing by value
  int64_t element_count_ = 0;
};

}  // namespace elemwise
