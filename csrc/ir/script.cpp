#include "ir/script.h"

#include <algorithm>
#include <charconv>
#include <stdexcept>

#include "ir/loop.h"

namespace elemwise {
namespace {

using Kind = Parameter::Kind;

template <class T>
std::optional<T> to_number(std::string_view word) {
  T value{};
  const auto [end, error] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (error != std::errc() || end != word.data() + word.size()) return {};
  return value;
}

// A token is a word, which may be a number, or any other single character.
class Tokens {
 public:
  explicit Tokens(std::string_view text) : rest_(text) { advance(); }

  std::string_view peek() const { return token_; }

  void advance() {
    while (!rest_.empty() && (rest_[0] == ' ' || rest_[0] == '\n')) {
      line_ += rest_[0] == '\n';
      rest_.remove_prefix(1);
    }
    const size_t word = std::find_if_not(rest_.begin(), rest_.end(), is_in_word) - rest_.begin();
    token_ = rest_.substr(0, std::max<size_t>(word, 1));
    rest_.remove_prefix(token_.size());
  }

  bool accept(std::string_view token) { return token_ == token && (advance(), true); }

  void expect(std::string_view token) {
    if (!accept(token)) fail_expecting("'" + std::string(token) + "'");
  }

  // Steps past the current token, of which `meaning` is the reading.
  template <class T>
  T take(std::optional<T> meaning, const char* expected) {
    if (!meaning) fail_expecting(expected);
    advance();
    return *meaning;
  }

  [[noreturn]] void fail(const std::string& cause) const {
    throw std::invalid_argument("line " + std::to_string(line_) + " of the program: " + cause);
  }

  [[noreturn]] void fail_expecting(const std::string& expected) const {
    std::string shown(token_.substr(0, 40));
    std::replace_if(shown.begin(), shown.end(), [](char c) { return c < ' ' || c > '~'; }, '?');
    fail("expected " + expected + ", but found " + (shown.empty() ? "the end" : "'" + shown + "'"));
  }

 private:
  static bool is_in_word(char c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') || c == '_' ||
           c == '.' || c == '+' || c == '-';
  }

  std::string_view rest_, token_;
  int line_ = 1;
};

class Parser {
 public:
  explicit Parser(std::string_view text) : tokens_(text) {}

  Script parse() && {
    read_version();
    tokens_.expect("inputs");
    for (bool more = tokens_.peek() == "x0"; more; more = tokens_.accept(",")) {
      check_room(script_.input_count, Script::kMaxInputs, "inputs");
      tokens_.expect("x" + std::to_string(script_.input_count++));
    }
    while (script_.version >= 3 && tokens_.accept("s" + std::to_string(script_.sizes.size()))) {
      check_room(script_.sizes.size(), Script::kMaxStatements[script_.version - 1], "sizes");
      tokens_.expect("=");
      script_.sizes.push_back(read_size());
      script_.has_moves = true;
    }
    while (!tokens_.accept("return")) {
      check_room(script_.statements.size(), Script::kMaxStatements[script_.version - 1], "ops");
      const std::string name = "t" + std::to_string(script_.statements.size());
      if (!tokens_.accept(name)) tokens_.fail_expecting("'" + name + "' or 'return'");
      tokens_.expect("=");
      script_.statements.push_back(read_call());
      script_.has_spans |= script_.statements.back().options.span.has_value();
      script_.has_moves |= script_.statements.back().signature->is_move();
      script_.reduction_count += reduces(script_.statements.back().signature->op);
    }
    do {
      check_room(script_.outputs.size(), Script::kMaxOutputs, "outputs");
      script_.outputs.push_back(tokens_.take(as_value(), "an input or an earlier result"));
    } while (tokens_.accept(","));
    if (!tokens_.peek().empty()) tokens_.fail_expecting("the end");
    if (script_.reduction_count != 0 || script_.has_moves) check_reductions_and_moves();
    return std::move(script_);
  }

 private:
  void read_version() {
    tokens_.expect("version");
    const std::optional<int64_t> version = to_number<int64_t>(tokens_.peek());
    if (version && (*version < 1 || *version > Script::kLatestVersion)) {
      tokens_.fail("version " + std::to_string(*version) + " is unknown; this release reads " +
                   "versions 1 to " + std::to_string(Script::kLatestVersion) +
                   ", so a later one may be needed");
    }
    script_.version = static_cast<int>(tokens_.take(version, "a version number"));
  }

