#include "cpu/jit/accumulator.h"

#include "cpu/stretches.h"

namespace elemwise::cpu::jit {
namespace {

// Says where `a` is the extreme. On a tie it is `b`.
Value wins(Builder& builder, Op op, const Value& a, const Value& b) {
  const char* const relation = op == Op::amax ? "gt" : "lt";
  return builder.compare((is_float(a.type) ? "o" : "s") + std::string(relation), a, b);
}

Value half_of(Builder& b, const Value& x, int which) {
  return b.shuffle(x, x.lanes / 2, [&](int lane) { return which * x.lanes / 2 + lane; });
}

}  // namespace

Value combine(Builder& builder, Op op, const Value& a, const Value& b) {
  if (op == Op::sum) return builder.binary(is_float(a.type) ? "fadd" : "add", a, b);
  const Value extreme = builder.select(wins(builder, op, a, b), a, b);
  return is_float(a.type) ? builder.select(builder.compare("uno", a, a), a, extreme) : extreme;
}

Accumulator::Accumulator(Builder& builder, const KernelSpec& spec, int output)
    : b_(builder),
      spec_(spec),
      output_(output),
      is_summed_(spec.program.summed >> output & 1),
      terms_(spec.program.outputs[output]),
      neutral_(constant(Type::kDouble, spec.lanes, 0)) {
  if (is_summed_) return;
  const Node& node = spec.program.nodes[terms_];
  op_ = node.op;
  terms_ = node.args[0];
  const Node& source = spec.program.nodes[terms_];
  compares_bits_ = op_ == Op::amax && is_float(node.type) && source.is_step() &&
                   source.op == Op::abs && source.dtype == node.type;
  type_ = stored_type(compares_bits_ ? raw_type(node.type) : node.type);
  neutral_ = constant(type_, spec.lanes, compares_bits_ ? 0 : neutral_element(op_, node.type));
  slots_ = b_.allocate(spec.rows_in_fold * spec.rows_in_fold * size_of(node.type));
}

// Keeping NaN apart from an extreme takes one comparison for two vectors.
State Accumulator::start() const {
  if (op_ == Op::sum || !is_float(type_) || spec_.is_one_block) return {neutral_};
  return {neutral_, constant(type_, spec_.lanes / 2, 0)};
}

State Accumulator::take(const State& state, const Value& terms, const Value& active) const {
  Value x = is_summed_ ? b_.cast("fpext", terms, type_) : b_.bitcast(terms, type_);
  if (active) x = b_.select(active, x, neutral_);
  if (op_ != Op::sum && spec_.is_one_block) return {x};
  if (state.size() == 1) return {combined(state[0], x)};
  const Value is_nan = b_.compare("uno", half_of(b_, x, 0), half_of(b_, x, 1));
  return {b_.select(wins(b_, op_, state[0], x), state[0], x),
          b_.select(is_nan, constant(type_, is_nan.lanes, ~uint64_t{0}), state[1])};
}

Value Accumulator::combined(const Value& a, const Value& b) const { return combine(b_, op_, a, b); }

Value Accumulator::halved(Value x, int lanes) const {
  while (x.lanes > lanes) x = combined(half_of(b_, x, 0), half_of(b_, x, 1));
  return x;
}

void Accumulator::end_row(const State& state, const Value& slot, const Value& row) const {
  if (is_summed_) {
    b_.store(b_.binary("fadd", b_.load(type_, 1, row), halved(state[0], 1)), row);
    return;
  }
  Value partials = state[0];
  if (state.size() == 2) {
    const Value nans = b_.shuffle(state[1], spec_.lanes, [&](int i) { return i % state[1].lanes; });
    partials = b_.select(b_.compare("uno", nans, nans), nans, partials);
  }
  // The order of magnitudes does not matter.
  if (!compares_bits_) partials = LaneOrder(spec_).to_columns(b_, partials);
  const int lanes = spec_.rows_in_fold;
  b_.store(halved(partials, lanes),
           b_.offset(slots_, b_.binary("mul", slot, int64(lanes * bits_of(type_) / 8))));
}

// Lane i of the result has the total of slot i. Each level halves two vectors into one.
Value Accumulator::folded(int first, int distance) const {
  const int lanes = spec_.rows_in_fold;
  if (distance == lanes)
    return b_.load(type_, lanes, b_.offset(slots_, int64(first * lanes * bits_of(type_) / 8)));
  const Value a = folded(first, 2 * distance), b = folded(first + distance, 2 * distance);
  const auto paired = [&](bool is_upper) {
    return b_.shuffle(a, b, lanes, [&](int lane) {
      return (lane & distance ? lanes : 0) + (is_upper ? lane | distance : lane & ~distance);
    });
  };
  return combined(paired(false), paired(true));
}

void Accumulator::store_totals(const Value& to) const {
  if (is_summed_) return;
  Value totals = folded(0, 1);
  if (op_ != Op::sum && is_float(spec_.program.nodes[terms_].dtype)) {
    // Later steps can see the sign of a NaN, so it is the one that precompiled kernels give.
    const bool is_narrow = bits_of(type_) == 32;
    totals = b_.bitcast(totals, is_narrow ? Type::kFloat : Type::kDouble);
    const Value nan =
        constant(totals.type, totals.lanes, is_narrow ? 0xffc00000 : 0xfff8000000000000);
    totals = b_.select(b_.compare("ord", totals, totals), totals, nan);
  }
  b_.store(totals, to);
}

}  // namespace elemwise::cpu::jit
