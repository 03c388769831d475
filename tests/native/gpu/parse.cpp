#include "parse.h"

#include <cstring>
#include <map>
#include <optional>

#include "arithmetic.h"

namespace gpu {
namespace {

using Text = std::string_view;

class Tokens {
 public:
  explicit Tokens(Text text) : rest_(text) { skip_blanks(); }

  // A word, with its dots, or one character.
  Text peek() const {
    size_t length = 0;
    while (length < rest_.size() && (isalnum(rest_[length]) || std::strchr("_$%.", rest_[length])))
      ++length;
    return rest_.substr(0, std::max<size_t>(length, 1));
  }

  Text next() {
    if (rest_.empty()) throw Fault("the PTX ends too soon");
    const Text token = peek();
    rest_.remove_prefix(token.size());
    skip_blanks();
    return token;
  }

  bool accept(Text token) { return peek() == token && !next().empty(); }
  void expect(Text token) {
    if (!accept(token)) throw Fault("expected " + std::string(token));
  }
  void skip_past(Text token) {
    while (next() != token) continue;
  }
  Text statement() const { return rest_.substr(0, rest_.find(';')); }

  uint64_t number() {
    const bool is_negative = accept("-");
    const std::string digits(next());
    if (!isdigit(digits[0])) throw Fault("expected a number");
    const bool is_float = digits.size() > 2 && std::strchr("fFdD", digits[1]);
    const uint64_t value = std::stoull(digits.substr(is_float ? 2 : 0), nullptr, is_float ? 16 : 0);
    return is_negative ? -value : value;
  }

 private:
  void skip_blanks() {
    while (!rest_.empty() && (isspace(rest_[0]) || rest_.substr(0, 2) == "//"))
      rest_.remove_prefix(isspace(rest_[0]) ? 1 : std::min(rest_.find('\n'), rest_.size()));
  }

  Text rest_;
};

// Of a type such as u32, or 0.
int bytes_of(Text type) {
  for (int bytes : {1, 2, 4, 8}) {
    if (type.size() > 1 && std::strchr("busf", type[0]) &&
        type.substr(1) == std::to_string(8 * bytes)) {
      return bytes;
    }
  }
  return 0;
}

// The part of `.align 8 .b8 name[16]` or `.u64 .ptr .align 1 name` that follows the space.
struct Declaration {
  Text name;
  size_t element = 0, alignment = 0, count = 1;

  explicit Declaration(Tokens& tokens) {
    while ((name = tokens.next())[0] == '.') {
      if (name != ".align") {
        element = std::max<size_t>(element, bytes_of(name.substr(1)));
      } else if (const size_t stated = tokens.number(); element == 0) {
        alignment = stated;  // after the type, it is that of what a pointer points to
      }
    }
    if (element == 0) throw Fault("a variable of an unknown type");
    alignment = std::max(alignment, element);
    if (!tokens.accept("[")) return;
    count = tokens.peek() == "]" ? 0 : tokens.number();
    tokens.expect("]");
  }

  // Appends the variable to a space that has `used` bytes so far.
  size_t place(size_t& used) const {
    const size_t offset = (used + alignment - 1) / alignment * alignment;
    used = offset + element * count;
    return offset;
  }
};

struct Variable {
  Space space;
  uint64_t address;  // within that space
};

// The names of one function. A callee is read in at each call, so no stack is needed.
struct Scope {
  std::map<Text, Variable> variables;
  std::vector<std::map<std::string, int, std::less<>>> registers{1};  // of each open brace
  std::map<Text, size_t> labels;
  std::vector<std::pair<size_t, Text>> branches;
};

constexpr Text kEnd = "the end";
constexpr int kUnused = -1;  // most declared registers are, and get no room

class Reader {
 public:
  explicit Reader(Text module) : module_(module) {}

