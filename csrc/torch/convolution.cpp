#include "torch/convolution.h"

#include <ATen/EmptyTensor.h>
#include <ATen/Parallel.h>
#include <ATen/record_function.h>

#include "cpu/convolution.h"
#include "ir/ceil_div.h"
#include "torch/cpu_runner.h"
#include "torch/pages.h"

namespace elemwise {
namespace {

constexpr auto kLast = c10::MemoryFormat::ChannelsLast;
constexpr auto kDense = c10::MemoryFormat::Contiguous;

bool is_floats(const at::Tensor& x, int64_t rank) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.dim() == rank;
}

at::Tensor in_panels(const at::Tensor& weight) {
  const int64_t outputs = weight.size(0), inputs = weight.size(1), block = cpu::kBlockChannels;
  const int64_t blocks = ceil_div(outputs, block), in_a_panel = cpu::kPanelChannels / block;
  const at::Tensor panels =
      weight.new_empty({ceil_div(blocks, in_a_panel), inputs, cpu::kPanelChannels});
  const HugePageRequest huge_pages = prepare_pages(panels);
  panels.zero_();
  const at::Tensor columns = weight.flatten(1).t();
  for (int64_t i = 0; i < blocks; ++i) {
    panels[i / in_a_panel]
        .narrow(1, i % in_a_panel * block, block)
        .copy_(columns.narrow(1, std::min(i * block, outputs - block), block));
  }
  return panels;
}

bool is_pointwise(const Window& window) {
  constexpr std::array<int64_t, 2> kOnes{1, 1}, kZeros{};
  return window.groups == 1 && window.size == kOnes && window.stride == kOnes &&
         window.padding == kZeros;
}

cpu::Pool threads() { return {at::get_num_threads(), run_cpu_tasks}; }

}  // namespace

bool PackedConvolution::takes(const at::Tensor& weight, const Window& window) {
  if (!is_floats(weight, 4) || weight.size(0) < cpu::kBlockChannels || weight.numel() == 0 ||
      weight.sizes().slice(2) != c10::IntArrayRef(window.size))
    return false;
  if (is_pointwise(window)) return true;
  if (window.size[0] * window.size[1] > cpu::kMostWindowTaps) return false;
  if (window.groups == 1)
    return window.stride[1] > 1 && weight.size(1) <= cpu::kMostStemInputs &&
           weight.size(0) <= cpu::kMostStemOutputs;
  return window.groups == weight.size(0) && weight.size(1) == 1;
}

PackedConvolution::PackedConvolution(const at::Tensor& weight,
                                     const std::optional<at::Tensor>& bias, const Window& window,
                                     Activation activation)
    : window_(window), activation_(activation) {
  TORCH_CHECK(takes(weight, window), "there is no kernel for this convolution");
  inputs_ = weight.size(1) * window.groups;
  outputs_ = weight.size(0);
  TORCH_CHECK(!bias || (is_floats(*bias, 1) && bias->numel() == outputs_),
              "the bias must have one float32 for each output");
  weights_ = is_pointwise(window) ? in_panels(weight) : weight.permute({2, 3, 1, 0}).clone(kDense);
  bias_ = bias ? bias->clone(kDense) : weight.new_zeros(outputs_);
}

cpu::Side PackedConvolution::side_of(const at::Tensor& images, int side) const {
  const int64_t size = images.size(2 + side), window = window_.size[side];
  const int64_t stride = window_.stride[side], padding = window_.padding[side];
  const int64_t dilation = window_.dilation[side];
  const int64_t room = size + 2 * padding - (window - 1) * dilation - 1;
  TORCH_CHECK(room >= 0, "the window is larger than the padded images of shape ", images.sizes());
  return {size, room / stride + 1, window, stride, padding, dilation, images.stride(2 + side)};
}

cpu::Convolution PackedConvolution::job_for(const at::Tensor& x, const at::Tensor& out) const {
  return {x.const_data_ptr<float>(),
          weights_.const_data_ptr<float>(),
          bias_.const_data_ptr<float>(),
          nullptr,
          out.mutable_data_ptr<float>(),
          outputs_,
          activation_.least,
          activation_.most,
          activation_.is_hardswish};
}

at::Tensor PackedConvolution::run(const at::Tensor& images,
                                  const std::optional<at::Tensor>& residual) const {
  RECORD_FUNCTION("_elemwise::convolution", c10::ArrayRef<const c10::IValue>{});
  TORCH_CHECK(is_floats(images, 4) && images.size(1) == inputs_, "expected float32 images to have ",
              inputs_, " channels, but got the shape ", images.sizes());
  const bool is_stem = window_.groups == 1 && !is_pointwise(window_);
  const at::Tensor x = is_stem ? images : images.contiguous(kLast);
  const cpu::Side rows = side_of(x, 0), cols = side_of(x, 1);
  const at::Tensor out(at::detail::empty_cpu(
      {images.size(0), outputs_, rows.result_size, cols.result_size}, at::kFloat, false, kLast));
  TORCH_CHECK(!residual || (is_floats(*residual, 4) && residual->sizes() == out.sizes()),
              "the residual must be float32 of the shape ", out.sizes());
  if (out.numel() == 0) return out;
  const at::Tensor added = residual ? residual->contiguous(kLast) : at::Tensor();
  const HugePageRequest huge_pages = prepare_pages(out);
  cpu::Convolution job = job_for(x, out);
  if (residual) job.residual = added.const_data_ptr<float>();
  if (is_pointwise(window_)) {
    cpu::run(cpu::Pointwise{job, out.numel() / outputs_, inputs_}, cpu_instruction_set(),
             threads());
  } else {
    cpu::run(cpu::Windowed{job, is_stem, x.size(0), x.stride(0), inputs_ / window_.groups,
                           x.stride(1), rows, cols},
             cpu_instruction_set(), threads());
  }
  return out;
}

at::Tensor PackedConvolution::run_on_rows(const at::Tensor& rows) const {
  RECORD_FUNCTION("_elemwise::panel_linear", c10::ArrayRef<const c10::IValue>{});
  TORCH_INTERNAL_ASSERT(is_pointwise(window_));
  TORCH_CHECK(rows.dim() > 0 && is_floats(rows, rows.dim()) && rows.size(-1) == inputs_,
              "the input must have rows of ", inputs_, " float32 values");
  at::DimVector shape(rows.sizes());
  shape.back() = outputs_;
  const at::Tensor x = rows.contiguous(), out(at::detail::empty_cpu(shape, at::kFloat));
  if (out.numel() == 0) return out;
  const HugePageRequest huge_pages = prepare_pages(out);
  cpu::run(cpu::Pointwise{job_for(x, out), out.numel() / outputs_, inputs_}, cpu_instruction_set(),
           threads());
  return out;
}

}  // namespace elemwise
