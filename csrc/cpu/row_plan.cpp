#include "cpu/row_plan.h"

#include "ir/print.h"
#include "passes/short_forms.h"

namespace elemwise::cpu {
namespace {

using Kind = Holder::Kind;

struct Wanted {
  NodeId node;
  Holder holder;
};
using WantedList = SmallVector<Wanted>;

class Planner {
 public:
  Planner(const Program& program, const Loop& loop, bool keeps_buffers, RowPlan& plan)
      : program_(program), loop_(loop), plan_(plan) {
    int used = loop.operand_count;
    for (const Node& node : program.nodes) {
      const bool is_input = node.kind == Node::Kind::kInput;
      held_.push_back(is_input ? Holder{Kind::kOperand, node.dtype, node.operand} : Holder());
      used += node.is_reduction();
      bool varies = is_input && loop.varies_along_row(node.operand);
      for (int i = 0; i < node.arity(); ++i) varies |= varies_[node.args[i]];
      varies_.push_back(varies && !node.is_reduction());
    }
    room_ = keeps_buffers ? kMaxOperands - used : 0;
  }

  void add_round(const SmallVector<int, 32>& rounds, int number) {
    Round& round = plan_.rounds.emplace_back();
    WantedList buffered, offsets, known;
    for (NodeId id = 0; id < NodeId(rounds.size()); ++id) {
      const Node& node = program_.nodes[id];
      if (!node.is_reduction() || rounds[id] != number) continue;
      const auto [reducer, source] = reducer_of(node);
      const Holder totals{Kind::kTotals, node.type, plan_.total_count++};
      if (node.op == Op::sum && is_offset(source, node.type)) {
        const NodeId* const args = program_.nodes[source].args;
        round.reductions.push_back({reducer, held_[args[0]], totals,
                                    holder_in(offsets, args[1], Kind::kTotals, node.type)});
      } else {
        round.reductions.push_back({reducer, terms_of(source, node.type, buffered), totals, {}});
      }
      known.push_back({id, totals});
    }
    write(buffered, round.terms);
    write(offsets, round.offsets);
    for (const auto& [id, holder] : buffered) {
      if (holder.dtype == program_.nodes[id].dtype && room_-- > 0) held_[id] = holder;
    }
    for (const auto& [id, holder] : known) held_[id] = holder;
  }

  void add_outputs() {
    WantedList elements, summaries, totals;
    for (int i = 0; i < int(program_.outputs.size()); ++i) {
      const Node& node = program_.nodes[program_.outputs[i]];
      (loop_.varies_along_row(i) ? elements
       : node.is_reduction()     ? totals
                                 : summaries)
          .push_back({program_.outputs[i], {Kind::kOperand, node.dtype, i}});
    }
    write(elements, plan_.elements);
    write(summaries, plan_.summaries);
    write(totals, plan_.totals);
  }

 private:
  // A kernel can square its terms, or take their magnitudes, as it reads them.
  std::pair<Reducer, NodeId> reducer_of(const Node& node) const {
    const Node& source = program_.nodes[node.args[0]];
    if (source.is_step() && source.type == node.type && source.dtype == node.type) {
      const bool squares = short_form(program_, source) == Op::square ||
                           (source.op == Op::mul && source.args[0] == source.args[1]);
      if (node.op == Op::sum && squares) return {kSumOfSquares, source.args[0]};
      if (node.op == Op::amax && source.op == Op::abs) return {kLargestMagnitude, source.args[0]};
    }
    return {node.op == Op::sum ? kSum : node.op == Op::amax ? kLargest : kLeast, node.args[0]};
  }

  bool has_dense_rows(const Holder& holder) const {
    if (holder.kind != Kind::kOperand) return holder.kind == Kind::kBuffer;
    int64_t stride = size_of(holder.dtype);
    for (int dim = 0; dim < loop_.row_rank; stride *= loop_.sizes[dim++]) {
      if (loop_.operands[holder.index].strides[dim] != stride) return false;
    }
    return true;
  }

  Holder terms_of(NodeId id, DType type, WantedList& buffered) {
    const DType own = program_.nodes[id].dtype, dtype = compute_type(own) == type ? own : type;
    if (own == dtype && has_dense_rows(held_[id])) return held_[id];
    return holder_in(buffered, id, Kind::kBuffer, dtype);
  }

