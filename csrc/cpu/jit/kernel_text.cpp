// Writes a kernel's loops. Each value is computed in the outermost place where it is known:
//
//   constants
//   for each row:
//     what is the same along the row
//     for each block, and the tail:
//       all else
//     the row's reductions
#include "cpu/jit/accumulator.h"
#include "cpu/jit/arithmetic.h"

namespace elemwise::cpu::jit {
namespace {

enum Level { kCall, kRow, kBlock };

// A value that is the same along a row is computed in this many lanes. Some formulas need as many.
constexpr int kUniformLanes = 4;

// Both halves hold each value of these formats.
bool decodes_minifloats(Op op) {
  return op == Op::decode_e4m3 || op == Op::decode_e5m2 || op == Op::decode_e2m1;
}

// Says whether each NaN that a node gives shows in its high 16 bits, as a quiet one does.
bool gives_quiet_nans(const Node& node) {
  const Op op = node.op;
  return node.is_step() &&
         (op == Op::add || op == Op::sub || op == Op::mul || op == Op::div || op == Op::mul_add ||
          op == Op::silu || op == Op::gelu_tanh || decodes_minifloats(op));
}

class KernelWriter {
 public:
  explicit KernelWriter(const KernelSpec& spec)
      : spec_(spec), nodes_(spec.program.nodes), known_(nodes_.size()) {
    for (NodeId id = 0; id < count(); ++id) {
      const Node& node = nodes_[id];
      Level& level = known_[id].level;
      if (node.kind == Node::Kind::kInput)
        level = spec.columns[node.operand] == Columns::kRepeated ? kRow : kBlock;
      for (int i = 0; i < node.arity(); ++i) level = std::max(level, known_[node.args[i]].level);
      if (node.is_reduction()) level = kBlock;
      if (level == kBlock) use_in_blocks(node.args, node.arity());
      if (divides_by_inverse(id)) known_[node.args[1]].is_divisor = true;
    }
    for (int i = 0; i < output_count(); ++i) {
      const bool accumulates = is_summed(i) || nodes_[output(i)].is_reduction();
      if (!accumulates && spec.columns[i] == Columns::kRepeated) continue;
      has_blocks_ = true;
      use_in_blocks(&spec.program.outputs[i], 1);
      if (spec.columns[i] == Columns::kRepeated) accumulators_.emplace_back(b_, spec, i);
    }
  }

  std::string write() {
    const Value row_count{"%rows", Type::kInt64};
    const int operands = spec_.columns.size() + spec_.prefetches.size();
    std::vector<Value> strides;
    for (int i = 0; i < operands; ++i) {
      starts_.push_back(argument("%data", Type::kPointer, i));
      strides.push_back(argument("%strides", Type::kInt64, i));
    }
    succeeded_ = b_.allocate(1);
    b_.store(constant(Type::kInt8, 0, 1), succeeded_);
    compute_uniform(kCall);

    b_.loop(int64(0), row_count, 1, {}, [&](const Value& row, const State&) {
      for (int i = 0; i < operands; ++i)
        rows_.push_back(b_.offset(starts_[i], b_.binary("mul", row, strides[i])));
      compute_uniform(kRow);
      if (has_blocks_) end_row(walk_row(), row, row_count);
      return State();
    });
    b_.line("ret ", b_.load(Type::kInt8, 0, succeeded_));
    return b_.module(
        "zeroext i8 @kernel(ptr %data, ptr %strides, i64 %rows, i64 %cols, ptr %constants)",
        spec_.kernels->generated.attributes);
  }

 private:
  struct Known {
    Level level = kCall;
    bool is_used_in_blocks = false, is_divisor = false;
    Value exact;    // of a half, before it is rounded
    Value rounded;  // once it has been asked for
    Value spread;   // a uniform value, in all lanes of one register
    Value inverse;  // of a divisor, likewise
  };

  NodeId count() const { return nodes_.size(); }
  int output_count() const { return spec_.program.outputs.size(); }
  NodeId output(int i) const { return spec_.program.outputs[i]; }
  bool is_summed(int i) const { return spec_.program.summed >> i & 1; }

