// A frozen convolution or linear layer on the kernels of cpu/convolution.h.
#pragma once

#include <ATen/core/Tensor.h>

#include "cpu/convolution_kernels.h"

namespace elemwise {

// Each has a height and a width.
struct Window {
  std::array<int64_t, 2> size, stride, padding, dilation;
  int64_t groups;
};

struct Activation {
  float least, most;
  bool is_hardswish;
};

// It has copies of the weight and the bias. Autograd does not record its calls.
class PackedConvolution {
 public:
  static bool takes(const at::Tensor& weight, const Window& window);

  PackedConvolution(const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                    const Window& window, Activation activation);

  // Adds the residual before the activation, and gives the result channels-last.
  at::Tensor run(const at::Tensor& images, const std::optional<at::Tensor>& residual) const;
  // Runs a pointwise convolution as a linear layer, on the last dimension.
  at::Tensor run_on_rows(const at::Tensor& rows) const;

 private:
  cpu::Convolution job_for(const at::Tensor& x, const at::Tensor& out) const;
  cpu::Side side_of(const at::Tensor& images, int side) const;

  Window window_;
  Activation activation_;
  int64_t inputs_, outputs_;
  at::Tensor weights_, bias_;
};

}  // namespace elemwise
