#include "cpu/jit/spec.h"

#include "cpu/lower.h"

namespace elemwise::cpu::jit {
namespace {

constexpr int kFewestLanes = 4;

// Whether a few costly steps on narrow types take most of a program's time. A longer program has
// other work to do meanwhile, and would take too long to compile.
bool waits_on_long_chains(const Program& program) {
  constexpr int kMostCost = 100;
  bool is_costly = false;
  for (const Node& node : program.nodes) {
    if (node.is_reduction() || size_of(node.dtype) == 8) return false;
    if (!node.is_step()) continue;
    if (size_of(node.type) == 8) return false;
    is_costly |= info(node.op).cost == Cost::Costly;
  }
  return is_costly && program.summed == 0 && cost_of(program) <= kMostCost;
}

}  // namespace

void KernelSpec::fit(int64_t cols, int64_t other_cols, bool may_repeat) {
  const int in_register = kernels->generated.vector_bytes / sizeof(float);
  bool reduces_rows = false;
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    const Node& node = program.nodes[program.outputs[i]];
    const bool accumulates = node.is_reduction() && node.op != Op::pack;
    reduces_rows |= accumulates && columns[i] == Columns::kRepeated;
    may_repeat &= !accumulates && !(program.summed >> i & 1);
  }
  const auto [shortest, longest] = std::minmax(cols, other_cols);
  const auto divides = [&](int count) { return cols % count == 0 && other_cols % count == 0; };
  // A value takes two or four registers, which hides much of the latency.
  const bool is_wide = reduces_rows || (is_for_avx2() && longest > kShortRow);
  lanes = is_wide ? kPartials : std::max(2 * in_register, 16);
  // Long chains gain from four, and only long rows can spare the columns that are then done twice.
  if (const int four = 4 * in_register;
      shortest >= 2 * kShortRow && (may_repeat || divides(four)) && waits_on_long_chains(program))
    lanes = four;
  if (!reduces_rows && longest <= kShortRow && !divides(lanes) && divides(lanes / 2)) lanes /= 2;
  while (lanes > kFewestLanes && lanes / 2 >= longest) lanes /= 2;
  // Two blocks that overlap are faster than masks which only take whole words.
  if (may_repeat && kernels->generated.least_masked_size > 1 && lanes > shortest &&
      lanes / 2 <= shortest && lanes > kFewestLanes)
    lanes /= 2;
  is_one_block = longest <= lanes;
  tail = divides(lanes)                    ? Tail::kNone
         : may_repeat && shortest >= lanes ? Tail::kOverlapped
                                           : Tail::kMasked;
  if (reduces_rows) rows_in_fold = std::min(longest <= kShortRow ? in_register : 4, lanes);
}

bool is_literal(const Program& program, NodeId id) {
  const Node& node = program.nodes[id];
  if (node.element == 0 || size_of(node.dtype) == 1) return true;
  if (!is_integer(node.dtype)) return false;
  // There are few masks of only the lowest or the highest bits, and they join with shifts.
  const int64_t value = node.number().to_int64();
  const uint64_t low_bits = value < 0 ? ~value : value;
  const bool is_mask = (low_bits & (low_bits + 1)) == 0;
  return std::any_of(program.nodes.begin(), program.nodes.end(), [&](const Node& user) {
    return user.is_step() && user.args[1] == id &&
           (shifts(user.op) || (is_mask && user.op == Op::bitwise_and));
  });
}

std::vector<uint64_t> KernelSpec::constants() const {
  std::vector<uint64_t> elements;
  for (NodeId id = 0; id < NodeId(program.nodes.size()); ++id) {
    if (program.nodes[id].kind == Node::Kind::kConstant && !is_literal(program, id))
      elements.push_back(program.nodes[id].element);
  }
  return elements;
}

std::string KernelSpec::key() const {
  std::string bytes;
  bytes.reserve(64 + 16 * program.nodes.size());
  const auto add = [&](const auto&... fields) {
    (bytes.append(reinterpret_cast<const char*>(&fields), sizeof fields), ...);
  };
  add(kernels, alternates, lanes, tail, is_one_block, rows_in_fold, program.summed, columns.size(),
      prefetches.size(), program.outputs.size());
  for (Columns next : columns) add(next);
  for (Prefetch next : prefetches) add(next);
  for (NodeId output : program.outputs) add(output);
  for (NodeId id = 0; id < NodeId(program.nodes.size()); ++id) {
    const Node& node = program.nodes[id];
    add(node.kind, node.dtype);
    if (node.kind == Node::Kind::kInput) add(node.operand, node.is_iota);
    if (node.kind == Node::Kind::kConstant)
      is_literal(program, id) ? add(true, node.element) : add(false);
    if (node.is_step()) add(node.op, node.type);
    if (node.op == Op::quantize_by) add(node.range.min, node.range.max, node.range.ties_away);
    for (int i = 0; i < node.arity(); ++i) add(node.args[i]);
  }
  return bytes;
}

}  // namespace elemwise::cpu::jit