  // Dividing a vector takes as long as some twenty other ops. Without mask registers, the checks of
  // an inverse take longer than AVX2's divider does.
  bool divides_by_inverse(NodeId id) const {
    const Node& node = nodes_[id];
    return !spec_.is_for_avx2() && node.is_step() && node.op == Op::div &&
           node.type == DType::kFloat32 && known_[id].level == kBlock &&
           known_[node.args[1]].level != kBlock &&
           compute_type(nodes_[node.args[1]].dtype) == DType::kFloat32 &&
           (known_[node.args[1]].level == kCall || spec_.lanes == kPartials || !spec_.is_one_block);
  }

  Value in_all_lanes(const Value& spread) {
    return b_.shuffle(spread, spec_.lanes, [&](int lane) { return lane % spread.lanes; });
  }

  bool is_copy(const Node& node) const {
    return node.is_step() && node.op == Op::cast && nodes_[node.args[0]].dtype == node.dtype;
  }

  // Gives the float32 of which a node is a cast, or else the node.
  const Node& uncast(const Node& node) const {
    const bool is_cast =
        node.is_step() && node.op == Op::cast && nodes_[node.args[0]].dtype == DType::kFloat32;
    return is_cast ? nodes_[node.args[0]] : node;
  }

  // Says whether a float32 is made of bits whose low half a literal mask has cleared.
  bool holds_bfloat16(const Node& node) const {
    if (!node.is_step() || node.op != Op::bitcast || node.dtype != DType::kFloat32) return false;
    const Node& masked = nodes_[node.args[0]];
    if (!masked.is_step() || masked.op != Op::bitwise_and) return false;
    const Node& mask = nodes_[masked.args[1]];
    return mask.kind == Node::Kind::kConstant && is_literal(spec_.program, masked.args[1]) &&
           (mask.element & 0xffff) == 0;
  }

  bool is_input_with(Columns columns, NodeId id) const {
    return nodes_[id].kind == Node::Kind::kInput && spec_.columns[nodes_[id].operand] == columns;
  }

  void use_in_blocks(const NodeId* ids, int count) {
    for (int i = 0; i < count; ++i) known_[ids[i]].is_used_in_blocks = true;
  }

  Value argument(const char* array, Type type, int index) {
    return b_.load(type, 0, b_.offset({array, Type::kPointer}, int64(8 * index)));
  }

  // Gives a node's value in the lanes of a level.
  Value value_of(NodeId id, Level level) {
    Known& known = known_[id];
    const DType dtype = nodes_[id].dtype;
    if (level == kBlock && known.level != kBlock) {
      const Value all = in_all_lanes(known.spread);
      return dtype == DType::kBool ? convert(b_, all, DType::kInt32, dtype) : all;
    }
    if (!known.rounded) known.rounded = round_to(b_, known.exact, dtype);
    return known.rounded;
  }

  // Computes a step together with the one before it, where that takes fewer instructions.
  Value with_its_source(NodeId id) {
    const Node& node = nodes_[id];
    const Level level = known_[id].level;
    const NodeId source = node.args[0];
    const Node& before = nodes_[source];
    if (node.op == Op::cast && is_integer(node.dtype) && is_input_with(Columns::kParity, source)) {
      const LaneOrder order(spec_);
      return integers(stored_type(node.dtype), spec_.lanes,
                      [&](int lane) { return order.column_of(lane) % 2; });
    }
    if (node.op == Op::cast && before.is_step() && before.op == Op::cast &&
        before.dtype == DType::kInt32 &&
        compute_type(nodes_[before.args[0]].dtype) == DType::kFloat32)
      return cast_through_int32(b_, value_of(before.args[0], level), node.dtype);
    const bool is_float32_step =
        before.is_step() && before.type == DType::kFloat32 && before.dtype == before.type;
    if (node.op == Op::cast && is_float32_step &&
        compute_type(nodes_[before.args[0]].dtype) == before.type && before.arity() == 1)
      return apply_and_cast(b_, before.op, value_of(before.args[0], level), node.dtype);
    const NodeId bytes = is_float32_step && before.op == Op::cast ? before.args[0] : source;
    if (!codes(node.op) || nodes_[bytes].dtype != DType::kUInt8) return {};
    return decode_bytes(b_, node.op, value_of(bytes, level));
  }

