// The ops' parameters. Saved programs hold the schemas made from these, so a signature may only
// ever gain parameters that have defaults.
#include "ir/signature.h"

#include <algorithm>

namespace elemwise {
namespace {

using Kind = Parameter::Kind;

const char* family_name(Family family) {
  constexpr const char* kNames[] = {
      "arithmetic", "comparison", "logic", "add_activation", "unary",     "activation", "ternary",
      "conversion", "function",   "test",  "bits",           "reduction", "coding",     "check"};
  return kNames[int(family)];
}

Parameter optional(const char* name, bool keyword_only = false) {
  return {name, Kind::kOptionalOperand, "None", keyword_only};
}

std::vector<Parameter> elementwise_parameters(Op op) {
  if (op == Op::where) return {{"condition"}, {"x"}, {"y"}};
  if (op == Op::clamp) return {{"x"}, optional("min"), optional("max")};
  if (op == Op::cast) return {{"x"}, {"dtype", Kind::kDType}};
  std::vector<Parameter> parameters{{"x"}, {"y"}, {"z"}};
  parameters.resize(info(op).arity);
  return parameters;
}

std::vector<Parameter> operator+(std::vector<Parameter> a, const std::vector<Parameter>& b) {
  a.insert(a.end(), b.begin(), b.end());
  return a;
}

void add_quantized_signatures(std::vector<Signature>& all) {
  using Parameters = std::vector<Parameter>;
  const Parameters axis{{"axis", Kind::kOptionalInt, "None", true, &Options::axis}};
  const Parameters keywords =
      axis + Parameters{{"quant_min", Kind::kOptionalInt, "None", true, &Options::quant_min},
                        {"quant_max", Kind::kOptionalInt, "None", true, &Options::quant_max},
                        {"rounding", Kind::kRounding, "'half_even'", true}};
  const auto conversion = [](const char* operand, const char* dtype) {
    return Parameters{
        {operand}, {"scale"}, optional("zero_point"), {dtype, Kind::kOptionalDType, "None"}};
  };
  all.push_back({"quantize", "quantization", Op::quantize, conversion("x", "dtype") + keywords,
                 Signature::Kind::kQuantize, false});
  all.push_back({"dequantize", "quantization", Op::dequantize, conversion("q", "dtype") + axis,
                 Signature::Kind::kDequantize});
  all.push_back({"fake_quantize", "quantization", Op::dequantize,
                 conversion("x", "quant_dtype") + keywords, Signature::Kind::kFakeQuantize});

  const Parameters x{{"x"}, {"x_scale"}, {"x_zero_point"}}, y{{"y"}, {"y_scale"}, {"y_zero_point"}};
  const Parameters result{
      {"out_scale"}, {"out_zero_point"}, {"out_dtype", Kind::kOptionalDType, "None", true}};
  for (int i = 0; i < kOpCount; ++i) {
    if (!has_quantized_form(Op(i))) continue;
    const std::string name = Op(i) == Op::cast ? "requantize" : std::string("q") + kOps[i].name;
    all.push_back({name, "quantized", Op(i), (kOps[i].arity == 2 ? x + y : x) + result + keywords,
                   Signature::Kind::kQuantizedOp, false});
  }
}

std::vector<Signature> make_signatures() {
  std::vector<Signature> all;
  for (int i = 0; i < kOpCount; ++i) {
    if (kOps[i].family >= Family::Reduction) continue;
    all.push_back({kOps[i].name, family_name(kOps[i].family), Op(i), elementwise_parameters(Op(i)),
                   Signature::Kind::kElementwise,
                   !gives_bool(Op(i)) && accepts(Op(i), DType::kFloat32)});
  }
  const Parameter x{"x"}, diagonal = optional("diagonal"), fill = optional("fill", true);
  const Parameter upper{"upper", Kind::kUpper, "True", true};
  all.push_back(
      {"trilu", "triangle", Op::where, {x, diagonal, fill, upper}, Signature::Kind::kTrilu});
  all.push_back({"triu", "triangle", Op::where, {x, diagonal, fill}, Signature::Kind::kTrilu});
  all.push_back({"tril", "triangle", Op::where, {x, diagonal, fill}, Signature::Kind::kTril});
  add_quantized_signatures(all);
  return all;
}

}  // namespace

int Signature::version() const {
  if (checks(op) || is_move()) return 3;
  const std::vector<Signature>& statements = statement_signatures();
  const bool is_statement = std::any_of(statements.begin(), statements.end(),
                                        [&](const Signature& x) { return &x == this; });
  return is_statement || (info(op).family >= Family::Function && !is_quantized()) ? 2 : 1;
}

const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = make_signatures();
  return all;
}

