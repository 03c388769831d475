#include "cpu/jit/arithmetic.h"

#include "cpu/invoke.h"
#include "ir/number.h"
// clang-format off: the formulas must find the recording's primitives.
#include "cpu/jit/recorded.h"
#include "math/formulas.h"
// clang-format on

namespace elemwise::cpu::jit {
namespace {

using recorded::Recording;
using recorded::Vector;

int bytes_of(const Value& x) { return x.lanes * bits_of(x.type) / 8; }

using Recorder = Value (*)(const Value* args);

template <class Formula, class T, size_t... kArg>
Value record(const Value* args) {
  using V = Vector<std::conditional_t<std::is_same_v<T, bool>, uint8_t, T>>;
  return Formula::apply(V::of(args[kArg])...).value();
}

template <Op kOp, class Formula, DType kType, class T, size_t... kArg>
constexpr Recorder recorder(std::index_sequence<kArg...>) {
  if constexpr (has_kernel(kOp, kType)) {
    return record<Formula, T, kArg...>;
  } else {
    return nullptr;
  }
}

template <Op kOp, class Formula>
Recorder recorder_in(DType type) {
  constexpr auto kArgs = std::make_index_sequence<info(kOp).arity>();
#define X(dtype, T, ...) type == DType::dtype ? recorder<kOp, Formula, DType::dtype, T>(kArgs):
  return ELEMWISE_NATIVE_DTYPES(X) nullptr;
#undef X
}

constexpr Recorder (*kRecorders[])(DType) = {
#define X(op, ...) recorder_in<Op::op, recorded::formula::op##_op>,
    ELEMWISE_FORMULA_OPS(X)
#undef X
};

// Generated code calls this with a block of each argument, which follow the result's in `blocks`.
void run_precompiled(const Kernel* kernel, char* blocks, int64_t lanes, int64_t arity,
                     int64_t type) {
  const auto view = [&](int i) {
    return View{blocks + i * lanes * size_of(DType(type)), 0, DType(type), false};
  };
  KernelArgs args;
  args.rows = 1;
  args.cols = lanes;
  args.out = view(0);
  for (int i = 0; i < arity; ++i) args.in[i] = view(i + 1);
  invoke(*kernel, arity, args, Scratch::of_this_thread());
}

// Gives `common`, or what `patch` gives if some lane is `rare`.
template <class Patch>
Value unless_rare(Builder& b, const Value& common, const Value& rare, Patch patch) {
  return b.when(b.any(rare), {common}, [&] { return State{patch()}; }, /*is_rare=*/true)[0];
}

Value precompiled(Builder& b, const Kernel& kernel, DType type, const Value* args, int arity) {
  const int bytes = bytes_of(args[0]), lanes = args[0].lanes;
  const Value blocks = b.scratch();
  for (int i = 0; i < arity; ++i) b.store(args[i], b.offset(blocks, int64(bytes * (i + 1))));
  const Value address =
      b.cast("inttoptr", int64(reinterpret_cast<intptr_t>(&kernel)), Type::kPointer);
  b.call(run_precompiled, {address, blocks, int64(lanes), int64(arity), int64(int(type))});
  return b.load(args[0].type, lanes, blocks);
}

Value is_nonzero(Builder& b, const Value& x) {
  return b.compare(is_float(x.type) ? "une" : "ne", x, constant(x.type, x.lanes, 0));
}

// It truncates and saturates, and NaN gives 0, as in `convert` of math/conversion.h. From float32
// to a narrow integer, it can round to even instead.
Value float_to_integer(Builder& b, const Value& x, DType from, DType to, bool rounds = false) {
  const auto number = [&](double value) {
    return constant(x.type, x.lanes, Number(value).to_element(from));
  };
  const Type type = stored_type(to);
  const Value low = number(min_of(to)), real = b.select(b.compare("ord", x, x), x, number(0));
  const Value floored = b.select(b.compare("ogt", real, low), real, low);
  if (size_of(to) < 4) {
    const Value high = number(max_of(to));
    const Value bounded = b.select(b.compare("olt", floored, high), floored, high);
    const Value word = rounds ? b.bitcast(b.binary("fadd", bounded, number(0x1.8p23)), Type::kInt32)
                              : b.cast("fptosi", bounded, Type::kInt32);
    return b.cast("trunc", word, type);
  }
  const Value fits = b.compare("olt", floored, number(-double(min_of(to))));
  return b.select(fits, b.cast("fptosi", floored, type), constant(type, x.lanes, max_of(to)));
}

}  // namespace

Value apply(Builder& b, const KernelSet& kernels, Op op, DType type, const Value* args,
            const Value& active) {
  const int arity = info(op).arity;
  Value ready[3];
  for (int i = 0; i < arity; ++i) ready[i] = to_stored(b, args[i], type);
  const Recording recording(b, bytes_of(ready[0]));
  Value result = kRecorders[int(op)](type)(ready);
  if (recording.rare) {
    const Value rare = active ? b.binary("and", recording.rare, active) : recording.rare;
    result = unless_rare(b, result, rare, [&] {
      return precompiled(b, kernels.map[int(op)][int(type)], type, ready, arity);
    });
  }
  return type == DType::kBool && result.type != Type::kMask ? is_nonzero(b, result) : result;
}

Value inverse_for_division(Builder& b, const Value& divisor) {
  const Recording recording(b, bytes_of(divisor));
  return recorded::inverse_for_division(Vector<float>::of(divisor)).value();
}

Value divide_by_inverse(Builder& b, const Value& x, const Value& divisor, const Value& inverse,
                        bool to_the_last_bit) {
  const Recording recording(b, bytes_of(x));
  using V = Vector<float>;
  const auto divide = to_the_last_bit ? recorded::divide_by_inverse<true, V>
                                      : recorded::divide_by_inverse<false, V>;
  const Value quotient = divide(V::of(x), V::of(divisor), V::of(inverse)).value();
  return unless_rare(b, quotient, recording.rare, [&] { return b.binary("fdiv", x, divisor); });
}

// The bounds are moved by the zero point, so that one addition can then round to an integer.
Value quantize_by(Builder& b, const Value& x, const Value& inverse_scale, const Value& zero_point,
                  QuantRange range) {
  using namespace recorded;
  using V = Vector<float>;
  const Recording recording(b, bytes_of(x));
  const V offset = V::of(b.cast("sitofp", zero_point, Type::kFloat));
  V level = nan_to_zero(V::of(x) * V::of(inverse_scale));
  if (range.ties_away) level = round_away(level);
  level = lesser(greater(level, V(range.min) - offset), V(range.max) - offset);
  const Value rounded = to_bits(level + rounding_shift<V>()).value();
  return b.cast("trunc", b.binary("add", rounded, zero_point), Type::kInt8);
}

Value convert(Builder& b, const Value& x, DType from, DType to) {
  if (from == to) return x;
  if (to == DType::kBool) return is_nonzero(b, x);
  const Type type = stored_type(to);
  const bool widens = bits_of(type) > bits_of(x.type), has_sign = from > DType::kUInt8;
  if (is_float(from)) {
    return is_float(to) ? b.cast(widens ? "fpext" : "fptrunc", x, type)
                        : float_to_integer(b, x, from, to);
  }
  const char* const extend = has_sign ? "sext" : "zext";
  if (!is_float(to)) return b.cast(widens ? extend : "trunc", x, type);
  return b.cast("sitofp", size_of(from) < 4 ? b.cast(extend, x, Type::kInt32) : x, type);
}

Value apply_and_cast(Builder& b, Op op, const Value& x, DType to) {
  using namespace recorded;
  if (!is_integer(to) || size_of(to) >= 4) return {};
  if (op == Op::round) return float_to_integer(b, x, DType::kFloat32, to, /*rounds=*/true);
  using V = Vector<float>;
  const auto encode = op == Op::encode_e4m3   ? code_of<E4M3, V>
                      : op == Op::encode_e5m2 ? code_of<E5M2, V>
                      : op == Op::encode_e2m1 ? code_of<E2M1, V>
                                              : nullptr;
  if (encode == nullptr || to != DType::kUInt8) return {};
  const Recording recording(b, bytes_of(x));
  return b.cast("trunc", encode(V::of(x)).value(), Type::kInt8);
}

// NaN becomes the least int32, whose low bits are those of 0. The largest has those of -1.
Value cast_through_int32(Builder& b, const Value& x, DType to) {
  if (!is_integer(to) || size_of(to) >= 4) return {};
  const auto number = [&](double value) {
    return constant(x.type, x.lanes, Number(value).to_element(DType::kFloat32));
  };
  const Value floored = b.select(b.compare("ogt", x, number(-0x1p31)), x, number(-0x1p31));
  const Value within = b.select(b.compare("olt", floored, number(0x1p31)), floored, number(-1));
  return b.cast("trunc", b.cast("fptosi", within, Type::kInt32), stored_type(to));
}

Value decode_bytes(Builder& b, Op op, const Value& bytes) {
  using namespace recorded;
  using V = Vector<float>;
  const auto decode = op == Op::decode_e4m3   ? value_of_code<E4M3, V>
                      : op == Op::decode_e5m2 ? value_of_code<E5M2, V>
                      : op == Op::decode_e2m1 ? value_of_code<E2M1, V>
                                              : nullptr;
  if (decode == nullptr) return {};
  const Value codes = b.cast("zext", bytes, Type::kInt32);
  const Recording recording(b, bytes_of(codes));
  return decode(Vector<uint32_t>::of(codes)).value();
}

Value from_stored(Builder& b, const Value& stored, DType dtype) {
  if (dtype == DType::kBool) return is_nonzero(b, stored);
  if (dtype == DType::kFloat16)
    return b.cast("fpext", b.bitcast(stored, Type::kHalf), Type::kFloat);
  if (dtype != DType::kBFloat16) return stored;
  const Value wide = b.cast("zext", stored, Type::kInt32);
  return b.bitcast(b.binary("shl", wide, constant(wide.type, wide.lanes, 16)), Type::kFloat);
}

Value to_stored(Builder& b, const Value& x, DType dtype) {
  if (dtype == DType::kBool) return b.cast("zext", x, Type::kInt8);
  if (dtype == DType::kFloat16) return b.bitcast(b.cast("fptrunc", x, Type::kHalf), Type::kInt16);
  if (dtype != DType::kBFloat16) return x;
  const Recording recording(b, bytes_of(x));
  const Value bits = recorded::round_to_bfloat16(Vector<float>::of(x)).value();
  return b.cast("trunc", b.binary("lshr", bits, constant(bits.type, bits.lanes, 16)), Type::kInt16);
}

Value round_to(Builder& b, const Value& x, DType half) {
  if (half == DType::kFloat16) return from_stored(b, to_stored(b, x, half), half);
  const Recording recording(b, bytes_of(x));
  return recorded::nearest_bfloat16(Vector<float>::of(x)).value();
}

Value bfloat16_of_halves(Builder& b, const Value& high, const Value& low) {
  const Recording recording(b, bytes_of(high));
  using V = Vector<int16_t>;
  return recorded::round_halves_to_bfloat16(V::of(high), V::of(low)).value();
}

}  // namespace elemwise::cpu::jit
