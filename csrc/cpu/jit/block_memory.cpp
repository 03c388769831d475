#include "cpu/jit/block_memory.h"

#include "cpu/jit/arithmetic.h"
#include "ir/ceil_div.h"
#include "ir/iota.h"

namespace elemwise::cpu::jit {
namespace {

constexpr int kWord = 4;

Value int32(int value) { return constant(Type::kInt32, 0, value); }

// The lanes that the mask leaves out are those of `others`.
Value load_masked(Builder& b, const Value& from, const Value& mask, const Value& others) {
  return b.intrinsic("masked.load" + suffix_of(others.type, others.lanes) + ".p0", others,
                     {from, int32(1), mask, others});
}

}  // namespace

LaneOrder::LaneOrder(const KernelSpec& spec) {
  const int in_register = spec.kernels->generated.vector_bytes / sizeof(float);
  int gain = 0;  // in shuffles
  const Program& program = spec.program;
  for (const Node& node : program.nodes) {
    if (node.kind == Node::Kind::kInput && !node.is_iota &&
        is_contiguous(spec.columns[node.operand]))
      gain += node.dtype == DType::kBFloat16 ? 1 : -1;
  }
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    if (spec.columns[i] == Columns::kDense)
      gain += program.nodes[program.outputs[i]].dtype == DType::kBFloat16 ? 3 : -1;
  }
  if (gain > 0 && spec.lanes >= 2 * in_register) half_ = in_register;
}

int LaneOrder::column_of(int lane) const {
  if (half_ == 0) return lane;
  const int within = lane % (2 * half_);
  return lane - within + within % half_ * 2 + within / half_;
}

int LaneOrder::lane_of(int column) const {
  if (half_ == 0) return column;
  const int within = column % (2 * half_);
  return column - within + within % 2 * half_ + within / 2;
}

Value LaneOrder::from_columns(Builder& b, const Value& x) const {
  return half_ == 0 ? x : b.shuffle(x, x.lanes, [&](int lane) { return column_of(lane); });
}

Value LaneOrder::to_columns(Builder& b, const Value& x) const {
  return half_ == 0 ? x : b.shuffle(x, x.lanes, [&](int column) { return lane_of(column); });
}

Value position_at(Builder& b, const Value& address, DType dtype) {
  const Value bytes =
      b.binary("sub", b.cast("ptrtoint", address, Type::kInt64), int64(kIotaOrigin));
  return b.cast("trunc", b.binary("lshr", bytes, int64(__builtin_ctz(size_of(dtype)))),
                Type::kInt32);
}

BlockMemory::BlockMemory(Builder& builder, const KernelSpec& spec, Value first, Value count)
    : b_(builder), spec_(spec), order_(spec), first_(std::move(first)), count_(std::move(count)) {
  if (!count_) return;
  const auto columns = [&](int lane) { return order_.column_of(lane); };
  active_ = b_.compare("slt", integers(Type::kInt32, spec.lanes, columns),
                       b_.splat(b_.cast("trunc", count_, Type::kInt32), spec.lanes));
}

Value BlockMemory::address(const Value& row, int size, int columns_in_element) {
  const Value element = columns_in_element == 1 ? first_ : b_.binary("lshr", first_, int64(1));
  return b_.offset(row, b_.binary("mul", element, int64(size)));
}

// Gives the mask of the units of `unit` bytes that lie wholly within the first `bytes`.
Value BlockMemory::mask_of(int lanes, int unit, const Value& bytes) {
  const auto ends = [&](int lane) { return (lane + 1) * unit; };
  return b_.compare("sle", integers(Type::kInt32, lanes, ends),
                    b_.splat(b_.cast("trunc", bytes, Type::kInt32), lanes));
}

Value BlockMemory::bytes_of_tail(int size, int lanes) {
  const Value elements = lanes == spec_.lanes ? count_ : b_.binary("lshr", count_, int64(1));
  return b_.binary("mul", elements, int64(size));
}

// Gives an offset in the last word of a tail, or that of its last element if it ends before.
Value BlockMemory::in_last_word(const Value& bytes, int size, int offset) {
  const Value wanted = b_.binary("add", b_.binary("and", bytes, int64(-kWord)), int64(offset));
  const Value last = b_.binary("sub", bytes, int64(size));
  return b_.select(b_.compare("slt", wanted, last), wanted, last);
}

Value BlockMemory::load(Type type, int lanes, const Value& row) {
  return load_at(address(row, bits_of(type) / 8, spec_.lanes / lanes), type, lanes);
}

