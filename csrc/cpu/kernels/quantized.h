// Dequantize, op and quantize to 8 bits in one pass, and the 256-entry table.
#pragma once

#include "cpu/kernels/block.h"
#include "math/formulas.h"

namespace elemwise::ELEMWISE_TARGET {

inline constexpr int kQuantizedBlock = Block<F32>::kElements;

// Walks the rows of a scale or zero point. A row's single value stays in a register if
// `kAllRepeated`; otherwise it is spread over a block of memory, so that loading needs no branch.
template <class T, bool kAllRepeated>
class ParameterReader {
  using V = Vec<T>;

 public:
  ELEMWISE_INLINE ParameterReader(const View& view, T* block)
      : data_(view.data),
        row_stride_(view.row_stride),
        block_(block),
        mask_(view.repeated ? 0 : -1) {
    load_row();
  }

  ELEMWISE_INLINE void next_row() {
    data_ += row_stride_;
    if (kAllRepeated || row_stride_ != 0) load_row();
  }

  ELEMWISE_INLINE V operator()(int64_t start, int part) const {
    return kAllRepeated ? value_ : load<V>(row_ + (start & mask_) + part * kLanes<V>);
  }

 private:
  ELEMWISE_INLINE void load_row() {
    value_ = splat<V>(load<T>(data_));
    if (kAllRepeated) return;
    row_ = mask_ == 0 ? block_ : reinterpret_cast<const T*>(data_);
    if (mask_ != 0) return;
    for (int i = 0; i < kQuantizedBlock; i += kLanes<V>) store(block_ + i, value_);
  }

  const char* data_;
  int64_t row_stride_;
  T* block_;
  int64_t mask_;
  const T* row_ = nullptr;
  V value_;
};

struct alignas(kVectorBytes) ParameterBlocks {
  float scale[kQuantizedBlock];
  int32_t zero_point[kQuantizedBlock];
  char values[kQuantizedBlock * sizeof(float)];
};

// Walks an int8, uint8 or float32 operand and its two parameters, giving real values.
template <bool kAllRepeated>
class Dequantizer {
 public:
  ELEMWISE_INLINE Dequantizer(const View* views, ParameterBlocks& blocks)
      : view_(views[0]),
        spread_(blocks.values),
        scale_(views[1], blocks.scale),
        zero_point_(views[2], blocks.zero_point) {
    load_row();
  }

  ELEMWISE_INLINE void next_row() {
    view_.data += view_.row_stride;
    load_row();
    scale_.next_row();
    zero_point_.next_row();
  }

  ELEMWISE_INLINE Block<F32> operator()(int64_t start) const {
    const auto from_integers = [&](auto* row) ELEMWISE_LAMBDA {
      return Block<F32>::of([&](int i) ELEMWISE_LAMBDA {
        const I32 q = load_widened(row + (start & mask_) + i * kLanes<F32>);
        return to_float32(q - zero_point_(start, i)) * scale_(start, i);
      });
    };
    if (view_.dtype == DType::kInt8) return from_integers(reinterpret_cast<const int8_t*>(row_));
    if (view_.dtype == DType::kUInt8) return from_integers(reinterpret_cast<const uint8_t*>(row_));
    return Block<F32>::of([&](int i) ELEMWISE_LAMBDA {
      return load<F32>(row_ + (start & mask_) * sizeof(float) + i * kVectorBytes) *
             scale_(start, i);
    });
  }

 private:
  ELEMWISE_INLINE void load_row() {
    row_ = view_.repeated ? spread_ : view_.data;
    mask_ = view_.repeated ? 0 : -1;
    if (!view_.repeated) return;
    if (view_.dtype != DType::kFloat32) return store(spread_, splat<I8>(*view_.data));
    for (int i = 0; i < 4; ++i)
      store(spread_ + i * kVectorBytes, splat<F32>(load<float>(view_.data)));
  }

  View view_;
  char* spread_;
  const char* row_;
  int64_t mask_;
  ParameterReader<float, kAllRepeated> scale_;
  ParameterReader<int32_t, kAllRepeated> zero_point_;
};

template <class Formula, bool kAllRepeated, size_t... kInput>
void quantized_rows(const KernelArgs& args, std::index_sequence<kInput...>) {
  constexpr int kArity = sizeof...(kInput);
  ParameterBlocks blocks[kArity];
  alignas(kVectorBytes) float inverse_block[kQuantizedBlock];
  alignas(kVectorBytes) int16_t zero_point_block[kQuantizedBlock];
  Dequantizer<kAllRepeated> inputs[] = {{args.in + 3 * kInput, blocks[kInput]}...};
  ParameterReader<float, kAllRepeated> inverse_scale(args.in[3 * kArity], inverse_block);
  ParameterReader<int16_t, kAllRepeated> zero_point(args.in[3 * kArity + 1], zero_point_block);

  const View out = args.out;
  const QuantRange range = args.immediate.range;
  const I16 low = splat<I16>(range.min), high = splat<I16>(range.max);
  const int64_t cols = args.cols;
  int64_t rows = args.rows;
  for (char* to = out.data;; to += out.row_stride) {
    for_each_block(cols, kQuantizedBlock, [&](int64_t start) ELEMWISE_LAMBDA {
      const Block<F32> in[] = {inputs[kInput](start)...};
      auto scaled = Block<F32>::of([&](int i) ELEMWISE_LAMBDA {
        return Formula::apply(in[kInput].part[i]...) * inverse_scale(start, i);
      });
      if (ELEMWISE_UNLIKELY(range.ties_away)) {
        scaled = Block<F32>::of([&](int i) ELEMWISE_LAMBDA { return round_away(scaled.part[i]); });
      }
      // Zero points are small, so a value that saturates int16 lies outside the range either way.
      const auto half = [&](int i) ELEMWISE_LAMBDA {
        const I16 rounded = round_to_int16(scaled.part[2 * i], scaled.part[2 * i + 1]);
        return lesser(greater(add_saturated(rounded, zero_point(start, i)), low), high) & 0xff;
      };
      prefetch_output<kQuantizedBlock>(to + start);
      store(to + start, narrow<uint8_t>(half(0), half(1)));
    });
    if (--rows == 0) return;
    (inputs[kInput].next_row(), ...);
    inverse_scale.next_row();
    zero_point.next_row();
  }
}

template <class Formula, int kArity>
bool quantized_kernel(const KernelArgs& args) {
  bool all_repeated = args.in[3 * kArity].repeated && args.in[3 * kArity + 1].repeated;
  for (int i = 0; i < kArity; ++i)
    all_repeated &= args.in[3 * i + 1].repeated && args.in[3 * i + 2].repeated;
  constexpr auto kInputs = std::make_index_sequence<kArity>();
  all_repeated ? quantized_rows<Formula, true>(args, kInputs)
               : quantized_rows<Formula, false>(args, kInputs);
  return true;
}

inline bool lookup_kernel(const KernelArgs& args) {
  const ByteTable table(args.immediate.table);
  const View out = args.out;
  const int64_t cols = args.cols;
  int64_t rows = args.rows;
  Reader<uint8_t> reader(args.in[0]);
  for (char* to = out.data;; to += out.row_stride, reader.next_row()) {
    for_each_block(cols, Block<U8>::kElements, [&](int64_t start) ELEMWISE_LAMBDA {
      const Block<U8> in = reader(start, DType::kUInt8);
      const auto result = Block<U8>::of([&](int i) ELEMWISE_LAMBDA { return table(in.part[i]); });
      store_values<uint8_t>(to, DType::kUInt8, start, result);
    });
    if (--rows == 0) return true;
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
