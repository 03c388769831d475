// Writes the text of a function in LLVM's intermediate representation.
#pragma once

#include <set>
#include <string>
#include <string_view>
#include <vector>

#include "ir/dtype.h"

namespace elemwise::cpu::jit {

enum class Type : uint8_t {
  kMask,
  kInt8,
  kInt16,
  kInt32,
  kInt64,
  kHalf,
  kFloat,
  kDouble,
  kPointer
};

constexpr int bits_of(Type type) {
  constexpr int kBits[] = {1, 8, 16, 32, 64, 16, 32, 64, 64};
  return kBits[int(type)];
}

constexpr bool is_float(Type type) { return type >= Type::kHalf && type <= Type::kDouble; }

constexpr Type integer_type(int bytes) { return Type(int(Type::kInt8) + __builtin_ctz(bytes)); }

// Gives the type of an element in memory. Bools and the halves are integers there.
constexpr Type stored_type(DType dtype) {
  return dtype == DType::kFloat32   ? Type::kFloat
         : dtype == DType::kFloat64 ? Type::kDouble
                                    : integer_type(size_of(dtype));
}

struct Value {
  std::string name;
  Type type{};
  int lanes = 0;  // 0 for a scalar

  explicit operator bool() const { return !name.empty(); }
};

std::string type_name(Type type, int lanes);
// Gives the part of an intrinsic's name that stands for the type of a vector.
std::string suffix_of(Type type, int lanes);

// Gives the constant that has these bits in each lane.
Value constant(Type type, int lanes, uint64_t bits);
inline Value int64(int64_t value) { return constant(Type::kInt64, 0, value); }

// Gives the vector that has the integer `of_lane(i)` in lane i.
template <class Function>
Value integers(Type type, int lanes, Function of_lane) {
  const std::string element = type_name(type, 0) + " ";
  std::string text;
  for (int i = 0; i < lanes; ++i) text += (i ? ", " : "<") + element + std::to_string(of_lane(i));
  return {text + ">", type, lanes};
}

// The values that pass from one turn of a loop to the next, or out of a branch.
using State = std::vector<Value>;

class Builder {
 public:
  // Appends a line. A Value among the pieces is written with its type.
  template <class... Pieces>
  void line(const Pieces&... pieces) {
    (append(pieces), ...);
    body_ += '\n';
  }

  // Gives a name for a value that a later call of `define` makes.
  Value declare(Type type, int lanes) { return {"%v" + std::to_string(count_++), type, lanes}; }

  template <class... Pieces>
  Value define(const Value& value, const Pieces&... pieces) {
    line(value.name, " = ", pieces...);
    return value;
  }

  template <class... Pieces>
  Value emit(Type type, int lanes, const Pieces&... pieces) {
    return define(declare(type, lanes), pieces...);
  }

  Value binary(std::string_view op, const Value& a, const Value& b);
  Value compare(std::string_view predicate, const Value& a, const Value& b);
  Value select(const Value& mask, const Value& if_true, const Value& if_false);
  // Converts each lane with one of LLVM's casts.
  Value cast(std::string_view op, const Value& x, Type to);
  // Takes the same bytes for lanes of another type, which may be of another width.
  Value bitcast(const Value& x, Type to);
  Value splat(const Value& scalar, int lanes);
  // Gives an int32 in each lane, whose value the optimizer cannot see.
  Value opaque(uint32_t bits, int lanes);
  Value any(const Value& mask);

  // Lane i of the result is lane `source(i)` of `a` followed by `b`.
  template <class Function>
  Value shuffle(const Value& a, const Value& b, int lanes, Function source) {
    return emit(a.type, lanes, "shufflevector ", a, ", ", b, ", ",
                integers(Type::kInt32, lanes, source));
  }
  template <class Function>
  Value shuffle(const Value& x, int lanes, Function source) {
    return shuffle(x, {"poison", x.type, x.lanes}, lanes, source);
  }

  Value offset(const Value& pointer, const Value& bytes);
  Value load(Type type, int lanes, const Value& pointer);
  void store(const Value& x, const Value& pointer);
  // Gives memory on the stack.
  Value allocate(int bytes);
  // Gives memory on the stack for a short use. It has room for four blocks of any dtype.
  Value scratch();

  // Calls an intrinsic whose result has the type of `like`, or that has none if `like` is empty.
  Value intrinsic(const std::string& name, const Value& like, std::initializer_list<Value> args);
  // Calls a function of this library.
  template <class... Parameters>
  void call(void (*function)(Parameters...), std::initializer_list<Value> args) {
    call_at(reinterpret_cast<uintptr_t>(function), args);
  }

  // Runs `body` at least once, and passes the state that it gives to its next turn.
  template <class Body>
  State loop(const Value& first, const Value& end, int step, const State& before, Body body) {
    const std::string from = label_, head = new_label(), latch = new_label(), after = new_label();
    jump(head);
    begin(head);
    State next, current;
    const auto carry = [&](const Value& initial) {
      next.push_back(declare(initial.type, initial.lanes));
      return emit(initial.type, initial.lanes, "phi ", type_name(initial.type, initial.lanes), " [",
                  initial.name, ", %", from, "], [", next.back().name, ", %", latch, "]");
    };
    for (const Value& initial : before) current.push_back(carry(initial));
    const Value index = carry(first);
    const State given = body(index, current);
    jump(latch);
    begin(latch);
    for (size_t i = 0; i < given.size(); ++i)
      define(next[i], "bitcast ", given[i], " to ", type_name(given[i].type, given[i].lanes));
    define(next.back(), "add nuw nsw ", index, ", ", int64(step).name);
    branch(compare("slt", next.back(), end), head, after);
    begin(after);
    return given;
  }

  // Runs `body` if the condition holds, and otherwise leaves the state as it is.
  template <class Body>
  State when(const Value& condition, const State& before, Body body, bool is_rare = false) {
    const std::string from = label_, taken = new_label(), after = new_label();
    branch(condition, taken, after, is_rare);
    begin(taken);
    State state = body();
    const std::string last = label_;
    jump(after);
    begin(after);
    for (size_t i = 0; i < state.size(); ++i) {
      const Value x = state[i];
      state[i] = emit(x.type, x.lanes, "phi ", type_name(x.type, x.lanes), " [", before[i].name,
                      ", %", from, "], [", x.name, ", %", last, "]");
    }
    return state;
  }

  // Gives a module with one function, whose body is all that has been written.
  std::string module(std::string_view header, std::string_view attributes) const;

 private:
  std::string new_label() { return "b" + std::to_string(count_++); }
  void begin(const std::string& label);
  void jump(const std::string& to) { line("br label %", to); }
  void branch(const Value& condition, const std::string& if_true, const std::string& if_false,
              bool is_rare = false);

  void append(std::string_view text) { body_ += text; }
  void append(const Value& x) { ((body_ += type_name(x.type, x.lanes)) += ' ') += x.name; }
  void call_at(uintptr_t address, std::initializer_list<Value> args);

  std::string entry_, body_, label_ = "entry";
  std::set<std::string> declarations_;
  Value scratch_;
  int count_ = 0;
};

}  // namespace elemwise::cpu::jit
