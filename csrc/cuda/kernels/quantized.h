// The bodies of the quantized ops: dequantize the operands, apply an op, quantize, and for
// fake_quantize dequantize again. A stage that a call lacks has a scale of 1 or is switched off.
#pragma once

#include "cuda/kernels/lookup.h"
#include "cuda/kernels/op_switch.h"
#include "cuda/kernels/parameters.h"
#include "cuda/kernels/quantize_one.h"

namespace elemwise::cuda {

// Positions among the operands. A scale is followed by its zero point. A constant kX or kY is a
// double.
enum QuantizedOperand { kResult, kX, kXScale, kOutScale = 4, kY = 6, kYScale };

struct QuantizedStages {
  Op op;
  bool quantizes, dequantizes_result;
  QuantRange range;
};

template <int kArity, bool kAll>
struct QuantizedOps {
  static constexpr bool has(Op op) {
    if (info(op).arity > kArity || !has_quantized_form(op)) return false;
    return kAll || op == Op::cast || op == Op::relu || op == Op::add || op == Op::sub ||
           op == Op::mul || op == Op::add_relu;
  }
};

// With kAnySize it takes every dtype and op. Otherwise float32 holds the operands exactly, results
// have 8 bits or are floats, and only the light ops of QuantizedOps are compiled.
template <int kArity, int kXSize, int kYSize, int kOutSize, int kCount, class Parameters>
struct QuantizedBody : QuantizedStages {
  static constexpr bool kGeneral = kXSize == kAnySize;
  static constexpr int kOperands = kArity == 2 ? 9 : 6, kTableBytes = 0, kStagedSize = kXSize;
  static constexpr int kElements = kCount, kUnroll = kGeneral ? 1 : kCount * kXSize < 16 ? 4 : 2;

  struct Fetch {
    Fetched<kXSize, kCount> x;
    Fetched<kYSize, kCount> y;
  };

  template <class Index>
  ELEMWISE_INLINE Fetch fetch(const Site<Index>& site, const GridOperand<Index>* operands) const {
    Fetch fetched{Fetched<kXSize, kCount>::at(site, operands[kX]), {}};
    if constexpr (kArity == 2) fetched.y = Fetched<kYSize, kCount>::at(site, operands[kY]);
    return fetched;
  }

  template <class Index>
  ELEMWISE_INLINE void finish(const Site<Index>& site, const GridOperand<Index>* operands,
                              const Fetch& fetched, const char*) const {
    Values<float, kCount> real[kArity];
    real[0] = dequantized(site, operands + kXScale, stored_values(fetched.x, operands[kX]));
    if constexpr (kArity == 2)
      real[1] = dequantized(site, operands + kYScale, stored_values(fetched.y, operands[kY]));
    Values<float, kCount> result = apply_op<QuantizedOps<kArity, kGeneral>, float>(op, real);

    const GridOperand<Index>& out = operands[kResult];
    if (kOutSize == 1 || quantizes) {
      const Values<int32_t, kCount> q = quantized(site, operands + kOutScale, result);
      if (kOutSize == 1 || (kGeneral && !dequantizes_result)) {
        return with_size<kOutSize>(out.dtype, [&](auto size) {
          store_chunk(site, out, encode<decltype(size)::value>(q, out.dtype));
        });
      }
      result = dequantized(site, operands + kOutScale,
                           Values<Stored, kCount>::of([&](int i) { return Stored(q[i]); }));
    }
    if (kGeneral && out.dtype == DType::kFloat64) {
      return store_values<8>(site, out,
                             Values<double, kCount>::of([&](int i) { return result[i]; }));
    }
    if constexpr (kOutSize != 1) store_values<kOutSize>(site, out, result);
  }

 private:
  using Stored = Conditional<kGeneral, double, float>;

  template <class Held, class Index>
  static ELEMWISE_INLINE Values<Stored, kCount> stored_values(const Held& held,
                                                              const GridOperand<Index>& operand) {
    if (operand.access != Access::kConstant) return held.template values<Stored>(operand);
    return Values<Stored, kCount>::of([&](int) { return Stored(constant_of<double>(operand)); });
  }

  // Calls function(zero points), in float32 if that is exact, which only the device can tell.
  template <class Index, class Function>
  static ELEMWISE_INLINE auto with_zero_points(const Site<Index>& site,
                                               const GridOperand<Index>& operand,
                                               Function function) {
    const auto loaded = Parameters::template load<int64_t>(site, operand);
    if constexpr (!kGeneral) {
      const auto is_small = [](uint64_t x) { return x + kSmallZeroPoint <= 2 * kSmallZeroPoint; };
      if (Parameters::all(loaded, is_small))
        return function(
            Parameters::template map<float>(loaded, [](int64_t x) { return float(int32_t(x)); }));
    }
    return function(Parameters::template map<double>(loaded, [](int64_t x) { return double(x); }));
  }

  template <class Index>
  static ELEMWISE_INLINE Values<float, kCount> dequantized(const Site<Index>& site,
                                                           const GridOperand<Index>* parameters,
                                                           const Values<Stored, kCount>& q) {
    const auto scale = Parameters::template load<float>(site, parameters[0]);
    return with_zero_points(site, parameters[1], [&](const auto& zero_point) {
      return Values<float, kCount>::of(
          [&](int i) { return float(q[i] - zero_point[i]) * scale[i]; });
    });
  }

  template <class Index>
  ELEMWISE_INLINE Values<int32_t, kCount> quantized(const Site<Index>& site,
                                                    const GridOperand<Index>* parameters,
                                                    const Values<float, kCount>& real) const {
    const auto inverse = Parameters::template map<float>(
        Parameters::template load<float>(site, parameters[0]), [](float x) { return 1 / x; });
    auto scaled = Values<float, kCount>::of([&](int i) { return real[i] * inverse[i]; });
    if (range.ties_away)
      scaled = Values<float, kCount>::of([&](int i) { return round_away(scaled[i]); });
    return with_zero_points(site, parameters[1], [&](const auto& zero_point) {
      return Values<int32_t, kCount>::of(
          [&](int i) { return quantize_one(scaled[i], zero_point[i], range); });
    });
  }
};

// One 8-bit operand with per-tensor parameters.
struct TableBody : QuantizedStages, Lookup {
  static constexpr int kOperands = 6;

  // The C library's sin and cos would give the kernel a stack.
  static constexpr bool has(Op op) {
    return QuantizedOps<1, true>::has(op) && group_of(op) != Group::kLibrary;
  }

  template <class Index>
  ELEMWISE_INLINE void prepare(const GridOperand<Index>* operands, int thread, char* table) const {
    const auto scale = [&](int at) { return sole_value<float>(operands[at]); };
    const auto zero_point = [&](int at) { return double(sole_value<int64_t>(operands[at + 1])); };
    const int q = operands[kX].dtype == DType::kInt8 ? int8_t(thread) : thread;
    const Values<float, 1> real{{float(q - zero_point(kXScale)) * scale(kXScale)}};
    const float scaled = apply_op<TableBody, float>(op, &real)[0] * (1 / scale(kOutScale));
    table[thread] = char(
        quantize_one(range.ties_away ? round_away(scaled) : scaled, zero_point(kOutScale), range));
  }

 private:
  template <class T, class Index>
  static ELEMWISE_INLINE T sole_value(const GridOperand<Index>& operand) {
    return operand.access == Access::kConstant ? constant_of<T>(operand)
                                               : load_parameter<T>(operand, Index{0});
  }
};

}  // namespace elemwise::cuda
