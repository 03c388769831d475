// Feeds the parser mutations of valid programs, and checks what it accepts.
//
// usage: fuzz_script SEED COUNT < programs, each ended by a NUL
#include <cstdio>
#include <cstring>
#include <iostream>
#include <memory>
#include <random>

#include "ir/script.h"

namespace {

using namespace elemwise;

std::mt19937_64 random_bits;

size_t below(size_t limit) { return random_bits() % limit; }

std::string slice_of(const std::string& text, size_t longest) {
  return text.substr(below(text.size() + 1), below(longest));
}

void mutate(std::string& text, const std::vector<std::string>& corpus) {
  static const char* const kWords[] = {"x15",
                                       "x16",
                                       "t511",
                                       "t-1",
                                       "None",
                                       "-",
                                       "1e999",
                                       "nan(",
                                       "axis=0",
                                       "18446744073709551616",
                                       "-9223372036854775808",
                                       "triu",
                                       "sum",
                                       "amax(x0)",
                                       "pack",
                                       "span=32",
                                       "encode_e2m1",
                                       "dtype=float8_e4m3fn",
                                       "update",
                                       "with_slopes",
                                       "s0",
                                       "s9",
                                       "size",
                                       "cat",
                                       "slice",
                                       "iota",
                                       "dtype=int64",
                                       ",",
                                       "(",
                                       ")",
                                       "return t0"};
  const size_t at = below(text.size() + 1);
  switch (below(6)) {
    case 0:
      text.replace(at, 1, 1, char(random_bits()));
      break;
    case 1:
      text.replace(at, 1, 1, char('0' + below(10)));
      break;
    case 2:
      text.erase(at, below(8) == 0 ? text.npos : below(12));
      break;
    case 3:
      text.replace(at, below(4), kWords[below(std::size(kWords))]);
      break;
    case 4:
      text.replace(at, below(20), slice_of(corpus[below(corpus.size())], 40));
      break;
    default:
      const std::string piece = slice_of(text, 8);
      for (size_t count = below(40); count > 0; --count) text.insert(at, piece);
  }
}

bool is_sound_size(const Script::Argument& size, int earlier) {
  if (size.kind == Script::Argument::Kind::kSize) return size.value >= 0 && size.value < earlier;
  return size.kind == Script::Argument::Kind::kNumber && size.dtype == DType::kInt64;
}

bool is_sound_move(const Script::Statement& move, int defined, int sizes) {
  using Kind = Signature::Kind;
  const Kind kind = move.signature->kind;
  const size_t operands = move.operands.size(), integers = move.sizes.size();
  bool sound = kind == Kind::kCat ? operands > 0 : operands == (kind != Kind::kIota);
  sound &= kind == Kind::kSlice                        ? integers == 4
           : kind == Kind::kCat || kind == Kind::kIota ? integers == 1
                                                       : integers <= 64;
  sound &= move.options.dtype.has_value() == (kind == Kind::kIota || kind == Kind::kBitcast);
  for (const Script::Argument& operand : move.operands)
    sound &= operand.kind == Script::Argument::Kind::kValue && operand.value < defined;
  for (const Script::Argument& size : move.sizes) sound &= is_sound_size(size, sizes);
  return sound;
}

// All that the code past the parser takes for granted.
bool is_sound(const Script& script) {
  int defined = script.input_count, reductions = 0, updates = 0;
  bool sound = defined <= Script::kMaxInputs && !script.outputs.empty() &&
               script.outputs.size() <= Script::kMaxOutputs &&
               int(script.statements.size()) <= Script::kMaxStatements[script.version - 1];
  int sizes = 0;
  for (const auto& [op, a, b] : script.sizes) {
    const bool is_input = a.kind == Script::Argument::Kind::kValue && a.value < defined;
    sound &= op == SizeOp::kSize ? is_input && is_sound_size(b, 0)
                                 : is_sound_size(a, sizes) && is_sound_size(b, sizes);
    sound &= script.has_moves && script.version >= 3;
    ++sizes;
  }
  for (const Script::Statement& statement : script.statements) {
    if (statement.signature->is_move()) {
      sound &=
          is_sound_move(statement, defined++, sizes) && script.has_moves && script.version >= 3;
      continue;
    }
    sound &= !statement.signature->is_triangle() && !statement.options.axis;
    size_t position = 0;
    for (const Parameter& parameter : statement.signature->parameters) {
      sound &= parameter.kind != Parameter::Kind::kDType || statement.options.dtype.has_value();
      if (!parameter.is_operand()) continue;
      const Script::Argument& operand = statement.operands.at(position++);
      sound &= operand.kind != Script::Argument::Kind::kAbsent ||
               parameter.kind == Parameter::Kind::kOptionalOperand;
      sound &= operand.kind != Script::Argument::Kind::kValue ||
               (operand.value >= 0 && operand.value < defined);
      sound &= operand.kind != Script::Argument::Kind::kSize || is_sound_size(operand, sizes);
    }
    sound &= position == statement.operands.size();
    ++defined;
    reductions += reduces(statement.signature->op);
    updates += statement.signature->kind == Signature::Kind::kUpdate;
  }
  const int operands = script.input_count + script.outputs.size() + reductions;
  sound &= reductions == script.reduction_count &&
           (script.has_moves || operands <= Script::kMaxOperands);
  sound &= (reductions == 0 && !script.has_moves) || (updates == 0 && script.version >= 2);
  for (int output : script.outputs) sound &= output >= 0 && output < defined;
  return sound;
}

}  // namespace

int main(int, char** arguments) {
  random_bits.seed(std::stoull(arguments[1]));
  std::vector<std::string> corpus;
  for (std::string text; std::getline(std::cin, text, '\0');) corpus.push_back(text);
  long accepted = 0, refused = 0;
  for (long count = std::stol(arguments[2]); count > 0; --count) {
    std::string text = corpus[below(corpus.size())];
    for (size_t changes = 1 + below(3); changes > 0; --changes) mutate(text, corpus);
    // With no terminator after it, so that the sanitizer sees any read past the end.
    const std::unique_ptr<char[]> exact(new char[text.size()]);
    std::memcpy(exact.get(), text.data(), text.size());
    bool sound = true;
    try {
      sound = is_sound(parse_script({exact.get(), text.size()}));
      ++accepted;
      if (corpus.size() < 2000) corpus.push_back(text);
    } catch (const std::invalid_argument& error) {
      for (const char* c = error.what(); *c != 0; ++c) sound &= *c >= ' ' && *c <= '~';
      ++refused;
    }
    if (sound) continue;
    std::cout << "unsound result for:\n" << text;
    return 1;
  }
  std::printf("%ld %ld\n", accepted, refused);
}
