#include "cpu/convolution.h"

#include <algorithm>

#include "cpu/product_kernels.h"
#include "ir/ceil_div.h"

namespace elemwise::cpu {
namespace {

constexpr int64_t kProductsForAThread = 1 << 17;
constexpr int64_t kLongestRun = 32 * kPixelsAtOnce, kLongestSlab = 512;

void run_panel(const Pointwise& job, const ConvolutionKernels& kernels, int64_t panel,
               int64_t first_pixel, int64_t end_pixel) {
  const int64_t left = round_up(job.outputs, kBlockChannels) - panel * kPanelChannels;
  const int64_t length = ceil_div(job.inputs, ceil_div(job.inputs, kLongestSlab));
  alignas(64) float sums[kLongestRun][kPanelChannels];
  for (int64_t input = 0; input < job.inputs; input += length) {
    kernels.pointwise(job, {job.weights + (panel * job.inputs + input) * kPanelChannels, panel,
                            std::min<int64_t>(left, kPanelChannels), input,
                            std::min(length, job.inputs - input), first_pixel, end_pixel, sums});
  }
}

}  // namespace

// A task is one panel for one run of pixels.
void run(const Pointwise& job, const char* instruction_set, const Pool& pool) {
  const ConvolutionKernels& kernels = product_kernels_named(instruction_set).convolutions;
  const int64_t panels = ceil_div(job.outputs, kPanelChannels);
  int64_t runs = ceil_div(job.pixels, kLongestRun);
  if (panels < 4 * pool.threads) runs = round_up(runs, pool.threads);
  const int64_t length = round_up(ceil_div(job.pixels, runs), kPixelsAtOnce);
  const int64_t products = std::min(length, job.pixels) * job.inputs * job.outputs / panels;
  pool.run(ceil_div(job.pixels, length) * panels, ceil_div(kProductsForAThread, products),
           [&](int64_t task, int64_t end) {
             for (; task < end; ++task) {
               const int64_t first = task / panels * length;
               run_panel(job, kernels, task % panels, first, std::min(first + length, job.pixels));
             }
             return true;
           });
}

void run(const Windowed& job, const char* instruction_set, const Pool& pool) {
  const auto kernel = product_kernels_named(instruction_set).convolutions.windowed;
  const int64_t products =
      job.cols.result_size * job.inputs * job.outputs * job.rows.window * job.cols.window;
  pool.run(job.images * job.rows.result_size, ceil_div(kProductsForAThread, products),
           [&](int64_t row, int64_t end) {
             for (; row < end; ++row) kernel(job, row);
             return true;
           });
}

}  // namespace elemwise::cpu