  Kernel read(const std::string& name, Tokens tokens) {
    kernel_.name = name;
    Scope scope;
    for (tokens.expect("("); !tokens.accept(")"); tokens.accept(",")) {
      tokens.expect(".param");
      const Declaration parameter(tokens);
      const size_t offset = parameter.place(kernel_.parameter_bytes);
      kernel_.parameters.emplace_back(offset, kernel_.parameter_bytes - offset);
      scope.variables[parameter.name] = {Space::kParam, offset};
    }
    for (Text directive; (directive = tokens.next()) != "{";) {
      if (directive == ".maxntid") kernel_.most_threads = tokens.number();
    }
    read_body(tokens, scope);
    kernel_.code.emplace_back().kind = Instruction::kExit;
    // Dynamic shared memory follows the static kind, whose size is known only now.
    kernel_.static_shared_bytes = (kernel_.static_shared_bytes + 15) / 16 * 16;
    for (auto& [number, value] : kernel_.literals) {
      if (value == kDynamicShared) value = kernel_.static_shared_bytes;
    }
    return std::move(kernel_);
  }

 private:
  static constexpr uint64_t kDynamicShared = window_of(Space::kShared) + 0xd15a'7ed0'0000;

  void read_body(Tokens& tokens, Scope& scope) {
    while (!scope.registers.empty()) {
      if (tokens.accept("{")) {
        scope.registers.emplace_back();
      } else if (tokens.accept("}")) {
        scope.registers.pop_back();
      } else if (Tokens after = tokens; after.next(), after.accept(":")) {
        scope.labels[tokens.next()] = kernel_.code.size();
        tokens.next();
      } else {
        const Text statement = tokens.statement();
        try {
          read_statement(tokens, scope);
        } catch (const Fault& fault) {
          throw Fault("unknown instruction `" + std::string(statement) + "`: " + fault.what());
        }
      }
    }
    scope.labels[kEnd] = kernel_.code.size();
    for (const auto& [at, label] : scope.branches) kernel_.code[at].target = scope.labels.at(label);
  }

  void read_statement(Tokens& tokens, Scope& scope) {
    if (tokens.accept(".pragma") || tokens.accept("prefetch.global.L2"))
      return tokens.skip_past(";");
    if (tokens.accept(".reg")) {
      read_registers(tokens, scope);
    } else if (tokens.accept(".shared")) {
      const Declaration variable(tokens);
      scope.variables[variable.name] = {Space::kShared,
                                        variable.place(kernel_.static_shared_bytes)};
    } else if (tokens.accept(".local") || tokens.accept(".param")) {
      const Declaration variable(tokens);
      scope.variables[variable.name] = {Space::kLocal, variable.place(kernel_.local_bytes)};
    } else if (tokens.accept("call.uni") || tokens.accept("call")) {
      read_call(tokens, scope);
    } else {
      kernel_.code.push_back(read_instruction(tokens, scope));
    }
    tokens.expect(";");
  }

  // `%r<3>` declares %r0, %r1 and %r2.
  void read_registers(Tokens& tokens, Scope& scope) {
    tokens.next();  // the type: each has 64 bits here
    do {
      const std::string name(tokens.next());
      if (!tokens.accept("<")) {
        scope.registers.back()[name] = kUnused;
        continue;
      }
      for (uint64_t i = 0, count = tokens.number(); i < count; ++i)
        scope.registers.back()[name + std::to_string(i)] = kUnused;
      tokens.expect(">");
    } while (tokens.accept(","));
  }

  void read_call(Tokens& tokens, Scope& scope) {
    std::vector<Variable> arguments;  // the result first
    const auto read_list = [&] {
      if (!tokens.accept("(")) return;
      for (; !tokens.accept(")"); tokens.accept(","))
        arguments.push_back(scope.variables.at(tokens.next()));
      tokens.accept(",");
    };
    read_list();
    const Text name = tokens.next();
    tokens.accept(",");
    read_list();
    if (name == "__assertfail") {
      Instruction& failure = kernel_.code.emplace_back();
      failure.kind = Instruction::kAssert;
      failure.text = name;
      return;
    }

    for (size_t at = 0; (at = module_.find(".func", at)) != Text::npos; ++at) {
      Tokens callee(module_.substr(at));
      Scope inner;
      bool has_name = false;
      for (Text token; (token = callee.next()) != ";" && token != "{";) {
        has_name |= token == name;
        if (token != ".param") continue;
        const size_t position = inner.variables.size();
        inner.variables[Declaration(callee).name] =
            position < arguments.size() ? arguments[position] : Variable{};
        if (callee.accept(")") && has_name && callee.accept("{")) return read_body(callee, inner);
      }
    }
    throw Fault("the module does not define the function");
  }

