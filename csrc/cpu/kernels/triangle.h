// The rows of trilu, as bytes.
#pragma once

#include "cpu/kernels/block.h"

namespace elemwise::ELEMWISE_TARGET {

template <size_t... kLane>
ELEMWISE_INLINE I8 lane_numbers(std::index_sequence<kLane...>) {
  return I8{kLane...};
}

// Whole vectors on either side of the cut are filled or copied. The one that holds the cut and the
// overlapping last one are blended, which can be repeated harmlessly, even in place.
template <bool kFillLeft>
void triangle_rows(const cpu::TriangleArgs args) {
  constexpr int64_t kWidth = kVectorBytes;
  const I8 fill = I8(splat<Vec<uint64_t>>(args.fill));
  const I8 lanes = lane_numbers(std::make_index_sequence<kWidth>());
  const int64_t bytes = args.row_bytes, last = bytes - kWidth;

  for (int64_t row = 0; row < args.rows; ++row) {
    char* const out = args.out + row * args.out_row_stride;
    const char* const in = args.in + row * args.in_row_stride;
    const int64_t cut = limit<int64_t>(args.first_cut + row * args.element_size, 0, bytes);
    if (last < 0) {
      for (int64_t i = 0; i < bytes; ++i) out[i] = (i < cut) == kFillLeft ? fill[i] : in[i];
      continue;
    }
    const auto side = [&](bool filled, int64_t begin, int64_t end) ELEMWISE_LAMBDA {
      if (!filled && in == out) return;
      ELEMWISE_PRAGMA(GCC unroll 2)
      for (int64_t i = begin; i < end; i += kWidth)
        store(out + i, filled ? fill : load<I8>(in + i));
    };
    const auto blend = [&](int64_t at) ELEMWISE_LAMBDA {
      const auto left = lanes < splat<I8>(limit<int64_t>(cut - at, 0, kWidth));
      const I8 kept = load<I8>(in + at);
      store(out + at, left ? (kFillLeft ? fill : kept) : (kFillLeft ? kept : fill));
    };
    const int64_t boundary = cut & -kWidth;
    side(kFillLeft, 0, boundary);
    if (boundary < last) blend(boundary);
    side(!kFillLeft, boundary + kWidth, last);
    blend(last);
  }
}

inline void triangle_kernel(const cpu::TriangleArgs& args) {
  args.fill_left ? triangle_rows<true>(args) : triangle_rows<false>(args);
}

}  // namespace elemwise::ELEMWISE_TARGET
