// The kernels of frozen convolutions; see cpu/convolution_kernels.h.
#pragma once

#include "cpu/kernels/weights.h"

namespace elemwise::ELEMWISE_TARGET::products {

// Gives a bound in the place of whatever passes it, and keeps NaN.
ELEMWISE_INLINE F32 bounded(F32 x, F32 least, F32 most) {
  x = x < least ? least : x;
  return x > most ? most : x;
}

// Keeps later loads after this value. g++ would move them up, and run out of AVX2's registers.
ELEMWISE_INLINE F32 in_order(F32 x) {
#ifdef __x86_64__
  asm volatile("" : "+v"(x) : : "memory");
#endif
  return x;
}

// Holds the sums of some vectors of channels, for pixels that follow each other in the result.
template <int kPixels, int kVectors>
struct ChannelSums {
  F32 values[kPixels][kVectors];

  template <class Visit>
  ELEMWISE_INLINE void for_each(Visit visit) {
    ELEMWISE_UNROLL
    for (int p = 0; p < kPixels; ++p) {
      ELEMWISE_UNROLL
      for (int v = 0; v < kVectors; ++v) visit(values[p][v], p, v);
    }
  }

  // `channels` has the first of each vector.
  ELEMWISE_INLINE void start(const cpu::Convolution& job, const int64_t* channels) {
    for_each([&](F32& sum, int, int v)
                 ELEMWISE_LAMBDA { sum = load<F32>(job.bias + channels[v]); });
  }

  // Multiplies the channels' weights by one input of each pixel. Those lie `step` apart.
  ELEMWISE_INLINE void add_products(const float* weights, const float* x, int64_t step) {
    F32 own[kVectors], value{};
    ELEMWISE_UNROLL
    for (int v = 0; v < kVectors; ++v) own[v] = load<F32>(weights + v * kWidth);
    for_each([&](F32& sum, int p, int v) ELEMWISE_LAMBDA {
      if (v == 0) value = splat<F32>(x[p * step]);
      sum = in_order(mul_add(own[v], value, sum));
    });
  }

  ELEMWISE_INLINE void finish(const cpu::Convolution& job, int64_t pixel, const int64_t* channels) {
    const int64_t outputs = job.outputs;
    if (job.residual != nullptr) {
      const float* const residual = job.residual + pixel * outputs;
      for_each([&](F32& sum, int p, int v)
                   ELEMWISE_LAMBDA { sum += load<F32>(residual + p * outputs + channels[v]); });
    }
    if (job.has_hardswish) {
      for_each([&](F32& sum, int, int) ELEMWISE_LAMBDA {
        sum *= bounded((sum + 3) * (1.0f / 6), F32{}, splat<F32>(1.0f));
      });
    }
    const F32 least = splat<F32>(job.least), most = splat<F32>(job.most);
    float* const out = job.out + pixel * outputs;
    for_each([&](F32& sum, int p, int v) ELEMWISE_LAMBDA {
      store(out + p * outputs + channels[v], bounded(sum, least, most));
    });
  }
};

// The next slab is fetched at an even rate. Its first pixels would otherwise wait for memory,
// which would then be idle for the rest.
struct Fetching {
  uintptr_t address, step;

