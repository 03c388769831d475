// The interface between a convolution's job and its kernels; see cpu/convolution.h.
//
// A result has at least kBlockChannels channels, so its last vector can overlap the one before.
#pragma once

#include <stdint.h>

namespace elemwise::cpu {

inline constexpr int kBlockChannels = 16;
// A pointwise kernel takes a *panel* of channels, for a *run* of pixels.
inline constexpr int kPanelChannels = 4 * kBlockChannels, kPixelsAtOnce = 6;
// oneDNN is faster with a larger window, or for a stem with more channels.
inline constexpr int kMostWindowTaps = 25, kMostStemInputs = 4, kMostStemOutputs = 64;

// What all kinds have. A sum starts at its bias, and gets its residual and then its activation.
struct Convolution {
  const float *x, *weights, *bias;
  const float* residual;  // it lies as the result does, or is null
  float* out;
  int64_t outputs;
  float least, most;  // the bounds of the result
  bool has_hardswish;
};

// The weights have the shape (panels, inputs, kPanelChannels). The outputs fill them in blocks, of
// which the last has the last outputs, and so may repeat some.
struct Pointwise : Convolution {
  int64_t pixels, inputs;
};

// Some inputs of one panel, whose weights stay in the second-level cache for a run of pixels.
struct Slab {
  const float* weights;
  int64_t panel, channels;  // in whole blocks
  int64_t first_input, input_count, first_pixel, end_pixel;
  float (*sums)[kPanelChannels];  // of the slabs before, for each pixel
};

// The geometry along the height or the width.
struct Side {
  int64_t size, result_size, window, stride, padding, dilation;
  int64_t step;  // from one pixel of `x` to the next, in floats
};

// A depthwise convolution or a stem. The weights have the shape (window's height, window's width,
// inputs, outputs). Only a stem's `x` may be other than dense and channels-last.
struct Windowed : Convolution {
  bool is_stem;
  int64_t images, image_step;
  int64_t inputs, input_step;  // that each output reads
  Side rows, cols;
};

struct ConvolutionKernels {
  void (*pointwise)(const Pointwise&, const Slab&);
  // Computes one row of the result. The images' rows are counted through.
  void (*windowed)(const Windowed&, int64_t row);
};

}  // namespace elemwise::cpu