  // Says whether a node's values below 2^-30 matter, other than by their sign.
  bool needs_tiny_values(NodeId id) const {
    const auto& outputs = spec_.program.outputs;
    return std::count(outputs.begin(), outputs.end(), id) != 0 ||
           std::any_of(nodes_.begin(), nodes_.end(), [&](const Node& user) {
             return std::count(user.args, user.args + user.arity(), id) != 0 &&
                    user.op != Op::round && user.op != Op::encode_e4m3 &&
                    user.op != Op::encode_e5m2;
           });
  }

  void compute_step(NodeId id, const Value& active) {
    const Node& node = nodes_[id];
    Known& known = known_[id];
    const DType type = compute_type(node.type), dtype = compute_type(node.dtype);
    const auto arg = [&](int i, DType to) {
      const NodeId source = node.args[i];
      return convert(b_, value_of(source, known.level), compute_type(nodes_[source].dtype), to);
    };
    if (const Value joined = with_its_source(id)) {
      known.exact = joined;
    } else if (node.op == Op::cast) {
      known.exact = arg(0, dtype);
    } else if (node.op == Op::bitcast) {
      known.exact = b_.bitcast(arg(0, type), stored_type(dtype));
    } else if (node.op == Op::quantize_by) {
      known.exact = quantize_by(b_, arg(0, type), arg(1, type), arg(2, DType::kInt32), node.range);
    } else if (divides_by_inverse(id)) {
      known.exact =
          divide_by_inverse(b_, arg(0, type), arg(1, type),
                            in_all_lanes(known_[node.args[1]].inverse), needs_tiny_values(id));
    } else if (node.op == Op::where) {
      // A condition stays a mask, also where it was cast for the precompiled kernel's sake.
      NodeId test = node.args[0];
      if (nodes_[test].is_step() && nodes_[test].op == Op::cast &&
          nodes_[nodes_[test].args[0]].dtype == DType::kBool && known_[test].level == known.level)
        test = nodes_[test].args[0];
      const Value mask = nodes_[test].dtype == DType::kBool
                             ? value_of(test, known.level)
                             : convert(b_, arg(0, type), type, DType::kBool);
      known.exact = b_.select(mask, arg(1, type), arg(2, type));
    } else {
      Value args[3];
      for (int i = 0; i < node.arity(); ++i) args[i] = arg(i, type);
      if (may_fail(node.op, type)) fail_where_zero(args[node.arity() - 1], active);
      known.exact = apply(b_, *spec_.kernels, node.op, type, args, active);
    }
    const bool is_exact = is_copy(node) || decodes_minifloats(uncast(node).op) ||
                          (node.dtype == DType::kBFloat16 && holds_bfloat16(uncast(node)));
    known.rounded = is_half(node.dtype) && !is_exact ? Value() : known.exact;
  }

  void fail_where_zero(const Value& x, const Value& active) {
    const Value is_zero = b_.compare("eq", x, constant(x.type, x.lanes, 0));
    b_.when(
        b_.any(active ? b_.binary("and", is_zero, active) : is_zero), {},
        [&] {
          b_.store(constant(Type::kInt8, 0, 0), succeeded_);
          return State();
        },
        /*is_rare=*/true);
  }

  Value uniform_leaf(NodeId id, int& constants) {
    const Node& node = nodes_[id];
    const Type type = stored_type(node.dtype);
    if (node.is_iota) {
      const Value position = position_at(b_, rows_[node.operand], node.dtype);
      return convert(b_, b_.splat(position, kUniformLanes), DType::kInt32, node.dtype);
    }
    const Value element = node.kind == Node::Kind::kInput ? b_.load(type, 0, rows_[node.operand])
                          : is_literal(spec_.program, id)
                              ? constant(type, 0, node.element)
                              : argument("%constants", type, constants++);
    return from_stored(b_, b_.splat(element, kUniformLanes), node.dtype);
  }