  void check_reductions_and_moves() const {
    if (!script_.has_moves &&
        script_.input_count + script_.outputs.size() + script_.reduction_count >
            Script::kMaxOperands)
      tokens_.fail("more than " + std::to_string(Script::kMaxOperands) +
                   " inputs, outputs and reductions");
    for (const Script::Statement& statement : script_.statements) {
      if (statement.signature->kind == Signature::Kind::kUpdate)
        tokens_.fail(std::string("a program with a ") + (script_.has_moves ? "move" : "reduction") +
                     " cannot have an update");
    }
  }

  void check_room(size_t count, size_t limit, const char* what) const {
    if (count == limit) tokens_.fail("more than " + std::to_string(limit) + " " + what);
  }

  Script::Size read_size() {
    const SizeOp op = tokens_.take(as_size_op(), "'size' or an op on sizes");
    tokens_.expect("(");
    const bool reads = op == SizeOp::kSize;
    const Script::Argument a = reads ? tokens_.take(as_tensor(), "an input")
                                     : tokens_.take(as_size(), "an integer or an earlier size");
    tokens_.expect(",");
    const Script::Argument b = reads ? tokens_.take(as_integer(), "a dimension")
                                     : tokens_.take(as_size(), "an integer or an earlier size");
    tokens_.expect(")");
    return {op, a, b};
  }

  // Reads what stands between a move's parentheses: its operands, its sizes, and then any dtype.
  void read_move(Script::Statement& move) {
    using Move = Signature::Kind;
    const Move kind = move.signature->kind;
    bool more = true;
    if (kind != Move::kIota) {
      do {
        move.operands.push_back(tokens_.take(as_tensor(), "an input or an earlier result"));
        more = tokens_.accept(",");
      } while (more && kind == Move::kCat && as_value());
    }
    for (; more && tokens_.peek() != "dtype"; more = tokens_.accept(",")) {
      const bool is_dimension = kind == Move::kPermute || kind == Move::kCat ||
                                (kind == Move::kSlice && move.sizes.empty());
      check_room(move.sizes.size(), kMaxRank, "dimensions");
      move.sizes.push_back(is_dimension ? tokens_.take(as_integer(), "a dimension")
                                        : tokens_.take(as_size(), "an integer or a size"));
    }
    const size_t wanted = kind == Move::kSlice                        ? 4
                          : kind == Move::kBitcast                    ? 0
                          : kind == Move::kCat || kind == Move::kIota ? 1
                                                                      : move.sizes.size();
    if (move.sizes.size() != wanted)
      tokens_.fail(move.signature->name + " takes " + std::to_string(wanted) + " integers, not " +
                   std::to_string(move.sizes.size()));
    if (more != move.signature->parameters.back().is_dtype())
      tokens_.fail_expecting(more ? "an integer or a size" : "the option dtype");
    if (!more) return;
    tokens_.expect("dtype");
    tokens_.expect("=");
    const DType dtype = *(move.options.dtype = tokens_.take(as_dtype(), "a supported dtype"));
    if (kind == Move::kIota && dtype != DType::kFloat32 && dtype != DType::kFloat64 &&
        dtype != DType::kInt64)
      tokens_.fail("an iota is float32, float64 or int64");
  }

  Script::Statement read_call() {
    Script::Statement statement{tokens_.take(as_op(), "an op that can be fused"), {}, {}};
    const std::vector<Parameter>& parameters = statement.signature->parameters;
    tokens_.expect("(");
    if (statement.signature->is_move()) {
      read_move(statement);
      tokens_.expect(")");
      return statement;
    }
    auto parameter = parameters.begin();
    for (; parameter != parameters.end() && parameter->is_operand(); ++parameter) {
      if (parameter != parameters.begin()) tokens_.expect(",");
      const bool absent = parameter->kind == Kind::kOptionalOperand && tokens_.accept("None");
      statement.operands.push_back(
          absent ? Script::Argument()
                 : tokens_.take(as_operand(), "an input, an earlier result or a number"));
    }
    // Options follow in the schema's order. A parameter lies along an axis by being a view.
    bool more = tokens_.accept(",");
    for (; parameter != parameters.end(); ++parameter) {
      if (more && parameter->integer != &Options::axis && tokens_.accept(parameter->name)) {
        tokens_.expect("=");
        read_option(*parameter, statement.options);
        more = tokens_.accept(",");
      } else if (parameter->default_value == nullptr) {
        tokens_.fail_expecting(std::string("the option ") + parameter->name);
      }
    }
    if (more) tokens_.fail_expecting("an option of " + statement.signature->name);
    tokens_.expect(")");
    return statement;
  }