Value BlockMemory::load_contiguous(const Node& input, const Value& row) {
  const Type type = stored_type(input.dtype);
  const int lanes = spec_.lanes, size = size_of(input.dtype);
  if (spec_.columns[input.operand] == Columns::kDense) return load(type, lanes, row);
  const Value end = b_.offset(address(row, -size, 1), int64(size));
  const Value lowest = b_.offset(end, int64(-lanes * size));
  Value backwards;
  if (!count_) {
    backwards = b_.load(type, lanes, lowest);
  } else if (size >= spec_.kernels->generated.least_masked_size) {
    const Value is_wanted =
        b_.compare("slt", integers(Type::kInt32, lanes, [&](int lane) { return lanes - 1 - lane; }),
                   b_.splat(b_.cast("trunc", count_, Type::kInt32), lanes));
    backwards = load_masked(b_, lowest, is_wanted, constant(type, lanes, 0));
  } else {
    // The tail is loaded into the lowest lanes, and moved to the highest by way of the stack.
    const Value bytes = bytes_of_tail(size, lanes);
    const Value tail = load_at(b_.offset(end, b_.binary("sub", int64(0), bytes)), type, lanes);
    b_.store(constant(type, lanes, 0), b_.scratch());
    b_.store(tail, b_.offset(b_.scratch(), int64(lanes * size)));
    backwards = b_.load(type, lanes, b_.offset(b_.scratch(), bytes));
  }
  return b_.shuffle(backwards, lanes, [&](int lane) { return lanes - 1 - lane; });
}

// Where masks skip only whole words, the elements after the last one are moved singly.
Value BlockMemory::load_at(const Value& from, Type type, int lanes) {
  const int size = bits_of(type) / 8;
  if (!count_) return b_.load(type, lanes, from);
  const Value bytes = bytes_of_tail(size, lanes);
  const auto masked = [&](const Value& others) {
    return load_masked(b_, from, mask_of(others.lanes, bits_of(others.type) / 8, bytes), others);
  };
  if (size >= spec_.kernels->generated.least_masked_size) return masked(constant(type, lanes, 0));
  Value word = int32(0);
  for (int offset = 0; offset + size < kWord; offset += size) {
    const Value element = b_.load(type, 0, b_.offset(from, in_last_word(bytes, size, offset)));
    word = b_.binary("or", word,
                     b_.binary("shl", b_.cast("zext", element, word.type), int32(8 * offset)));
  }
  const Value words = masked(b_.splat(word, ceil_div(lanes * size, kWord)));
  return b_.shuffle(b_.bitcast(words, type), lanes, [](int lane) { return lane; });
}

void BlockMemory::store(const Value& x, const Value& row) {
  const int size = bits_of(x.type) / 8;
  const Value to = address(row, size, spec_.lanes / x.lanes);
  if (!count_) return store_in_order(x, to);
  const Value bytes = bytes_of_tail(size, x.lanes);
  const auto masked = [&](const Value& units) {
    b_.intrinsic("masked.store" + suffix_of(units.type, units.lanes) + ".p0", {},
                 {units, to, int32(1), mask_of(units.lanes, bits_of(units.type) / 8, bytes)});
  };
  if (size >= spec_.kernels->generated.least_masked_size) return masked(x);
  if (x.lanes * size >= kWord) masked(b_.bitcast(x, Type::kInt32));
  b_.store(x, b_.scratch());
  for (int offset = 0; offset + size < kWord; offset += size) {
    const Value at = in_last_word(bytes, size, offset);
    b_.store(b_.load(x.type, 0, b_.offset(b_.scratch(), at)), b_.offset(to, at));
  }
}

// Stores are slower out of the order of their addresses, which LLVM keeps only for volatile ones.
void BlockMemory::store_in_order(const Value& x, const Value& to) {
  const int size = bits_of(x.type) / 8;
  const int lanes = std::min(x.lanes, spec_.kernels->generated.vector_bytes / size);
  for (int first = 0; first < x.lanes; first += lanes) {
    const Value part = b_.shuffle(x, lanes, [&](int lane) { return first + lane; });
    b_.line("store volatile ", part, ", ", b_.offset(to, int64(first * size)), ", align 1");
  }
}

