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

// Along rows this long, a phase itself computes only once what stays the same.
constexpr int64_t kLongRow = 64;

class Planner {
 public:
  Planner(const Program& program, const Loop& loop, bool keeps_buffers, RowPlan& plan)
      : program_(program), loop_(loop), plan_(plan) {
    int used = loop.operand_count;
    for (const Node& node : program.nodes) {
      const bool is_input = node.kind == Node::Kind::kInput;
      int first_dim = is_input ? loop.first_varying_dim(node.operand) : loop.row_rank;
      for (int i = 0; i < node.arity() && !node.is_reduction(); ++i)
        first_dim = std::min(first_dim, first_dims_[node.args[i]]);
      while (node.span != 0 && loop.count_before(first_dim) > node.span) --first_dim;
      first_dims_.push_back(first_dim);
      held_.push_back(holder_of_input(node, first_dim));
      used += node.is_reduction();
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
      const Holder totals = holder_in(known, id, first_dims_[id], node.type);
      if (node.op == Op::sum && is_offset(source, node.type)) {
        const NodeId* const args = program_.nodes[source].args;
        round.reductions.push_back({reducer,
                                    held_[args[0]],
                                    totals,
                                    holder_in(offsets, args[1], loop_.row_rank, node.type),
                                    {}});
      } else if (const int factor = reducer == kSum ? factor_in(source, node.type) : -1;
                 factor >= 0 && room_-- > 0) {
        const NodeId* const args = program_.nodes[source].args;
        round.reductions.push_back({kSumOfProducts,
                                    terms_of(args[1 - factor], node.type, buffered),
                                    totals,
                                    terms_of(args[factor], node.type, buffered),
                                    {}});
      } else {
        round.reductions.push_back(
            {reducer, terms_of(source, node.type, buffered), totals, {}, {}});
      }
      join_moments(round.reductions);
    }
    add_phases(offsets, round.phases);
    add_phases(buffered, round.phases);
    for (const auto& [id, holder] : buffered) {
      if (holder.dtype == program_.nodes[id].dtype && room_-- > 0) held_[id] = holder;
    }
    for (const auto& [id, holder] : known) held_[id] = holder;
  }

  void add_outputs() {
    if (lies_across_rows(0)) forget_gathered_inputs();
    for (int first_dim = 0; first_dim <= loop_.row_rank; ++first_dim) {
      // A total is copied in a phase of its own, so that the others do not have it as an output
      // too.
      WantedList computed, totals;
      for (int i = 0; i < int(program_.outputs.size()); ++i) {
        const NodeId id = program_.outputs[i];
        const Node& node = program_.nodes[id];
        const bool is_summed = program_.summed >> i & 1;
        if ((is_summed ? 0 : loop_.first_varying_dim(i)) != first_dim) continue;
        (node.is_reduction() ? totals : computed)
            .push_back({id, {Kind::kOperand, node.dtype, i, first_dim, false, is_summed}});
      }
      add_phases(computed, plan_.outputs);
      add_phases(totals, plan_.outputs);
    }
  }

 private:
  // A kernel can square its terms, or take their magnitudes, as it reads them.
  std::pair<Reducer, NodeId> reducer_of(const Node& node) const {
    if (node.op == Op::pack) return {kPack, node.args[0]};
    const Node& source = program_.nodes[node.args[0]];
    if (source.is_step() && source.type == node.type && source.dtype == node.type) {
      const bool squares = short_form(program_, source) == Op::square ||
                           (source.op == Op::mul && source.args[0] == source.args[1]);
      if (node.op == Op::sum && squares) return {kSumOfSquares, source.args[0]};
      if (node.op == Op::amax && source.op == Op::abs) return {kLargestMagnitude, source.args[0]};
    }
    return {node.op == Op::sum ? kSum : node.op == Op::amax ? kLargest : kLeast, node.args[0]};
  }

  bool lies_across_rows(int operand) const {
    const int64_t* const strides = loop_.operands[operand].strides;
    return std::any_of(strides + 1, strides + loop_.rank, [&](int64_t stride) {
      return stride != 0 && std::abs(stride) < std::abs(strides[0]);
    });
  }