  void read_option(const Parameter& parameter, Options& options) {
    if (parameter.is_dtype()) {
      options.dtype = tokens_.take(as_dtype(), "a supported dtype");
    } else if (parameter.kind == Kind::kOptionalInt) {
      options.*parameter.integer = tokens_.take(to_number<int64_t>(tokens_.peek()), "an integer");
    } else if (tokens_.accept("half_away")) {
      options.rounding = "half_away";
    } else if (!tokens_.accept("half_even")) {
      tokens_.fail_expecting("a rounding, 'half_even' or 'half_away'");
    }
  }

  std::optional<const Signature*> as_op() const {
    for (const std::vector<Signature>* table :
         {&signatures(), &statement_signatures(), &move_signatures()}) {
      for (const Signature& signature : *table) {
        if (signature.name == tokens_.peek() && !signature.is_triangle() &&
            signature.version() <= script_.version)
          return &signature;
      }
    }
    return {};
  }

  std::optional<DType> as_dtype() const {
    for (int i = 0; i < (script_.version == 1 ? kDTypeCount : kAllDTypeCount); ++i) {
      if (name_of(DType(i)) == tokens_.peek()) return DType(i);
    }
    return {};
  }

  std::optional<int> as_value() const {
    const std::string_view word = tokens_.peek();
    if (word.empty() || (word[0] != 'x' && word[0] != 't')) return {};
    const bool is_input = word[0] == 'x';
    const std::optional<size_t> index = to_number<size_t>(word.substr(1));
    const size_t defined = is_input ? script_.input_count : script_.statements.size();
    if (!index || *index >= defined) return {};
    return static_cast<int>(*index) + (is_input ? 0 : script_.input_count);
  }

  std::optional<SizeOp> as_size_op() const {
    for (int op = 0; op <= int(SizeOp::kMaximum); ++op) {
      const bool is_stated = op == int(SizeOp::kSize) || op > int(SizeOp::kConstant);
      if (is_stated && kSizeOpNames[op] == tokens_.peek()) return SizeOp(op);
    }
    return {};
  }

  std::optional<Script::Argument> as_tensor() const {
    return as_value() ? as_operand() : std::nullopt;
  }

  std::optional<Script::Argument> as_integer() const {
    return to_number<int64_t>(tokens_.peek()) ? as_operand() : std::nullopt;
  }

  std::optional<Script::Argument> as_size() const {
    const std::optional<Script::Argument> found = as_operand();
    return found && found->kind == Script::Argument::Kind::kSize ? found : as_integer();
  }

  std::optional<Script::Argument> as_operand() const {
    using Argument = Script::Argument;
    const auto number = [](auto value, DType dtype) {
      return Argument{Argument::Kind::kNumber, 0, Number(value), dtype};
    };
    const std::string_view word = tokens_.peek();
    if (const auto value = as_value()) return Argument{Argument::Kind::kValue, *value, {}, {}};
    if (!word.empty() && word[0] == 's') {
      const std::optional<size_t> index = to_number<size_t>(word.substr(1));
      if (!index || *index >= script_.sizes.size()) return {};
      return Argument{Argument::Kind::kSize, int(*index), {}, DType::kInt64};
    }
    if (word == "True" || word == "False") return number(int64_t{word == "True"}, DType::kBool);
    if (const auto value = to_number<int64_t>(word)) return number(*value, DType::kInt64);
    if (const auto value = to_number<uint64_t>(word)) return number(*value, DType::kInt64);
    // A longer integer must not pass for a float.
    if (word.find_first_not_of("-0123456789") == word.npos) return {};
    if (const auto value = to_number<double>(word)) return number(*value, DType::kFloat64);
    return {};
  }

  Tokens tokens_;
  Script script_;
};

}  // namespace

Script parse_script(std::string_view text) {
  if (text.size() > Script::kMaxTextBytes) {
    throw std::invalid_argument("the program has " + std::to_string(text.size()) +
                                " bytes, and the limit is " +
                                std::to_string(Script::kMaxTextBytes));
  }
  return Parser(text).parse();
}

}  // namespace elemwise