  void compute_uniform(Level level) {
    int constants = 0;
    for (NodeId id = 0; id < count(); ++id) {
      const Node& node = nodes_[id];
      Known& known = known_[id];
      if (known.level != level) continue;
      if (node.is_step()) {
        compute_step(id, {});
      } else {
        known.exact = known.rounded = uniform_leaf(id, constants);
      }
      Value x = value_of(id, level);
      if (!known.is_used_in_blocks) continue;
      // Masks that outlive a basic block are compiled badly.
      if (node.dtype == DType::kBool) x = convert(b_, x, node.dtype, DType::kInt32);
      const int lanes =
          std::min(spec_.lanes, 8 * spec_.kernels->generated.vector_bytes / bits_of(x.type));
      if (known.is_divisor)
        known.inverse = b_.shuffle(inverse_for_division(b_, x), lanes, [](int) { return 0; });
      // LLVM folds a literal into its users only if they name it.
      known.spread = node.kind == Node::Kind::kConstant && is_literal(spec_.program, id) &&
                             node.dtype != DType::kBool
                         ? constant(x.type, lanes, node.element)
                         : b_.shuffle(x, lanes, [](int) { return 0; });
    }
    for (int i = 0; level == kRow && i < output_count(); ++i) {
      const Node& node = nodes_[output(i)];
      if (spec_.columns[i] != Columns::kRepeated || is_summed(i) || node.is_reduction()) continue;
      const Value stored = to_stored(b_, known_[output(i)].exact, node.dtype);
      b_.store(b_.shuffle(stored, 1, [](int) { return 0; }), rows_[i]);
    }
  }

  State walk_row() {
    const int lanes = spec_.lanes;
    const Value cols{"%cols", Type::kInt64};
    State state;
    for (const Accumulator& accumulator : accumulators_) {
      const State own = accumulator.start();
      state.insert(state.end(), own.begin(), own.end());
    }
    if (spec_.is_one_block)
      return block(int64(0), spec_.tail == Tail::kMasked ? cols : Value(), state);
    const Value last = b_.binary("sub", cols, int64(lanes));
    const auto whole_block = [&](const Value& first, const State& before) {
      Value moved = first;
      if (spec_.tail == Tail::kOverlapped)
        moved = b_.select(b_.compare("slt", first, last), first, last);
      if (!spec_.alternates) return block(moved, {}, before);
      prefetch(alternating(b_.binary("add", first, int64(kColumnsAhead))));
      const Value paired = b_.binary("and", cols, int64(-2 * kAlternatingRun));
      return block(b_.select(b_.compare("slt", first, paired), alternating(first), moved), {},
                   before);
    };
    if (spec_.tail != Tail::kMasked) return b_.loop(int64(0), cols, lanes, state, whole_block);
    const Value whole = b_.binary("and", cols, int64(-lanes)), rest = b_.binary("sub", cols, whole);
    state = b_.when(b_.compare("ne", whole, int64(0)), state,
                    [&] { return b_.loop(int64(0), whole, lanes, state, whole_block); });
    return b_.when(b_.compare("ne", rest, int64(0)), state,
                   [&] { return block(whole, rest, state); });
  }

  // Gives the block that comes in place of the one at a column; see kAlternatingRun.
  Value alternating(const Value& first) {
    const auto bits = [&](int64_t mask) { return b_.binary("and", first, int64(mask)); };
    const int64_t lanes = spec_.lanes, pair = 2 * kAlternatingRun;
    const Value run = b_.binary("mul", bits(lanes), int64(kAlternatingRun / lanes));
    const Value within = b_.binary("lshr", bits(pair - 2 * lanes), int64(1));
    return b_.binary("or", b_.binary("or", bits(-pair), run), within);
  }

  void prefetch(const Value& first) {
    BlockMemory memory(b_, spec_, first);
    for (size_t i = 0; i < spec_.prefetches.size(); ++i)
      memory.prefetch(spec_.prefetches[i], rows_[spec_.columns.size() + i]);
  }