  // A copy that was transposed for the reductions would have to be transposed back.
  void forget_gathered_inputs() {
    for (NodeId id = 0; id < NodeId(held_.size()); ++id) {
      const Node& node = program_.nodes[id];
      const bool is_cast = node.is_step() && node.op == Op::cast;
      const Node& source = is_cast ? program_.nodes[node.args[0]] : node;
      if (held_[id].kind == Kind::kBuffer && source.kind == Node::Kind::kInput &&
          lies_across_rows(source.operand))
        held_[id] = holder_of_input(node, first_dims_[id]);
    }
  }

  static Holder holder_of_input(const Node& node, int first_dim) {
    if (node.kind != Node::Kind::kInput) return {};
    return {Kind::kOperand, node.dtype, node.operand, first_dim, node.is_iota};
  }

  bool has_dense_rows(const Holder& holder) const {
    if (holder.kind != Kind::kOperand) return holder.kind == Kind::kBuffer && holder.first_dim == 0;
    if (holder.is_iota) return false;
    int64_t stride = size_of(holder.dtype);
    for (int dim = 0; dim < loop_.row_rank; stride *= loop_.sizes[dim++]) {
      if (loop_.operands[holder.index].strides[dim] != stride) return false;
    }
    return true;
  }

  Holder terms_of(NodeId id, DType type, WantedList& buffered) {
    const DType own = program_.nodes[id].dtype;
    const bool is_read =
        compute_type(own) == type || (own == DType::kInt8 && type == DType::kUInt8);
    const DType dtype = is_read ? own : type;
    if (own == dtype && has_dense_rows(held_[id])) return held_[id];
    return holder_in(buffered, id, 0, dtype);
  }

  // Whether a node is a row in memory less one value, as the distances from a mean are.
  bool is_offset(NodeId id, DType type) const {
    const Node& node = program_.nodes[id];
    if (!node.is_step() || node.op != Op::sub || node.type != type || node.dtype != type)
      return false;
    const Holder& row = held_[node.args[0]];
    return has_dense_rows(row) && compute_type(row.dtype) == type &&
           first_dims_[node.args[1]] == loop_.row_rank;
  }

  // If a node is a product that a reducing kernel should take, which argument is to be its factors.
  // Buffering that costs no more than buffering the product, and later phases can read it again.
  int factor_in(NodeId id, DType type) const {
    const Node& node = program_.nodes[id];
    if (!node.is_step() || node.op != Op::mul || node.type != type || node.dtype != type ||
        is_held(id))
      return -1;
    const auto is_buffered = [&](NodeId arg) {
      const Node& source = program_.nodes[arg];
      return source.is_step() && source.dtype == type && first_dims_[arg] == 0;
    };
    for (int factor : {0, 1}) {
      const NodeId other = node.args[1 - factor];
      const bool is_read =
          has_dense_rows(held_[other]) && compute_type(program_.nodes[other].dtype) == type;
      if (is_buffered(node.args[factor]) && (is_read || is_buffered(other))) return factor;
    }
    return -1;
  }

  // If the last reduction and an earlier one sum the same terms and their squares, they become one.
  static void join_moments(SmallVector<Reduction, 4>& reductions) {
    const Reduction& last = reductions.end()[-1];
    for (Reduction& earlier : reductions) {
      const auto [least, most] = std::minmax(earlier.reducer, last.reducer);
      if (least != kSum || most != kSumOfSquares || !earlier.terms.is(last.terms) ||
          !earlier.others.is(last.others))
        continue;
      const bool is_sum = earlier.reducer == kSum;
      earlier = {kMoments, last.terms, is_sum ? earlier.totals : last.totals, last.others,
                 is_sum ? last.totals : earlier.totals};
      return reductions.pop_back();
    }
  }

  Holder holder_in(WantedList& wanted, NodeId id, int first_dim, DType dtype) {
    for (const auto& [other, holder] : wanted) {
      if (other == id && holder.dtype == dtype) return holder;
    }
    wanted.push_back({id, first_dim == loop_.row_rank
                              ? Holder{Kind::kTotals, dtype, plan_.total_count++, first_dim}
                              : Holder{Kind::kBuffer, dtype, plan_.buffer_count++, first_dim}});
    return wanted.end()[-1].holder;
  }

  bool is_held(NodeId id) const { return held_[id].kind != Kind::kNone; }

  SmallVector<int, 64> needed_for(const WantedList& outputs) const {
    SmallVector<int, 64> is_needed(program_.nodes.size());
    for (const auto& [id, holder] : outputs) is_needed[id] = true;
    for (NodeId id = program_.nodes.size() - 1; id >= 0; --id) {
      const Node& node = program_.nodes[id];
      for (int i = 0; is_needed[id] && !is_held(id) && i < node.arity(); ++i)
        is_needed[node.args[i]] = true;
    }
    return is_needed;
  }