  Instruction read_instruction(Tokens& tokens, Scope& scope) {
    Instruction result;
    result.text = tokens.statement();
    if (tokens.accept("@")) {
      result.is_guard_negated = tokens.accept("!");
      result.guard = operand(tokens, scope);
    }
    std::string opcode(tokens.next());
    if (opcode == "ret" || opcode == "bra" || opcode == "bra.uni") {
      result.kind = Instruction::kBranch;
      scope.branches.emplace_back(kernel_.code.size(), opcode == "ret" ? kEnd : tokens.next());
    } else if (opcode == "bar.sync") {
      result.kind = Instruction::kBarrier;
      tokens.expect("0");
    } else if (opcode == "bar.warp.sync") {
      result.kind = Instruction::kWarpBarrier;
      result.operands = {operand(tokens, scope)};
    } else if (const auto mode = shuffle_of(opcode)) {
      result.kind = Instruction::kShuffle;
      result.shuffle = *mode;
      result.operands = {operand(tokens, scope)};
      result.operands.push_back(tokens.accept("|") ? operand(tokens, scope)
                                                   : kernel_.register_count++);
      for (int i = 0; i < 4; ++i) tokens.expect(","), append_operands(tokens, scope, result);
    } else if (opcode.rfind("ld.", 0) == 0 || opcode.rfind("st.", 0) == 0 ||
               is_atomic_sum(opcode)) {
      read_access(opcode, tokens, scope, result);
    } else {
      do {
        // Braces make mov pack or unpack.
        const bool is_first = result.operands.empty();
        if (const size_t count = append_operands(tokens, scope, result); count > 1)
          opcode += (is_first ? " to " : " from ") + std::to_string(count);
      } while (tokens.accept(","));
      result.compute = find_arithmetic(opcode, result.operands.size());
      if (result.compute == nullptr) throw Fault("no such opcode, with these operands");
    }
    return result;
  }

  static bool is_atomic_sum(const std::string& opcode) {
    return opcode == "red.global.add.f32" || opcode == "red.global.add.v4.f32" ||
           opcode == "red.global.add.f64";
  }

  static std::optional<Shuffle> shuffle_of(const std::string& opcode) {
    const char* const modes[] = {"up", "down", "bfly", "idx"};
    for (int i = 0; i < 4; ++i) {
      if (opcode == "shfl.sync." + std::string(modes[i]) + ".b32") return Shuffle(i);
    }
    return {};
  }

  void read_access(Text opcode, Tokens& tokens, Scope& scope, Instruction& result) {
    static const std::map<Text, Space> kSpaces = {{"global", Space::kGlobal},
                                                  {"shared", Space::kShared},
                                                  {"local", Space::kLocal},
                                                  {"param", Space::kParam},
                                                  {"const", Space::kConst}};
    result.kind = opcode[0] == 'l'   ? Instruction::kLoad
                  : opcode[0] == 's' ? Instruction::kStore
                                     : Instruction::kAdd;
    result.space = Space::kGeneric;
    for (size_t dot; (dot = opcode.find('.')) != Text::npos;) {
      opcode.remove_prefix(dot + 1);
      const Text part = opcode.substr(0, opcode.find('.'));
      if (kSpaces.count(part)) {
        result.space = kSpaces.at(part);
      } else if (bytes_of(part) != 0) {
        result.element_bytes = bytes_of(part);
        result.is_signed = part[0] == 's';
      } else if (part != "v2" && part != "v4" && part != "nc" && part != "volatile" &&
                 part != "add") {
        throw Fault("no such modifier");
      }
    }
    if (result.kind == Instruction::kLoad)
      append_operands(tokens, scope, result), tokens.expect(",");
    tokens.expect("[");
    // The parameters of a call live in local memory.
    if (const auto named = scope.variables.find(tokens.peek()); named != scope.variables.end())
      result.space = named->second.space;
    result.base = operand(tokens, scope);
    if (tokens.accept("+")) result.offset = tokens.number();
    tokens.expect("]");
    if (result.kind != Instruction::kLoad)
      tokens.expect(","), append_operands(tokens, scope, result);
  }