  // All loads come before the stores, since an output may replace an input.
  State block(const Value& first, const Value& count, const State& before) {
    BlockMemory memory(b_, spec_, first, count);
    if (!spec_.alternates) prefetch(first);
    for (NodeId id = 0; id < this->count(); ++id) {
      const Node& node = nodes_[id];
      Known& known = known_[id];
      if (known.level != kBlock || node.is_reduction()) continue;
      if (node.is_step()) {
        compute_step(id, memory.active());
      } else {
        known.exact = known.rounded = memory.read(node, rows_[node.operand]);
      }
    }
    // A copy of halves keeps every bit, as PyTorch's does.
    std::vector<Value> copies(output_count());
    for (int i = 0; i < output_count(); ++i) {
      const Node& node = nodes_[output(i)];
      const Node& source = nodes_[node.args[0]];
      if (is_half(node.dtype) && is_copy(node) && source.kind == Node::Kind::kInput &&
          is_contiguous(spec_.columns[source.operand]))
        copies[i] = memory.load_contiguous(source, rows_[source.operand]);
    }
    for (int i = 0; i < output_count(); ++i) {
      if (spec_.columns[i] == Columns::kRepeated) continue;
      copies[i] ? memory.store(copies[i], rows_[i]) : write_output(i, memory);
    }
    State after;
    for (const Accumulator& accumulator : accumulators_) {
      const State own = accumulator.take(part_of(before, after.size(), accumulator),
                                         value_of(accumulator.terms(), kBlock), memory.active());
      after.insert(after.end(), own.begin(), own.end());
    }
    return after;
  }

  static State part_of(const State& state, size_t first, const Accumulator& accumulator) {
    return {state.begin() + first, state.begin() + first + accumulator.start().size()};
  }

  void write_output(int i, BlockMemory& memory) {
    const Node& node = nodes_[output(i)];
    const Known& known = known_[output(i)];
    if (is_summed(i)) return memory.add_to_sums(value_of(output(i), kBlock), rows_[i]);
    if (!node.is_reduction()) {
      const bool is_rounded = known.level != kBlock || known.rounded;
      const Value x = is_rounded ? value_of(output(i), kBlock) : known.exact;
      const bool is_quiet = gives_quiet_nans(uncast(node)) || holds_bfloat16(uncast(node));
      return memory.write(x, node.dtype, rows_[i], is_quiet, is_rounded);
    }
    const Value terms = value_of(node.args[0], kBlock);
    if (node.op == Op::pack) return memory.pack(terms, rows_[i]);
    const Value partials = memory.read({Node::Kind::kInput, node.dtype, i}, rows_[i]);
    memory.write(combine(b_, node.op, partials, terms), node.dtype, rows_[i]);
  }

  void end_row(const State& state, const Value& row, const Value& row_count) {
    const int together = spec_.rows_in_fold;
    const Value slot = b_.binary("and", row, int64(together - 1));
    size_t first = 0;
    for (const Accumulator& accumulator : accumulators_) {
      const State own = part_of(state, first, accumulator);
      accumulator.end_row(own, slot, rows_[accumulator.output()]);
      first += own.size();
    }
    if (together == 0) return;
    const Value is_last = b_.compare("eq", b_.binary("add", row, int64(1)), row_count);
    b_.when(b_.binary("or", is_last, b_.compare("eq", slot, int64(together - 1))), {}, [&] {
      for (const Accumulator& accumulator : accumulators_) {
        const int i = accumulator.output();
        const Value bytes =
            b_.binary("mul", b_.binary("sub", row, slot), int64(size_of(nodes_[output(i)].dtype)));
        accumulator.store_totals(b_.offset(starts_[i], bytes));
      }
      return State();
    });
  }

  const KernelSpec& spec_;
  const decltype(Program::nodes)& nodes_;
  Builder b_;
  std::vector<Known> known_;
  std::vector<Accumulator> accumulators_;
  std::vector<Value> starts_, rows_;  // the address of each operand, and of its current row
  Value succeeded_;
  bool has_blocks_ = false;
};

}  // namespace

std::string text_of(const KernelSpec& spec) { return KernelWriter(spec).write(); }

}  // namespace elemwise::cpu::jit
