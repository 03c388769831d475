// The ops' parameters. Saved programs hold the schemas made from these, so a signature may only
// ever gain parameters that have defaults.
#include "ops/call.h"
#include "ops/elementwise.h"
#include "ops/triangle.h"

namespace elemwise {
namespace {

using Kind = Parameter::Kind;

const char* family_name(Family family) {
  constexpr const char* kNames[] = {"arithmetic", "comparison", "logic",   "add_activation",
                                    "unary",      "activation", "ternary", "conversion"};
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

std::vector<Signature> make_signatures() {
  std::vector<Signature> all;
  for (int i = 0; i < kOpCount; ++i) {
    if (kOps[i].family == Family::Internal) continue;
    all.push_back({kOps[i].name, family_name(kOps[i].family), Op(i), elementwise_parameters(Op(i)),
                   run_elementwise});
  }
  const Parameter x{"x"}, diagonal = optional("diagonal"), fill = optional("fill", true);
  const Parameter upper{"upper", Kind::kUpper, "True", true};
  all.push_back({"trilu", "triangle", Op::where, {x, diagonal, upper, fill}, run_trilu});
  all.push_back({"triu", "triangle", Op::where, {x, diagonal, fill}, run_trilu});
  all.push_back({"tril", "triangle", Op::where, {x, diagonal, fill}, run_tril});
  return all;
}

}  // namespace

const std::vector<Signature>& signatures() {
  static const std::vector<Signature> all = make_signatures();
  return all;
}

}  // namespace elemwise