const std::vector<Signature>& statement_signatures() {
  using Kind = Signature::Kind;
  const char *ternary = family_name(Family::Ternary), *conversion = family_name(Family::Conversion);
  const char* function = family_name(Family::Function);
  const char *reduction = family_name(Family::Reduction), *coding = family_name(Family::Coding);
  const Parameter span{"span", Parameter::Kind::kOptionalInt, "None", true, &Options::span};
  static const std::vector<Signature> all{
      {"sum", reduction, Op::sum, {{"x"}}, Kind::kElementwise},
      {"amax", reduction, Op::amax, {{"x"}, span}, Kind::kElementwise},
      {"amin", reduction, Op::amin, {{"x"}, span}, Kind::kElementwise},
      {"pack", reduction, Op::pack, {{"x"}, span}, Kind::kElementwise},
      {"encode_e8m0", coding, Op::encode_e8m0, {{"x"}}, Kind::kElementwise},
      {"decode_e8m0", coding, Op::decode_e8m0, {{"x"}}, Kind::kElementwise},
      {"encode_e2m1", coding, Op::encode_e2m1, {{"x"}}, Kind::kElementwise},
      {"decode_e2m1", coding, Op::decode_e2m1, {{"x"}}, Kind::kElementwise},
      {"copysign", function, Op::copysign, {{"x"}, {"y"}}, Kind::kElementwise},
      {"lgamma", function, Op::lgamma, {{"x"}}, Kind::kElementwise},
      {"digamma", function, Op::digamma, {{"x"}}, Kind::kElementwise},
      {"clamp_open", ternary, Op::clamp, elementwise_parameters(Op::clamp), Kind::kElementwise},
      {"clamp_split", ternary, Op::clamp, {{"x"}, {"min"}, {"max"}}, Kind::kElementwise},
      {"add_mul", ternary, Op::mul_add, {{"z"}, {"x"}, {"y"}}, Kind::kAddMul},
      {"rounded", conversion, Op::cast, {{"x"}}, Kind::kRounded},
      {"update", conversion, Op::cast, {{"old"}, {"new"}}, Kind::kUpdate},
      {"with_slopes",
       function,
       Op::cast,
       {{"value"}, {"x"}, {"x_slope"}, optional("y"), optional("y_slope")},
       Kind::kWithSlopes},
      {"detach", conversion, Op::cast, {{"x"}}, Kind::kDetach},
      {"contiguous", conversion, Op::cast, {{"x"}}, Kind::kContiguous},
      {"channels_last", conversion, Op::cast, {{"x"}}, Kind::kChannelsLast},
#define X(op, ...) {#op, family_name(Family::Check), Op::op, {{"condition"}}, Kind::kElementwise},
      ELEMWISE_CHECK_OPS(X)
#undef X
  };
  return all;
}

const std::vector<Signature>& move_signatures() {
  using Kind = Signature::Kind;
  const Parameter x{"x"}, dtype{"dtype", Parameter::Kind::kDType};
  static const std::vector<Signature> all{
      {"slice", "move", Op::cast, {x}, Kind::kSlice},
      {"permute", "move", Op::cast, {x}, Kind::kPermute},
      {"reshape", "move", Op::cast, {x}, Kind::kReshape},
      {"expand", "move", Op::cast, {x}, Kind::kExpand},
      {"bitcast", "move", Op::bitcast, {x, dtype}, Kind::kBitcast},
      {"cat", "move", Op::cast, {x}, Kind::kCat},
      {"iota", "move", Op::cast, {dtype}, Kind::kIota},
      {"sum_to", "move", Op::cast, {x}, Kind::kSumTo},
  };
  return all;
}

}  // namespace elemwise