Value BlockMemory::read(const Node& input, const Value& row) {
  const int lanes = spec_.lanes;
  const DType dtype = input.dtype;
  const Columns columns = spec_.columns[input.operand];
  if (input.is_iota) {
    Value positions = integers(Type::kInt32, lanes, [&](int lane) {
      return order_.column_of(lane) % (columns == Columns::kParity ? 2 : lanes);
    });
    if (is_contiguous(columns)) {
      const int sign = columns == Columns::kReversed ? -1 : 1;
      const Value start = position_at(b_, address(row, sign * size_of(dtype), 1), dtype);
      positions = b_.binary(sign < 0 ? "sub" : "add", b_.splat(start, lanes), positions);
    }
    return convert(b_, positions, DType::kInt32, dtype);
  }
  if (columns == Columns::kDoubled) {
    const auto source = [&](int lane) { return order_.column_of(lane) / 2; };
    return from_stored(b_, b_.shuffle(load(stored_type(dtype), lanes / 2, row), lanes, source),
                       dtype);
  }
  const Value stored = load_contiguous(input, row);
  if (dtype == DType::kFloat16) return order_.from_columns(b_, from_stored(b_, stored, dtype));
  if (dtype != DType::kBFloat16 || !order_.is_interleaved())
    return from_stored(b_, order_.from_columns(b_, stored), dtype);
  const Value pairs = b_.bitcast(stored, Type::kInt32);
  const Value even = b_.binary("shl", pairs, constant(pairs.type, pairs.lanes, 16));
  const Value odd = b_.binary("and", pairs, constant(pairs.type, pairs.lanes, 0xffff0000));
  const auto source = [&](int lane) {
    return order_.column_of(lane) % 2 * pairs.lanes + order_.column_of(lane) / 2;
  };
  return b_.bitcast(b_.shuffle(even, odd, lanes, source), Type::kFloat);
}

void BlockMemory::write(const Value& x, DType dtype, const Value& row, bool is_quiet,
                        bool is_rounded) {
  if (size_of(dtype) == 1) return store(order_.to_columns(b_, to_stored(b_, x, dtype)), row);
  if (dtype == DType::kBFloat16 && is_quiet && is_rounded && !order_.is_interleaved()) {
    const Value high =
        b_.binary("lshr", b_.bitcast(x, Type::kInt32), constant(Type::kInt32, x.lanes, 16));
    return store(b_.cast("trunc", high, Type::kInt16), row);
  }
  if (dtype != DType::kBFloat16 || !order_.is_interleaved())
    return store(to_stored(b_, order_.to_columns(b_, x), dtype), row);
  const Value quiet =
      is_quiet ? x : b_.select(b_.compare("ord", x, x), x, constant(x.type, x.lanes, 0x7fc00000));
  const Value bits = b_.bitcast(quiet, Type::kInt32);
  const int pairs = x.lanes / 2;
  const auto taken = [&](int parity) {
    return b_.shuffle(bits, pairs, [&](int i) { return order_.lane_of(2 * i + parity); });
  };
  // Seeing this mask, LLVM would blend 16-bit lanes, which is faster only in AVX2.
  const Value low_half = spec_.is_for_avx2() ? Value() : b_.opaque(0xffff, pairs);
  // This takes the low half of each lane of one vector, and the high half of another's.
  const auto joined = [&](const Value& low, const Value& high) {
    if (!low_half) {
      return b_.shuffle(b_.bitcast(low, Type::kInt16), b_.bitcast(high, Type::kInt16), x.lanes,
                        [&](int lane) { return lane + lane % 2 * x.lanes; });
    }
    const Value differing = b_.binary("and", b_.binary("xor", low, high), low_half);
    return b_.bitcast(b_.binary("xor", differing, high), Type::kInt16);
  };
  const Value even = taken(0), odd = taken(1), sixteen = constant(Type::kInt32, pairs, 16);
  const Value high = joined(b_.binary("lshr", even, sixteen), odd);
  if (is_rounded) return store(high, row);
  store(bfloat16_of_halves(b_, high, joined(even, b_.binary("shl", odd, sixteen))), row);
}

void BlockMemory::add_to_sums(const Value& terms, const Value& row) {
  const Value wide = b_.cast("fpext", order_.to_columns(b_, terms), Type::kDouble);
  store(b_.binary("fadd", load(Type::kDouble, spec_.lanes, row), wide), row);
}

void BlockMemory::pack(const Value& bytes, const Value& row) {
  const Value pairs = b_.bitcast(order_.to_columns(b_, bytes), Type::kInt16);
  const auto number = [&](int value) { return constant(pairs.type, pairs.lanes, value); };
  const Value nibbles = b_.binary("and", pairs, number(0x0f0f));
  const Value packed = b_.binary("or", nibbles, b_.binary("lshr", nibbles, number(4)));
  store(b_.cast("trunc", packed, Type::kInt8), row);
}

void BlockMemory::prefetch(KernelSpec::Prefetch stream, const Value& row) {
  const Value first = address(row, stream.step, 1);
  for (int line = 0; line < spec_.lanes * std::abs(stream.step); line += 64) {
    b_.intrinsic("prefetch.p0", {},
                 {b_.offset(first, int64(line)), int32(stream.is_written),
                  int32(stream.is_distant ? 2 : 3), int32(1)});
  }
}

}  // namespace elemwise::cpu::jit
