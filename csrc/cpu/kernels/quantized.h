// Dequantize, op and quantize to 8 bits in one pass, and the 256-entry table.
#pragma once

#include "cpu/kernels/map.h"
#include "cpu/kernels/quantized_readers.h"

namespace elemwise::ELEMWISE_TARGET {

template <class Formula, int kArity>
struct QuantizedRows {
  template <class Stored, bool kRepeatedParameters>
  static void run(const KernelArgs& args) {
    run<Stored, kRepeatedParameters>(args, std::make_index_sequence<kArity>());
  }

  template <class Stored, bool kRepeatedParameters, size_t... kInput>
  static ELEMWISE_OUTLINE void run(const KernelArgs& args, std::index_sequence<kInput...>) {
    SpreadBlocks blocks[kArity + 1];
    Dequantizer<Stored, kRepeatedParameters> inputs[] = {{args.in + 3 * kInput, blocks[kInput]}...};
    ParameterReader<float, kRepeatedParameters> inverse_scale(args.in[3 * kArity],
                                                              blocks[kArity].scale);
    ParameterReader<int32_t, kRepeatedParameters> zero_point(args.in[3 * kArity + 1],
                                                             blocks[kArity].zero_point);

    const View out = args.out;
    const QuantRange range = args.immediate.range;
    // Uint8 is computed as int8, 128 lower.
    const int shift = out.dtype == DType::kUInt8 ? -128 : 0;
    const I16 bias = splat<I16>(shift);
    const I8 low = splat<I8>(range.min + shift), high = splat<I8>(range.max + shift),
             sign = splat<I8>(shift);
    const auto finish = [&](char* to, int64_t start, Block<F32> real) ELEMWISE_LAMBDA {
      auto scaled = Block<F32>::of(
          [&](int i) ELEMWISE_LAMBDA { return real.part[i] * inverse_scale(start, i); });
      if (ELEMWISE_UNLIKELY(range.ties_away)) {
        scaled = Block<F32>::of([&](int i) ELEMWISE_LAMBDA { return round_away(scaled.part[i]); });
      }
      const auto offset =
          Block<I32>::of([&](int i) ELEMWISE_LAMBDA { return zero_point(start, i); });
      prefetch_output<kQuantizedBlock>(to + start);
      store(to + start, limit(round_to_int8(scaled.part, offset.part, bias), low, high) ^ sign);
    };
    const auto real_at = [&](int64_t start) ELEMWISE_LAMBDA {
      const Block<F32> in[] = {inputs[kInput](start)...};
      return Block<F32>::of([&](int i)
                                ELEMWISE_LAMBDA { return Formula::apply(in[kInput].part[i]...); });
    };

    const int64_t last = args.cols - kQuantizedBlock;
    int64_t rows = args.rows;
    for (char* to = out.data;; to += out.row_stride) {
      // Each block is finished a turn later: the whole chain is too long for a core to overlap.
      Block<F32> real = real_at(0);
      for (int64_t start = 0; start < last;) {
        const int64_t next = lesser(start + kQuantizedBlock, last);
        const Block<F32> previous = real;
        real = real_at(next);
        finish(to, start, previous);
        start = next;
      }
      finish(to, last, real);
      if (--rows == 0) return;
      (inputs[kInput].next_row(), ...);
      inverse_scale.next_row();
      zero_point.next_row();
    }
  }
};

struct DequantizeRows {
  template <class Stored, bool kRepeatedParameters>
  static void run(const KernelArgs& args) {
    SpreadBlocks blocks;
    Dequantizer<Stored, kRepeatedParameters> input(args.in, blocks);
    const View out = args.out;
    const int64_t cols = args.cols;
    int64_t rows = args.rows;
    for (char* to = out.data;; to += out.row_stride, input.next_row()) {
      for_each_block(cols, kQuantizedBlock, [&](int64_t start) ELEMWISE_LAMBDA {
        store_values<float, AnyForm>(to, out.dtype, start, input(start));
      });
      if (--rows == 0) return;
    }
  }
};

// Picks the loop for the forms that the `kOperands` operands and all the parameters have.
template <class Rows, int kOperands, int kInputs>
bool quantized_kernel(const KernelArgs& args) {
  bool repeated_parameters = true, alike = true;
  for (int i = 0; i < kInputs; ++i) {
    if (i % 3 == 0 && i < 3 * kOperands) {
      alike &= !args.in[i].repeated && args.in[i].dtype == args.in[0].dtype;
    } else {
      repeated_parameters &= args.in[i].repeated;
    }
  }
  const auto run = [&](auto* stored) ELEMWISE_LAMBDA {
    using Stored = std::remove_pointer_t<decltype(stored)>;
    repeated_parameters ? Rows::template run<Stored, true>(args)
                        : Rows::template run<Stored, false>(args);
    return true;
  };
  if (alike && args.in[0].dtype == DType::kInt8) return run(static_cast<int8_t*>(nullptr));
  if (alike && args.in[0].dtype == DType::kUInt8) return run(static_cast<uint8_t*>(nullptr));
  return run(static_cast<void*>(nullptr));
}

inline bool lookup_kernel(const KernelArgs& args) {
  const ByteTable table(args.immediate.table);
  const View out = args.out;
  const int64_t cols = args.cols;
  int64_t rows = args.rows;
  Reader<uint8_t, Op::cast, AnyForm> reader(args.in[0]);
  for (char* to = out.data;; to += out.row_stride, reader.next_row()) {
    for_each_block(cols, Block<U8>::kElements, [&](int64_t start) ELEMWISE_LAMBDA {
      const Block<U8> in = reader.read<0>(start);
      const auto result = Block<U8>::of([&](int i) ELEMWISE_LAMBDA { return table(in.part[i]); });
      store_values<uint8_t, AnyForm>(to, DType::kUInt8, start, result);
    });
    if (--rows == 0) return true;
  }
}

}  // namespace elemwise::ELEMWISE_TARGET