  // Whether a node is a row in memory less one value, as the distances from a mean are.
  bool is_offset(NodeId id, DType type) const {
    const Node& node = program_.nodes[id];
    if (!node.is_step() || node.op != Op::sub || node.type != type || node.dtype != type)
      return false;
    const Holder& row = held_[node.args[0]];
    return has_dense_rows(row) && compute_type(row.dtype) == type && !varies_[node.args[1]];
  }

  Holder holder_in(WantedList& wanted, NodeId id, Kind kind, DType dtype) {
    for (const auto& [other, holder] : wanted) {
      if (other == id && holder.dtype == dtype) return holder;
    }
    wanted.push_back(
        {id, {kind, dtype, (kind == Kind::kBuffer ? plan_.buffer_count : plan_.total_count)++}});
    return wanted.end()[-1].holder;
  }

  void write(const WantedList& outputs, Phase& phase) const {
    if (outputs.size() == 0) return;
    const auto count = NodeId(program_.nodes.size());
    SmallVector<int, 64> is_needed(count), moved(count);
    for (const auto& [id, holder] : outputs) {
      is_needed[id] = true;
      phase.operands.push_back(holder);
    }
    for (NodeId id = count - 1; id >= 0; --id) {
      const Node& node = program_.nodes[id];
      if (!is_needed[id] || held_[id].kind != Kind::kNone) continue;
      for (int i = 0; i < node.arity(); ++i) is_needed[node.args[i]] = true;
    }
    Program& part = phase.program;
    for (NodeId id = 0; id < count; ++id) {
      const Node& node = program_.nodes[id];
      if (!is_needed[id]) continue;
      if (held_[id].kind != Kind::kNone) {
        moved[id] = part.input(phase.operands.size(), node.dtype);
        phase.operands.push_back(held_[id]);
        continue;
      }
      moved[id] = part.append(node);
      for (int i = 0; i < node.arity(); ++i) part.nodes[moved[id]].args[i] = moved[node.args[i]];
    }
    for (const auto& [id, holder] : outputs) {
      const Node& node = part.nodes[moved[id]];
      const DType dtype = holder.dtype;
      part.outputs.push_back(node.is_step() && node.dtype == dtype
                                 ? moved[id]
                                 : part.step(Op::cast, compute_type(dtype), dtype, {moved[id]}));
    }
  }

  const Program& program_;
  const Loop& loop_;
  RowPlan& plan_;
  SmallVector<Holder, 32> held_;  // for each node
  SmallVector<bool, 32> varies_;  // along the row
  int room_;                      // for buffers among a phase's operands
};

std::ostream& operator<<(std::ostream& out, const Holder& holder) {
  constexpr const char* kNames[] = {"", "operand ", "buffer ", "totals "};
  return out << kNames[int(holder.kind)] << holder.index;
}

void print(std::ostream& out, const char* title, const Phase& phase) {
  if (phase.operands.size() == 0) return;
  out << title << ", on";
  for (const Holder& holder : phase.operands) out << " [" << holder << "]";
  out << "\n" << phase.program;
}

}  // namespace

RowPlan::RowPlan(const Program& program, const Loop& loop, bool keeps_buffers) {
  const SmallVector<int, 32> before = rounds_before(program);
  const int count = *std::max_element(before.begin(), before.end());
  rounds.reserve(count);
  Planner planner(program, loop, keeps_buffers, *this);
  for (int round = 1; round <= count; ++round) planner.add_round(before, round);
  planner.add_outputs();
}

std::ostream& operator<<(std::ostream& out, const RowPlan& plan) {
  constexpr const char* kNames[] = {"sum", "sum of squares", "largest", "largest magnitude",
                                    "least"};
  for (const Round& round : plan.rounds) {
    print(out, "terms", round.terms);
    print(out, "offsets", round.offsets);
    for (const auto& [reducer, terms, totals, offsets] : round.reductions) {
      out << totals << " = " << kNames[reducer] << " of " << terms;
      (offsets.kind == Kind::kNone ? out : out << " less " << offsets) << "\n";
    }
  }
  print(out, "outputs for each element", plan.elements);
  print(out, "outputs for each row", plan.summaries);
  print(out, "totals as outputs", plan.totals);
  return out;
}

}  // namespace elemwise::cpu