  // What is the same along a span or a short row is first computed in a phase of its own.
  void add_phases(const WantedList& outputs, std::vector<Phase>& phases) {
    if (outputs.size() == 0) return;
    const int own = outputs[0].holder.first_dim;
    const int last = loop_.row_rank - (loop_.row_length() >= kLongRow * loop_.count_before(own));
    for (int first_dim = own + 1; first_dim <= last; ++first_dim) {
      const SmallVector<int, 64> is_needed = needed_for(outputs);
      WantedList hoisted;
      for (NodeId id = 0; id < NodeId(is_needed.size()); ++id) {
        const Node& user = program_.nodes[id];
        for (int i = 0; is_needed[id] && !is_held(id) && first_dims_[id] <= own && i < user.arity();
             ++i) {
          const NodeId arg = user.args[i];
          if (program_.nodes[arg].is_step() && !is_held(arg) && first_dims_[arg] == first_dim &&
              room_-- > 0)
            holder_in(hoisted, arg, first_dim, program_.nodes[arg].dtype);
        }
      }
      add_phases(hoisted, phases);
      for (const auto& [id, holder] : hoisted) held_[id] = holder;
    }
    write(outputs, phases.emplace_back());
  }

  void write(const WantedList& outputs, Phase& phase) const {
    const auto count = NodeId(program_.nodes.size());
    const SmallVector<int, 64> is_needed = needed_for(outputs);
    SmallVector<int, 64> moved(count);
    for (const auto& [id, holder] : outputs) phase.operands.push_back(holder);
    Program& part = phase.program;
    for (NodeId id = 0; id < count; ++id) {
      const Node& node = program_.nodes[id];
      if (!is_needed[id]) continue;
      if (is_held(id)) {
        moved[id] = part.input(phase.operands.size(), node.dtype);
        part.nodes[moved[id]].is_iota = held_[id].is_iota;
        phase.operands.push_back(held_[id]);
        continue;
      }
      moved[id] = part.append(node);
      // The reduction that allows a shorter form is not in the phase.
      if (node.op == Op::exp) part.nodes[moved[id]].op = short_form(program_, node);
      for (int i = 0; i < node.arity(); ++i) part.nodes[moved[id]].args[i] = moved[node.args[i]];
    }
    for (const auto& [id, holder] : outputs) {
      const Node& node = part.nodes[moved[id]];
      const DType dtype = holder.dtype;
      part.summed |= uint32_t{holder.is_summed} << part.outputs.size();
      part.outputs.push_back(node.is_step() && node.dtype == dtype
                                 ? moved[id]
                                 : part.step(Op::cast, compute_type(dtype), dtype, {moved[id]}));
    }
  }

  const Program& program_;
  const Loop& loop_;
  RowPlan& plan_;
  SmallVector<Holder, 32> held_;     // for each node
  SmallVector<int, 32> first_dims_;  // as a Holder has it
  int room_;                         // for buffers among a phase's operands
};

std::ostream& operator<<(std::ostream& out, const Holder& holder) {
  constexpr const char* kNames[] = {"", "operand ", "buffer ", "totals "};
  return out << (holder.is_summed ? "summed into " : "") << kNames[int(holder.kind)]
             << holder.index;
}

std::ostream& operator<<(std::ostream& out, const std::vector<Phase>& phases) {
  for (const Phase& phase : phases) {
    out << "phase from dimension " << phase.first_dim() << ", on";
    for (const Holder& holder : phase.operands) out << " [" << holder << "]";
    out << "\n" << phase.program;
  }
  return out;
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
  constexpr const char* kNames[] = {"sum",     "sum of squares",    "sum",   "moments",
                                    "largest", "largest magnitude", "least", "packing"};
  for (const Round& round : plan.rounds) {
    out << round.phases;
    for (const auto& [reducer, terms, totals, others, squares] : round.reductions) {
      out << totals;
      if (reducer == kMoments) out << " and " << squares;
      out << " = " << kNames[reducer] << " of " << terms;
      if (others.kind != Kind::kNone)
        out << (reducer == kSumOfProducts ? " times " : " less ") << others;
      out << "\n";
    }
  }
  return out << plan.outputs;
}

}  // namespace elemwise::cpu
