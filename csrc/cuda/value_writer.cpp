#include "cuda/value_writer.h"

#include "cuda/parameters.h"
#include "ir/failures.h"

namespace elemwise::cuda {
namespace {

// Gives the format in math/minifloats.h whose codes a step keeps in bytes, or null.
const char* format_in_bytes(const Program& program, const Node& step) {
  const bool from_bytes = program.nodes[step.args[0]].dtype == DType::kUInt8,
             to_bytes = step.dtype == DType::kUInt8;
  if (to_bytes ? step.op == Op::encode_e4m3 : from_bytes && step.op == Op::decode_e4m3)
    return "E4M3";
  if (to_bytes ? step.op == Op::encode_e5m2 : from_bytes && step.op == Op::decode_e5m2)
    return "E5M2";
  if (to_bytes ? step.op == Op::encode_e2m1 : from_bytes && step.op == Op::decode_e2m1)
    return "E2M1";
  return nullptr;
}

}  // namespace

const char* type_name(DType dtype) {
#define X(name, T, ...) #T,
  constexpr const char* kNames[] = {ELEMWISE_DTYPES(X)};
#undef X
  return kNames[int(dtype)];
}

ValueWriter::ValueWriter(const Recipe& recipe)
    : recipe_(recipe),
      program_(recipe.program),
      tiling_(recipe.tiling),
      output_count_(program_.outputs.size()) {
  for (const Node& node : program_.nodes) {
    facts_.push_back(facts_of(node));
    words_ += words_of(node);
    rounds_ = std::max(rounds_, facts_.back().round);
  }
}

ValueWriter::Facts ValueWriter::facts_of(const Node& node) const {
  Facts facts;
  facts.word = words_;
  if (node.kind == Node::Kind::kInput) {
    const Form& form = form_of(node);
    return {varies(form, 0, tiling_.row_rank), varies(form, tiling_.row_rank, tiling_.rank),
            tiling_.run / form.unit};
  }
  for (int i = 0; i < node.arity(); ++i) {
    const Facts& of = facts_[node.args[i]];
    facts = {facts.along || of.along, facts.down || of.down, std::max(facts.elements, of.elements),
             std::max(facts.round, of.round)};
  }
  if (reduces_row(node)) return {false, true, 1, facts.round + 1};
  if (node.span != 0) return {true, true, std::max(tiling_.run / node.span, 1), facts.round};
  return facts;
}

// With 32-bit indices every position fits in an int32.
bool ValueWriter::ascends_in_runs(const Node& node) const {
  if (!node.is_step()) return node.is_iota && form_of(node).packet != 0;
  const Node& source = program_.nodes[node.args[0]];
  return node.op == Op::cast && node.dtype == DType::kInt32 && !tiling_.is_wide &&
         ascends_in_runs(source);
}

std::optional<std::pair<NodeId, NodeId>> ValueWriter::position_picked_by(const Node& node) const {
  if (!node.is_step() || node.op != Op::where) return {};
  const Node& test = program_.nodes[node.args[0]];
  if (!test.is_step() || test.op != Op::eq || facts_[test.args[1]].along) return {};
  const Node &positions = program_.nodes[test.args[0]], &wanted = program_.nodes[test.args[1]];
  if (!ascends_in_runs(positions) || positions.dtype != test.type || wanted.dtype != test.type)
    return {};
  return std::pair(test.args[0], test.args[1]);
}

std::string ValueWriter::load(NodeId id, const std::string& where) const {
  const Node& input = program_.nodes[id];
  return joined("load<", operand_of(input), ", ", type_name(input.dtype), ">(t, ", where, ")");
}

std::string ValueWriter::step(NodeId id, At at) const {
  const Node& node = program_.nodes[id];
  const char *const type = type_name(node.type), *const result = type_name(node.dtype);
  std::string args;
  for (int i = 0; i < node.arity(); ++i) args += (i == 0 ? "(" : ", ") + name(node.args[i], at);
  args += ")";
  if (node.span != 0) {
    return joined("reduce_spans<reducer::", info(node.op).name, "_op, ", type, ", ", tiling_.run,
                  ", ", node.span, ">", args);
  }
  if (node.op == Op::quantize_by) {
    return joined("quantize<", type, ", ", result, ", ", node.range.min, ", ", node.range.max, ", ",
                  node.range.ties_away, ">", args);
  }
  if (node.op == Op::dequantize) return joined("dequantize<", result, ">", args);
  if (const char* const format = format_in_bytes(program_, node)) {
    return node.dtype == DType::kUInt8 ? joined("encode<", format, ">", args)
                                       : joined("decode<", format, ", ", result, ">", args);
  }
  if (node.op == Op::bitcast)
    return joined("step<BitsAs<", result, ">, ", type, ", ", result, ">", args);
  if (node.op == Op::cast) return joined("converted_run<", result, ">", args);
  // A kernel that computes its row again in each round is short of time.
  if (const auto picked = position_picked_by(node); picked && tiling_.streams) {
    return joined("pick<", type, ", ", result, ">(", name(picked->first, at), ", ",
                  name(picked->second, at), ", ", args.substr(1));
  }
  if (node.op == Op::div && node.type == DType::kFloat32 && facts_[id].elements >= 4 &&
      facts_[node.args[1]].elements == 1)
    return joined("divide_run<", result, ">", args);
  return joined("step<formula::", info(node.op).name, "_op, ", type, ", ", result, ">", args);
}

void ValueWriter::write_input(NodeId id, At at) {
  const Node& node = program_.nodes[id];
  const Form& form = form_of(node);
  const char* const type = type_name(node.dtype);
  if (form.role == Role::kTransposed) {
    if (at.r == 0)
      line("const auto columns", id, " = load_columns<", operand_of(node), ", ", type, ">(t);");
    return define(id, at, joined("row_of(columns", id, ", ", at.r, ")"));
  }
  const bool is_second = form.role == Role::kSecondOfPair;
  if (!is_second && form.role != Role::kFirstOfPair)
    return define(id, at, load(id, site_of(id, at)));
  // Inputs come in the order of their nodes, so the earlier of the two loads for both.
  const int earlier = std::min<int>(node.operand, form.partner);
  const std::string pairs = joined("pairs", earlier, '_', own(id, at).r, '_', own(id, at).k);
  if (node.operand == earlier) {
    line("const auto ", pairs, " = load<", operand_of(node), ", ",
         type_name(twice_as_wide(node.dtype)), ">(t, ", site_of(id, at), ");");
  }
  define(id, at, joined("of_pairs<", type, ", ", is_second, ">(", pairs, ")"));
}

void ValueWriter::write_node(NodeId id, At at) {
  const Node& node = program_.nodes[id];
  if (recipe_.is_fixed[id])
    return define(id, at, joined("Loaded<", type_name(node.dtype), ", 1>{", node.element, "u}"));
  if (node.kind == Node::Kind::kConstant)
    return define(id, at, joined("t.constant<", type_name(node.dtype), ">(", facts_[id].word, ")"));
  if (!node.is_step()) return write_input(id, at);
  define(id, at, step(id, at));
  if (checks(node.op)) {
    line("assert(holds<", tiling_.run, ">(", site_of(id, at), ", ", name(id, at), ") && \"",
         failure_of(node.op), "\");");
  }
}

void ValueWriter::compute(const std::vector<NodeId>& wanted, At at) {
  const auto is_known = [&](NodeId id) { return is_defined(id, at); };
  const std::vector<bool> is_needed = sources_of(wanted, is_known);
  for (NodeId id = 0; id < node_count(); ++id) {
    if (is_needed[id] && !is_known(id)) write_node(id, at);
  }
}

}  // namespace elemwise::cuda
