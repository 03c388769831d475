// A vector type for the formulas of csrc/math that writes down each primitive as an instruction.
//
// A formula is run once, with `any` giving false. That records its common path, together with the
// lanes for which that path does not hold.
#pragma once

#include <type_traits>
#include <vector>

#include "cpu/jit/builder.h"

#define ELEMWISE_TARGET recorded
#include "math/lanes.h"

namespace elemwise::recorded {

using cpu::jit::Type;
using cpu::jit::Value;

// Holds the values of one run of a formula. All its vectors have the same number of bytes.
struct Recording {
  Recording(cpu::jit::Builder& builder, int bytes) : builder(builder), bytes(bytes) {
    current = this;
  }
  Recording(const Recording&) = delete;
  ~Recording() { current = nullptr; }

  int add(Value value) {
    values.push_back(std::move(value));
    return int(values.size()) - 1;
  }

  static inline thread_local Recording* current = nullptr;
  cpu::jit::Builder& builder;
  const int bytes;
  std::vector<Value> values{1};  // the first stands for zero, of any type
  Value rare;
};

inline cpu::jit::Builder& builder() { return Recording::current->builder; }

struct Mask {
  int id;

  static Mask of(Value value) { return {Recording::current->add(std::move(value))}; }
  Value value() const { return Recording::current->values[id]; }

  friend Mask operator&(Mask a, Mask b) { return a.with("and", b.value()); }
  friend Mask operator|(Mask a, Mask b) { return a.with("or", b.value()); }
  friend Mask operator^(Mask a, Mask b) { return a.with("xor", b.value()); }
  Mask operator!() const { return with("xor", cpu::jit::constant(Type::kMask, value().lanes, 1)); }

  Mask with(const char* op, const Value& b) const { return of(builder().binary(op, value(), b)); }
};

// It names a value of the recording, whose bits are cast when they are used. So `bit_cast` can copy
// it like any other vector. The alignment makes kLanes more than 1.
template <class T>
struct alignas(16) Vector {
  static constexpr bool kIsReal = std::is_floating_point_v<T>, kHasSign = std::is_signed_v<T>;
  static constexpr Type kType = !kIsReal         ? cpu::jit::integer_type(sizeof(T))
                                : sizeof(T) == 4 ? Type::kFloat
                                                 : Type::kDouble;
  int id;

  Vector() = default;
  template <class Number, class = std::enable_if_t<std::is_arithmetic_v<Number>>>
  Vector(Number number) {
    const auto bits = bit_cast<Unsigned<T>>(T(number));
    id = bits == 0 ? 0 : Recording::current->add(cpu::jit::constant(kType, lanes(), bits));
  }
  template <class Other>
  explicit Vector(Vector<Other> other) : id(other.id) {}

  static int lanes() { return Recording::current->bytes / sizeof(T); }
  static Vector of(Value value) {
    Vector vector;
    vector.id = Recording::current->add(std::move(value));
    return vector;
  }
  Value value() const {
    if (id == 0) return cpu::jit::constant(kType, lanes(), 0);
    return builder().bitcast(Recording::current->values[id], kType);
  }

  friend Vector operator+(Vector a, Vector b) { return a.with(kIsReal ? "fadd" : "add", b); }
  // `splat` subtracts zero.
  friend Vector operator-(Vector a, Vector b) {
    return b.id == 0 ? a : a.with(kIsReal ? "fsub" : "sub", b);
  }
  friend Vector operator*(Vector a, Vector b) { return a.with(kIsReal ? "fmul" : "mul", b); }
  friend Vector operator/(Vector a, Vector b) { return a.with("fdiv", b); }
  friend Vector operator&(Vector a, Vector b) { return a.with("and", b); }
  friend Vector operator|(Vector a, Vector b) { return a.with("or", b); }
  friend Vector operator^(Vector a, Vector b) { return a.with("xor", b); }
  template <class Count>
  Vector operator<<(Count count) const {
    return with("shl", Vector(count));
  }
  template <class Count>
  Vector operator>>(Count count) const {
    return with(kHasSign ? "ashr" : "lshr", Vector(count));
  }
  Vector operator~() const { return *this ^ Vector(-1); }
  Vector operator-() const {
    return kIsReal ? of(builder().emit(kType, lanes(), "fneg ", value())) : Vector{} - *this;
  }
  void operator+=(Vector b) { *this = *this + b; }
  void operator-=(Vector b) { *this = *this - b; }
  void operator|=(Vector b) { *this = *this | b; }
  void operator>>=(int count) { *this = *this >> count; }

  friend Mask operator<(Vector a, Vector b) { return a.ordered("lt", b); }
  friend Mask operator<=(Vector a, Vector b) { return a.ordered("le", b); }
  friend Mask operator>(Vector a, Vector b) { return a.ordered("gt", b); }
  friend Mask operator>=(Vector a, Vector b) { return a.ordered("ge", b); }
  friend Mask operator==(Vector a, Vector b) { return a.compared(kIsReal ? "oeq" : "eq", b); }
  friend Mask operator!=(Vector a, Vector b) { return a.compared(kIsReal ? "une" : "ne", b); }

  Vector with(const char* op, Vector b) const {
    return of(builder().binary(op, value(), b.value()));
  }
  Mask compared(const std::string& predicate, Vector b) const {
    return Mask::of(builder().compare(predicate, value(), b.value()));
  }
  Mask ordered(const char* relation, Vector b) const {
    return compared(std::string(kIsReal ? "o" : kHasSign ? "s" : "u") + relation, b);
  }
  template <class... Others>
  Vector called(const char* intrinsic, Others... others) const {
    const Value x = value();
    return of(
        builder().intrinsic(intrinsic + suffix_of(kType, x.lanes), x, {x, others.value()...}));
  }
};

template <class T>
struct LaneTraits<Vector<T>, void> {
  using Lane = T;
  template <class Other>
  using With = Vector<Other>;
};

template <class T>
Vector<T> select(Mask mask, Vector<T> if_true, Vector<T> if_false) {
  return Vector<T>::of(builder().select(mask.value(), if_true.value(), if_false.value()));
}

template <class T>
Vector<T> fma(Vector<T> a, Vector<T> b, Vector<T> c) {
  return a.called("fma", b, c);
}
template <class T>
Vector<T> sqrt(Vector<T> x) {
  return x.called("sqrt");
}
template <class T>
Vector<T> floor(Vector<T> x) {
  return x.called("floor");
}
template <class T>
Vector<T> ceil(Vector<T> x) {
  return x.called("ceil");
}
template <class T>
Vector<T> round_even(Vector<T> x) {
  return x.called("roundeven");
}

inline bool any(Mask mask) {
  Value& rare = Recording::current->rare;
  rare = rare ? builder().binary("or", rare, mask.value()) : mask.value();
  return false;
}

// Only rare paths call this, and they are never run.
template <class T, class Function, class... Args>
Vector<T> patch_lanes(Vector<T> result, Mask, Function, Args...) {
  return result;
}

}  // namespace elemwise::recorded
