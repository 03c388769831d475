#include "cpu/jit/builder.h"

namespace elemwise::cpu::jit {
namespace {

std::string listed(std::initializer_list<Value> args, bool with_names) {
  std::string text;
  for (const Value& x : args) {
    text += (text.empty() ? "" : ", ") + type_name(x.type, x.lanes);
    if (with_names) text += " " + x.name;
  }
  return "(" + text + ")";
}

}  // namespace

std::string type_name(Type type, int lanes) {
  constexpr const char* kNames[] = {"i1",   "i8",    "i16",    "i32", "i64",
                                    "half", "float", "double", "ptr"};
  const char* const name = kNames[int(type)];
  return lanes == 0 ? name : "<" + std::to_string(lanes) + " x " + name + ">";
}

std::string suffix_of(Type type, int lanes) {
  return ".v" + std::to_string(lanes) + (is_float(type) ? "f" : "i") +
         std::to_string(bits_of(type));
}

Value constant(Type type, int lanes, uint64_t bits) {
  if (bits == 0) return {"zeroinitializer", type, lanes};
  const int width = bits_of(type);
  std::string text = std::to_string(width == 64 ? bits : bits & ((uint64_t{1} << width) - 1));
  if (is_float(type))
    text = "bitcast (i" + std::to_string(width) + " " + text + " to " + type_name(type, 0) + ")";
  if (lanes == 0) return {text, type, 0};
  // LLVM has a shorter form only from version 18 on.
  const std::string one = type_name(type, 1);
  return {"shufflevector (" + one + " <" + type_name(type, 0) + " " + text + ">, " + one +
              " poison, " + type_name(Type::kInt32, lanes) + " zeroinitializer)",
          type, lanes};
}

Value Builder::binary(std::string_view op, const Value& a, const Value& b) {
  return emit(a.type, a.lanes, op, " ", a, ", ", b.name);
}

Value Builder::compare(std::string_view predicate, const Value& a, const Value& b) {
  return emit(Type::kMask, a.lanes, is_float(a.type) ? "fcmp " : "icmp ", predicate, " ", a, ", ",
              b.name);
}

Value Builder::select(const Value& mask, const Value& if_true, const Value& if_false) {
  return emit(if_true.type, if_true.lanes, "select ", mask, ", ", if_true, ", ", if_false);
}

Value Builder::cast(std::string_view op, const Value& x, Type to) {
  return x.type == to ? x : emit(to, x.lanes, op, " ", x, " to ", type_name(to, x.lanes));
}

Value Builder::bitcast(const Value& x, Type to) {
  if (x.type == to) return x;
  const int lanes = x.lanes * bits_of(x.type) / bits_of(to);
  return emit(to, lanes, "bitcast ", x, " to ", type_name(to, lanes));
}

Value Builder::splat(const Value& scalar, int lanes) {
  const Value first = emit(scalar.type, lanes, "insertelement ",
                           Value{"poison", scalar.type, lanes}, ", ", scalar, ", i32 0");
  return shuffle(first, lanes, [](int) { return 0; });
}

Value Builder::opaque(uint32_t bits, int lanes) {
  entry_.swap(body_);
  const Value all = splat(
      emit(Type::kInt32, 0, R"(call i32 asm "", "=r,0"()", constant(Type::kInt32, 0, bits), ")"),
      lanes);
  entry_.swap(body_);
  return all;
}

Value Builder::any(const Value& mask) {
  return intrinsic("vector.reduce.or" + suffix_of(Type::kMask, mask.lanes), {"any", Type::kMask},
                   {mask});
}

Value Builder::offset(const Value& pointer, const Value& bytes) {
  return emit(Type::kPointer, 0, "getelementptr i8, ", pointer, ", ", bytes);
}

Value Builder::load(Type type, int lanes, const Value& pointer) {
  return emit(type, lanes, "load ", type_name(type, lanes), ", ", pointer, ", align 1");
}

void Builder::store(const Value& x, const Value& pointer) {
  line("store ", x, ", ", pointer, ", align 1");
}

Value Builder::allocate(int bytes) {
  const Value memory = declare(Type::kPointer, 0);
  entry_ += memory.name + " = alloca [" + std::to_string(bytes) + " x i8], align 64\n";
  return memory;
}

Value Builder::scratch() { return scratch_ ? scratch_ : scratch_ = allocate(4 * 32 * 8); }

Value Builder::intrinsic(const std::string& name, const Value& like,
                         std::initializer_list<Value> args) {
  const std::string callee = (like ? type_name(like.type, like.lanes) : "void") + " @llvm." + name;
  declarations_.insert("declare " + callee + listed(args, false) + "\n");
  if (like) return emit(like.type, like.lanes, "call ", callee, listed(args, true));
  line("call ", callee, listed(args, true));
  return {};
}

void Builder::call_at(uintptr_t address, std::initializer_list<Value> args) {
  line("call void inttoptr (", int64(address), " to ptr)", listed(args, true));
}

void Builder::begin(const std::string& label) { line(label_ = label, ":"); }

void Builder::branch(const Value& condition, const std::string& if_true,
                     const std::string& if_false, bool is_rare) {
  line("br ", condition, ", label %", if_true, ", label %", if_false, is_rare ? ", !prof !0" : "");
}

std::string Builder::module(std::string_view header, std::string_view attributes) const {
  std::string text;
  for (const std::string& declaration : declarations_) text += declaration;
  text.append("define ")
      .append(header)
      .append(" nounwind ")
      .append(attributes)
      .append(" {\nentry:\n");
  return text + entry_ + body_ + "}\n!0 = !{!\"branch_weights\", i32 1, i32 10000}\n";
}

}  // namespace elemwise::cpu::jit
