// A linear layer in float32 whose weight is packed in panels, for frozen models.
//
// It hands blocks to oneDNN's inner kernel, which PyTorch exports as `brgemm`. PyTorch's own op for
// oneDNN spends 20 us of each call in finding its kernel.
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/native/CPUBlas.h>
#include <ATen/ops/empty.h>
#include <torch/library.h>

#include <algorithm>

#include "ir/ceil_div.h"
#include "torch/threads.h"

namespace elemwise {
namespace {

// A block of the input and one of a panel fit a second-level cache together.
constexpr int64_t kMostRows = 192, kMostTerms = 512;
constexpr int64_t kRowsInRegisters = 6, kFewestRows = 24, kTasksForAThread = 8;
constexpr int64_t kProductsForAThread = 1 << 18;

// Gives the rows of a block, which are fewer if the threads then get more equal shares.
int64_t block_rows(int64_t rows, int64_t panels) {
  const int64_t threads = at::get_num_threads();
  int64_t blocks = ceil_div(rows, kMostRows);
  while (blocks * panels % threads != 0 && blocks * panels < kTasksForAThread * threads &&
         rows >= (blocks + 1) * kFewestRows) {
    ++blocks;
  }
  return ceil_div(rows, blocks * kRowsInRegisters) * kRowsInRegisters;
}

struct PanelProduct {
  const float *x, *weights, *bias;
  float* out;
  int64_t terms, outputs, width;

  // Computes some rows of the outputs that belong to a range of panels.
  void run(int64_t row, int64_t rows, int64_t first_panel, int64_t end_panel) const {
    const int64_t step = ceil_div(terms, ceil_div(terms, kMostTerms));
    for (int64_t term = 0; term < terms; term += step) {
      for (int64_t panel = first_panel; panel < end_panel; ++panel) {
        const int64_t col = panel * width, cols = std::min(width, outputs - col);
        float* const block = out + row * outputs + col;
        if (term == 0 && bias != nullptr) {
          for (int64_t i = 0; i < rows; ++i) std::copy_n(bias + col, cols, block + i * outputs);
        }
        at::native::cpublas::brgemm(rows, cols, std::min(step, terms - term), terms, width, outputs,
                                    term > 0 || bias != nullptr, x + row * terms + term,
                                    weights + (panel * terms + term) * width, block, false);
      }
    }
  }
};

bool is_dense_float(const at::Tensor& x) {
  return x.is_cpu() && x.scalar_type() == at::kFloat && x.is_contiguous();
}

// `panels` has the shape (count, inputs, width), and each holds the weights of `width` outputs.
at::Tensor panel_linear(const at::Tensor& input, const at::Tensor& panels,
                        const std::optional<at::Tensor>& bias, int64_t outputs) {
  const at::Tensor x = input.contiguous();
  TORCH_CHECK(is_dense_float(panels) && panels.dim() == 3 && panels.numel() > 0 && outputs > 0 &&
                  panels.size(0) == ceil_div(outputs, panels.size(2)),
              "the weight is not packed in panels of float32");
  TORCH_CHECK(!bias || (is_dense_float(*bias) && bias->numel() == outputs),
              "the bias must have one float32 for each output");
  const int64_t count = panels.size(0), terms = panels.size(1), width = panels.size(2);
  TORCH_CHECK(is_dense_float(x) && x.dim() > 0 && x.size(-1) == terms,
              "the input must have rows of ", terms, " float32 values");
  at::DimVector shape(x.sizes());
  shape.back() = outputs;
  at::Tensor out = at::empty(shape, x.options());
  const int64_t rows = x.numel() / terms;
  if (rows == 0) return out;
  const PanelProduct product{x.const_data_ptr<float>(),
                             panels.const_data_ptr<float>(),
                             bias ? bias->const_data_ptr<float>() : nullptr,
                             out.mutable_data_ptr<float>(),
                             terms,
                             outputs,
                             width};
  const int64_t height = block_rows(rows, count);
  const int64_t grain = ceil_div(kProductsForAThread, height * terms * width);
  run_on_threads(0, ceil_div(rows, height) * count, grain, [&](int64_t task, int64_t end) {
    while (task < end) {
      const int64_t row = task / count * height, first = task % count;
      const int64_t taken = std::min(count - first, end - task);
      product.run(row, std::min(height, rows - row), first, first + taken);
      task += taken;
    }
  });
  return out;
}

}  // namespace

TORCH_LIBRARY(_elemwise, library) {
  library.def("panel_linear(Tensor input, Tensor panels, Tensor? bias, int outputs) -> Tensor");
  library.impl("panel_linear", c10::DispatchKey::CPU, TORCH_FN(panel_linear));
}

}  // namespace elemwise