  ELEMWISE_INLINE void advance() {
    __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
    address += step;
  }
};

// Takes pixels from `pixel` on while kPixels are left, and gives the first that it has not taken.
// `first` is a channel of the panel.
template <int kPixels, int kVectors>
int64_t multiply_pixels(const cpu::Pointwise& job, const cpu::Slab& slab, Fetching& next,
                        int64_t pixel, int first) {
  constexpr int kBlock = cpu::kBlockChannels, kPanel = cpu::kPanelChannels;
  const int64_t inputs = job.inputs, count = slab.input_count;
  const float* const weights = slab.weights;
  int64_t channels[kVectors];
  for (int v = 0; v < kVectors; ++v) {
    const int64_t own = slab.panel * kPanel + first + v * kWidth;
    channels[v] = std::min(own / kBlock * kBlock, job.outputs - kBlock) + own % kBlock;
  }
  for (; pixel + kPixels <= slab.end_pixel; pixel += kPixels) {
    const auto kept = [&](int p, int v) ELEMWISE_LAMBDA {
      return slab.sums[pixel - slab.first_pixel + p] + first + v * kWidth;
    };
    ChannelSums<kPixels, kVectors> sums;
    if (slab.first_input == 0) {
      sums.start(job, channels);
    } else {
      sums.for_each([&](F32& sum, int p, int v) ELEMWISE_LAMBDA { sum = load<F32>(kept(p, v)); });
    }
    const float* const x = job.x + pixel * inputs + slab.first_input;
    Fetching ahead = next;
    for (int64_t i = 0; i < count; ++i) {
      // A narrow panel is the last, and has too few products to hide these behind.
      if constexpr (kVectors > kRegisters / 16) {
        ahead.advance();
        ahead.advance();
      }
      sums.add_products(weights + i * kPanel + first, x + i, inputs);
    }
    next = ahead;
    if (slab.first_input + count == inputs) {
      sums.finish(job, pixel, channels);
    } else {
      sums.for_each([&](F32& sum, int p, int v) ELEMWISE_LAMBDA { store(kept(p, v), sum); });
    }
  }
  return pixel;
}

// Takes a panel's channels from `first` on, kVectors at a time and then the rest together.
template <int kVectors>
void multiply_vectors(const cpu::Pointwise& job, const cpu::Slab& slab, Fetching& next, int first) {
  for (; first + kVectors * kWidth <= slab.channels; first += kVectors * kWidth) {
    int64_t pixel =
        multiply_pixels<cpu::kPixelsAtOnce, kVectors>(job, slab, next, slab.first_pixel, first);
    pixel = multiply_pixels<4, kVectors>(job, slab, next, pixel, first);
    pixel = multiply_pixels<2, kVectors>(job, slab, next, pixel, first);
    multiply_pixels<1, kVectors>(job, slab, next, pixel, first);
  }
  // Where that many vectors fill a block at most, nothing is left.
  if constexpr (kVectors * kWidth > cpu::kBlockChannels)
    multiply_vectors<kVectors - 1>(job, slab, next, first);
}

inline void pointwise(const cpu::Pointwise& job, const cpu::Slab& slab) {
  constexpr int kPanel = cpu::kPanelChannels, kVectors = kRegisters / 8;
  const int64_t groups = (slab.end_pixel - slab.first_pixel - 1) / cpu::kPixelsAtOnce + 1;
  const int64_t walks = groups * (kPanel / kWidth / kVectors);
  const int64_t step = std::min<int64_t>((kPanel * sizeof(float) / 2 - 1) / walks + 1, 64);
  Fetching next{reinterpret_cast<uintptr_t>(slab.weights + slab.input_count * kPanel),
                uintptr_t(step)};
  multiply_vectors<kVectors>(job, slab, next, 0);
}

// The places of a window that lie inside the image, as offsets in floats.
struct Taps {
  int count = 0;
  int64_t in_x[cpu::kMostWindowTaps], in_weights[cpu::kMostWindowTaps];
};

// Computes all channels of kPixels pixels. `shift` is added to the taps' offsets in `x`.
template <bool kIsStem, int kPixels, int kVectors>
ELEMWISE_INLINE void add_taps(const cpu::Windowed& job, const Taps& taps, int64_t shift,
                              int64_t pixel) {
  const int64_t outputs = job.outputs, step = job.cols.stride * job.cols.step;
  const int64_t inputs = kIsStem ? job.inputs : 1, input_step = job.input_step;
  [[maybe_unused]] const uintptr_t next_row = job.rows.stride * job.rows.step * sizeof(float);
  for (int64_t first = 0; first < outputs; first += kVectors * kWidth) {
    const int64_t start = std::min(first, outputs - kVectors * kWidth);
    int64_t channels[kVectors];
    ELEMWISE_UNROLL
    for (int v = 0; v < kVectors; ++v) channels[v] = start + v * kWidth;
    ChannelSums<kPixels, kVectors> sums;
    sums.start(job, channels);
    for (int tap = 0; tap < taps.count; ++tap) {
      for (int64_t i = 0; i < inputs; ++i) {
        const float* const x =
            job.x + (shift + taps.in_x[tap] + (kIsStem ? i * input_step : start));
        const float* const weights = job.weights + (start + taps.in_weights[tap] + i * outputs);
        if constexpr (kIsStem) {
          // A model's input is seldom in the cache, and its planes are too many streams to foresee.
          __builtin_prefetch(reinterpret_cast<const void*>(uintptr_t(x) + next_row));
          sums.add_products(weights, x, step);
        } else {
          sums.for_each([&](F32& sum, int p, int v) ELEMWISE_LAMBDA {
            sum =
                mul_add(load<F32>(weights + v * kWidth), load<F32>(x + p * step + v * kWidth), sum);
          });
        }
      }
    }
    sums.finish(job, pixel, channels);
  }
}

inline Taps taps_of(const cpu::Windowed& job, int64_t row, int64_t col) {
  const cpu::Side &rows = job.rows, &cols = job.cols;
  const int64_t image = row / rows.result_size;
  Taps taps;
  for (int64_t i = 0; i < rows.window; ++i) {
    const int64_t y = row % rows.result_size * rows.stride - rows.padding + i * rows.dilation;
    for (int64_t j = 0; j < cols.window && y >= 0 && y < rows.size; ++j) {
      const int64_t x = col * cols.stride - cols.padding + j * cols.dilation;
      if (x < 0 || x >= cols.size) continue;
      taps.in_x[taps.count] = image * job.image_step + y * rows.step + x * cols.step;
      taps.in_weights[taps.count++] = (i * cols.window + j) * job.inputs * job.outputs;
    }
  }
  return taps;
}

// Takes any window. Pixels whose windows are not cut at the sides share their taps, and the last
// of those overlap the ones before.
template <bool kIsStem>
void row_by_taps(const cpu::Windowed& job, int64_t row) {
  constexpr int kMany = kIsStem && kRegisters < 32 ? 6 : 8, kVectors = 4;
  const cpu::Side& cols = job.cols;
  const int64_t reach = (cols.window - 1) * cols.dilation - cols.padding;
  const int64_t step = cols.stride * cols.step;
  for (int64_t col = 0; col < cols.result_size;) {
    const Taps taps = taps_of(job, row, col);
    const bool is_whole =
        col * cols.stride >= cols.padding && col * cols.stride + reach < cols.size;
    const int64_t count =
        is_whole ? std::min(cols.result_size, (cols.size - 1 - reach) / cols.stride + 1) - col : 1;
    const int64_t pixel = row * cols.result_size + col, at_once = count >= kMany ? kMany : 1;
    for (int64_t next = 0; next < count; next += at_once) {
      const int64_t first = std::min(next, count - at_once);
      if (at_once == kMany && kIsStem && job.outputs >= 2 * kWidth) {
        if constexpr (kIsStem) add_taps<true, kMany, 2>(job, taps, first * step, pixel + first);
      } else if (at_once == kMany) {
        add_taps<kIsStem, kMany, 1>(job, taps, first * step, pixel + first);
      } else if (job.outputs >= kVectors * kWidth) {
        add_taps<kIsStem, 1, kVectors>(job, taps, first * step, pixel + first);
      } else {
        add_taps<kIsStem, 1, 1>(job, taps, first * step, pixel + first);
      }
    }
    col += count;
  }
}

inline constexpr int kSlidingPixels = 7;

// Loads each input of a depthwise convolution once for all windows that hold it, among
// kSlidingPixels. The last pixels of the row
// overlap those before.
template <int kWindow, int kStride>
void row_by_sliding(const cpu::Windowed& job, int64_t row) {
  const cpu::Side &rows = job.rows, &cols = job.cols;
  const int64_t outputs = job.outputs, length = cols.size * outputs;
  const float* const image = job.x + row / rows.result_size * rows.size * length;
  const int64_t top = row % rows.result_size * rows.stride - rows.padding;
  const int64_t begin = std::max<int64_t>(-top, 0), end = std::min(rows.window, rows.size - top);
  const auto add_pixels = [&](int64_t col, auto has_column) ELEMWISE_LAMBDA {
    for (int64_t first = 0; first < outputs; first += kWidth) {
      const int64_t channel = std::min(first, outputs - kWidth);
      ChannelSums<kSlidingPixels, 1> sums;
      sums.start(job, &channel);
      for (int64_t i = begin; i < end; ++i) {
        F32 weights[kWindow];
        ELEMWISE_UNROLL
        for (int tap = 0; tap < kWindow; ++tap)
          weights[tap] = load<F32>(job.weights + (i * kWindow + tap) * outputs + channel);
        int64_t offset = (top + i) * length + (col * kStride - cols.padding) * outputs + channel;
        ELEMWISE_PRAGMA(GCC unroll 32)
        for (int j = 0; j < (kSlidingPixels - 1) * kStride + kWindow; ++j, offset += outputs) {
          if (!has_column(j)) continue;
          const F32 value = in_register(load<F32>(image + offset));
          sums.for_each([&](F32& sum, int p, int) ELEMWISE_LAMBDA {
            const int tap = j - p * kStride;
            if (tap >= 0 && tap < kWindow) sum = mul_add(weights[tap], value, sum);
          });
        }
      }
      sums.finish(job, row * cols.result_size + col, &channel);
    }
  };
  for (int64_t next = 0; next < cols.result_size; next += kSlidingPixels) {
    const int64_t col = std::min(next, cols.result_size - kSlidingPixels);
    const int64_t left = col * kStride - cols.padding, width = cols.size;
    if (left >= 0 && left + (kSlidingPixels - 1) * kStride + kWindow <= width) {
      add_pixels(col, [](int) ELEMWISE_LAMBDA { return true; });
    } else {
      add_pixels(col, [=](int j) ELEMWISE_LAMBDA { return uint64_t(left + j) < uint64_t(width); });
    }
  }
}

inline void windowed(const cpu::Windowed& job, int64_t row) {
  if (job.is_stem) return row_by_taps<true>(job, row);
  const cpu::Side& cols = job.cols;
  const bool may_slide = cols.result_size >= kSlidingPixels && cols.stride <= 2 &&
                         cols.dilation == 1 && job.rows.dilation == 1;
  if (may_slide && cols.window == 3)
    return (cols.stride == 1 ? row_by_sliding<3, 1> : row_by_sliding<3, 2>)(job, row);
  if (may_slide && cols.window == 5)
    return (cols.stride == 1 ? row_by_sliding<5, 1> : row_by_sliding<5, 2>)(job, row);
  row_by_taps<false>(job, row);
}

}  // namespace elemwise::ELEMWISE_TARGET::products