  size_t append_operands(Tokens& tokens, Scope& scope, Instruction& instruction) {
    const bool is_list = tokens.accept("{");
    size_t count = 0;
    do {
      instruction.operands.push_back(operand(tokens, scope));
      ++count;
    } while (is_list && tokens.accept(","));
    if (is_list) tokens.expect("}");
    return count;
  }

  int operand(Tokens& tokens, Scope& scope) {
    static const std::map<Text, int> kSpecial = {{"%tid.x", kThreadIndex},
                                                 {"%laneid", kLaneIndex},
                                                 {"%ctaid.x", kBlockIndex},
                                                 {"%ntid.x", kBlockSize},
                                                 {"%nctaid.x", kGridSize}};
    if (isdigit(tokens.peek()[0]) || tokens.peek() == "-") return literal(tokens.number());
    const Text name = tokens.next();
    if (kSpecial.count(name)) return kSpecial.at(name);
    if (name == "_") return kernel_.register_count++;
    for (auto names = scope.registers.rbegin(); names != scope.registers.rend(); ++names) {
      if (const auto found = names->find(name); found != names->end())
        return found->second == kUnused ? found->second = kernel_.register_count++ : found->second;
    }
    if (!scope.variables.count(name)) scope.variables[name] = find_in_module(name);
    return literal(scope.variables[name].address);
  }

  int literal(uint64_t value) {
    const auto [found, is_new] = literals_.try_emplace(value, kernel_.register_count);
    if (is_new) kernel_.literals.emplace_back(kernel_.register_count++, value);
    return found->second;
  }

  Variable find_in_module(Text name) {
    for (Text space : {".shared ", ".global ", ".const "}) {
      for (size_t at = 0; (at = module_.find(space, at)) != Text::npos; ++at) {
        if (!isspace(module_[at - 1])) continue;  // as in ld.shared
        Tokens tokens(module_.substr(at + space.size()));
        const Declaration variable(tokens);
        if (variable.name == name) return place_in_module(space, variable, tokens);
      }
    }
    throw Fault(std::string(name) + " is not declared");
  }

  Variable place_in_module(Text space, const Declaration& variable, Tokens& tokens) {
    if (space == ".shared ") {
      return {Space::kShared,
              variable.count == 0 ? kDynamicShared : variable.place(kernel_.static_shared_bytes)};
    }
    size_t used = kernel_.constants.size();
    const size_t offset = variable.place(used);
    kernel_.constants.resize(used);
    if (tokens.accept("=")) {
      tokens.accept("{");
      size_t at = offset;
      do {
        const uint64_t value = tokens.number();
        std::memcpy(&kernel_.constants[at], &value, variable.element);
      } while ((at += variable.element) < used && tokens.accept(","));
    }
    if (space == ".const ") return {Space::kConst, offset};
    return {Space::kGlobal, window_of(Space::kConst) + offset};
  }

  const Text module_;
  Kernel kernel_;
  std::map<uint64_t, int> literals_;
};

}  // namespace

std::shared_ptr<const Kernel> parse_kernel(Text module, const std::string& name) {
  const std::string heading = ".entry " + name + "(";
  const size_t start = module.find(heading);
  if (start == Text::npos) return nullptr;
  return std::make_shared<Kernel>(
      Reader(module).read(name, Tokens(module.substr(start + heading.size() - 1))));
}

}  // namespace gpu
