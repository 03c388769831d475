#include "cpu/jit/sweep_plan.h"

#include <utility>

#include "cpu/jit/prefetches.h"
#include "cpu/lower.h"
#include "ir/ceil_div.h"
#include "passes/rounds.h"
#include "passes/shapes.h"

namespace elemwise::cpu::jit {
namespace {

// A value that costs more than this to compute again is kept in a buffer for later sweeps.
constexpr int kWorthKeeping = 3;
// With fewer columns than this, gathering them into whole vectors is faster.
constexpr int64_t kFewestColumns = 8, kFewestInACall = 128;
constexpr int64_t kLargestKept = 1 << 17, kMostMemory = 8 << 20;

// A node that a sweep stores.
struct Sink {
  static constexpr int kBuffer = -1;

  NodeId node;
  int output = kBuffer;
};
using Sinks = SmallVector<Sink>;
using Marks = SmallVector<bool, 128>;

class Planner {
 public:
  Planner(const Program& program, const Loop& loop, const KernelSet& kernels, SweepPlan& plan)
      : program_(program),
        nodes_(program_.nodes),
        loop_(loop),
        kernels_(kernels),
        batch_(plan.batch),
        plan_(plan),
        varying_(varying_dims(program_, loop)),
        held_(nodes_.size()) {
    for (NodeId id = 0; id < count(); ++id) {
      const Node& node = nodes_[id];
      Dims dims = 0;
      for (int i = 0; i < node.arity(); ++i) dims |= dims_[node.args[i]];
      if (node.is_reduction()) dims = batch_.dims & ~reduced_dims(node);
      if (node.kind == Node::Kind::kInput) {
        dims = dims_of_operand(node.operand);
        held_[id] = operand(node.operand, size_of(node.dtype), node.is_iota);
        for (int i = 0; i < output_count(); ++i)
          is_in_place_ |= loop.operands[i].data == loop.operands[node.operand].data;
      }
      dims_.push_back(dims);
    }
  }

  bool run() {
    if (loop_.row_rank == 0 && repeats_costly_steps()) return false;
    const SmallVector<int, 32> rounds = rounds_before(program_);
    for (int round = 1, last = *std::max_element(rounds.begin(), rounds.end()); round <= last;
         ++round) {
      for (NodeId id = 0; id < count(); ++id) {
        if (rounds[id] != round || !accumulates(id) || held_[id]) continue;
        Sinks alike;
        for (NodeId other = id; other < count(); ++other) {
          if (rounds[other] == round && accumulates(other) && dims_[other] == dims_[id])
            alike.push_back({other});
        }
        if (!add_reductions(alike)) return false;
      }
    }
    return add_outputs() && plan_.memory_bytes <= kMostMemory;
  }

  bool is_in_place() const { return is_in_place_; }

 private:
  NodeId count() const { return nodes_.size(); }
  int output_count() const { return program_.outputs.size(); }
  bool is_summed(int output) const { return output >= 0 && program_.summed >> output & 1; }
  bool is_written(int output) const { return written_ >> output & 1; }
  bool packs(NodeId id) const { return nodes_[id].is_step() && nodes_[id].op == Op::pack; }
  bool accumulates(NodeId id) const { return nodes_[id].is_reduction() && !packs(id); }
  Dims dims_of_operand(int index) const { return loop_.varying_dims(index) & batch_.dims; }

  // Across rows, a total is stored in each column that took part in it.
  Dims reduced_dims(const Node& node) const {
    int end = loop_.row_rank;
    while (node.span != 0 && loop_.count_before(end) > node.span) --end;
    return ((1u << end) - 1) & batch_.dims & ~batch_.across;
  }

  // Gives the dimensions that are walked to write an output.
  Dims dims_of_output(int output) const {
    return is_summed(output) || packs(program_.outputs[output]) ? batch_.dims
                                                                : dims_of_operand(output);
  }

  // Tiles can follow each other in an order in which such a step is done once, and batches cannot.
  bool repeats_costly_steps() const {
    constexpr int64_t kOften = 8;
    for (NodeId id = 0; id < count(); ++id) {
      if (!nodes_[id].is_step() || info(nodes_[id].op).cost != Cost::Costly) continue;
      int64_t repeats = 1;
      for (int dim = 0; dim < loop_.rank; ++dim)
        repeats *= varying_[id] >> dim & 1 ? 1 : loop_.sizes[dim];
      if (repeats >= kOften && batch_.count(~dims_[id]) < kOften) return true;
    }
    return false;
  }

  Place operand(int index, int element_size, bool is_iota = false) const {
    Place place{index, 0, element_size, is_iota, {}};
    std::copy_n(loop_.operands[index].strides, batch_.dim + 1, place.strides);
    return place;
  }

  // It has an odd number of lines, so that buffers do not share cache sets, and one to spare.
  int64_t allocate(int64_t bytes) {
    return std::exchange(plan_.memory_bytes, plan_.memory_bytes + (round_up(bytes + 128, 64) | 64));
  }

  // The offset is set once the sweep is certain.
  Place buffer(NodeId id, Dims dims) const {
    Place place{Place::kWorkingMemory, 0, size_of(nodes_[id].dtype), false, {}};
    int64_t stride = place.element_size;
    for (int dim : batch_.order) {
      if (dims >> dim & 1) place.strides[dim] = std::exchange(stride, stride * batch_.sizes[dim]);
    }
    return place;
  }

  Place place_of(Sink sink) const {
    if (sink.output == Sink::kBuffer) return buffer(sink.node, dims_[sink.node]);
    return operand(sink.output,
                   is_summed(sink.output) ? sizeof(double) : size_of(nodes_[sink.node].dtype));
  }

  // Marks the nodes that are read or computed for some. It goes past none that `stops` marks.
  Marks needed_for(const Sinks& sinks, const Marks* stops = nullptr) const {
    Marks is_needed(count());
    for (Sink sink : sinks) is_needed[sink.node] = true;
    for (NodeId id = count() - 1; id >= 0; --id) {
      if (!is_needed[id] || held_[id] || (stops && (*stops)[id])) continue;
      for (int i = 0; i < nodes_[id].arity(); ++i) is_needed[nodes_[id].args[i]] = true;
    }
    return is_needed;
  }

  // Gives for each node the loads and cheap ops that it takes, among those of its own dimensions.
  SmallVector<int, 128> costs() const {
    SmallVector<int, 128> costs;
    for (NodeId id = 0; id < count(); ++id) {
      const Node& node = nodes_[id];
      int cost = held_[id]        ? 1
                 : node.is_step() ? cost_of(node.op) + is_half(node.dtype) * kWorthKeeping
                                  : 0;
      for (int i = 0; !held_[id] && i < node.arity(); ++i)
        cost += dims_[node.args[i]] == dims_[id] ? costs[node.args[i]] : 0;
      costs.push_back(std::min(cost, kWorthKeeping + 1));
    }
    return costs;
  }

  // Says whether what varies along `own` is better computed before a sweep along `dims`.
  bool is_hoisted(Dims own, Dims dims, int cost) const {
    constexpr int64_t kFewestRepeats = 4;
    if (own == dims || batch_.count(own) < kFewestColumns) return false;
    const int64_t repeats = batch_.count(dims & ~own);
    const int first = *std::find_if(batch_.order.begin(), batch_.order.end(),
                                    [&](int dim) { return dims >> dim & 1; });
    if (repeats < kFewestRepeats) return false;
    return own >> first & 1 ? cost > kWorthKeeping || batch_.across != 0 : repeats <= kShortRow;
  }

  void hoist(const Sinks& sinks, Dims dims) {
    const SmallVector<int, 128> cost = costs();
    Marks is_frontier(count());
    for (NodeId id = 0; id < count(); ++id) {
      is_frontier[id] = nodes_[id].is_step() && !nodes_[id].is_reduction() && !held_[id] &&
                        (dims_[id] & ~dims) == 0 && is_hoisted(dims_[id], dims, cost[id]);
    }
    const Marks is_needed = needed_for(sinks, &is_frontier);
    for (NodeId id = 0; id < count(); ++id) {
      if (!is_needed[id] || !is_frontier[id] || held_[id]) continue;
      Sinks alike;
      for (NodeId other = id; other < count(); ++other) {
        if (!is_needed[other] || !is_frontier[other] || held_[other] || dims_[other] != dims_[id])
          continue;
        alike.push_back({other});
        is_frontier[other] = false;
      }
      add_sweep(alike, dims_[id]);
    }
  }

  // Adds the outputs that a sweep computes anyway, and what later sweeps had better not compute
  // again.
  Sinks with_extras(const Sinks& sinks, Dims dims) const {
    Marks is_computed = needed_for(sinks);
    Sinks all = sinks, later;
    const auto sink_of = [&](NodeId id) {
      return std::find_if(all.begin(), all.end(), [&](Sink sink) { return sink.node == id; });
    };
    for (NodeId id = 0; id < count(); ++id) {
      if (accumulates(id) && !held_[id] && sink_of(id) == all.end()) later.push_back({id});
      is_computed[id] &= nodes_[id].is_step() && !held_[id] && dims_[id] == dims;
    }
    for (int i = 0; i < output_count(); ++i) {
      const NodeId id = program_.outputs[i];
      if (is_written(i) ||
          std::any_of(all.begin(), all.end(), [&](Sink x) { return x.output == i; }))
        continue;
      if (is_in_place_ || is_summed(i) || !is_computed[id] || dims_of_output(i) != dims) {
        later.push_back({id});
      } else if (Sink* const same = sink_of(id);
                 same != all.end() && same->output == Sink::kBuffer) {
        same->output = i;
      } else {
        all.push_back({id, i});
      }
    }
    if (batch_.count(dims) > kLargestKept) return all;
    Marks is_known = is_computed;
    for (Sink sink : sinks) is_known[sink.node] = true;
    const Marks is_wanted = needed_for(later, &is_known);
    const SmallVector<int, 128> cost = costs();
    for (NodeId id = 0; id < count(); ++id) {
      if (is_computed[id] && is_wanted[id] && cost[id] > kWorthKeeping && sink_of(id) == all.end())
        all.push_back({id});
    }
    return all;
  }

  // Gives a sweep with its program and places, or nothing if no kernel can compute the sinks.
  std::optional<Sweep> draft(const Sinks& sinks, Dims dims) const {
    Sweep sweep;
    sweep.spec.kernels = &kernels_;
    sweep.dims = dims;
    for (Sink sink : sinks) sweep.places.push_back(place_of(sink));
    Program& part = sweep.spec.program;
    const Marks is_needed = needed_for(sinks);
    SmallVector<NodeId, 128> moved(count());
    for (NodeId id = 0; id < count(); ++id) {
      const Node& node = nodes_[id];
      if (!is_needed[id]) continue;
      if (held_[id]) {
        moved[id] = part.input(sweep.places.size(), node.dtype);
        part.nodes[moved[id]].is_iota = node.is_iota;
        sweep.places.push_back(*held_[id]);
        continue;
      }
      moved[id] = part.append(node);
      if (node.kind == Node::Kind::kConstant) sweep.constants.emplace_back(moved[id], id);
      for (int i = 0; i < node.arity(); ++i) {
        if (packs(node.args[i])) return std::nullopt;
        part.nodes[moved[id]].args[i] = moved[node.args[i]];
      }
    }
    for (Sink sink : sinks) {
      part.summed |= uint32_t{is_summed(sink.output)} << part.outputs.size();
      part.outputs.push_back(moved[sink.node]);
    }
    if (sweep.places.size() > kMostOperands || sinks.size() > 32) return std::nullopt;
    return sweep;
  }

  // Says whether a kernel can write each output where a walk has it.
  bool suits(const Sweep& sweep, const Walk& walk, const Sinks& sinks) const {
    for (size_t i = 0; i < sinks.size(); ++i) {
      const Columns columns = walk.columns[i];
      const NodeId id = sinks[i].node;
      if ((columns == Columns::kDoubled) != packs(id)) return false;
      // An output that is not repeated must not be written once for a whole row, nor the reverse.
      if (!packs(id) && !is_summed(sinks[i].output) && !(accumulates(id) && !held_[id]) &&
          columns == Columns::kRepeated && walk.dims[0] >= 0 && dims_[id] >> walk.dims[0] & 1)
        return false;
    }
    if (loop_.row_rank != 0 || walk.sizes[0] == loop_.element_count()) return true;
    return walk.sizes[0] >= kFewestColumns && (sweep.dims != batch_.dims || walk.rank == 2 ||
                                               walk.sizes[0] * walk.sizes[1] >= kFewestInACall);
  }

  // Says whether some sinks need an input that an earlier sweep has replaced.
  bool reads_replaced(const Sinks& sinks) const {
    if (!is_in_place_ || written_ == 0) return false;
    const Marks is_needed = needed_for(sinks);
    for (NodeId id = 0; id < count(); ++id) {
      if (!is_needed[id] || nodes_[id].kind != Node::Kind::kInput) continue;
      for (int i = 0; i < output_count(); ++i) {
        if (is_written(i) && loop_.operands[i].data == loop_.operands[nodes_[id].operand].data)
          return true;
      }
    }
    return false;
  }

  // Rows of kernels are the `reduced` dimensions, if there are any.
  bool try_sweep(const Sinks& sinks, Dims dims, Dims reduced, bool is_by_elements = false) {
    std::optional<Sweep> sweep = draft(sinks, dims);
    if (!sweep || reads_replaced(sinks)) return false;
    const bool is_across = reduced != 0 && batch_.across != 0;
    sweep->columns = is_across ? batch_.across & batch_.dims : reduced;
    const std::optional<Walk> walk =
        is_by_elements ? walk_by_elements(batch_, sweep->places, dims)
                       : find_walk(loop_, batch_, sweep->places, dims, sweep->columns);
    if (!walk || !suits(*sweep, *walk, sinks) || (is_across && walk->rank != 2)) return false;
    sweep->walk = *walk;
    sweep->is_invariant =
        reduced == 0 && std::all_of(sinks.begin(), sinks.end(), [&](Sink sink) {
          return sink.output == Sink::kBuffer && varying_[sink.node] >> batch_.dim == 0;
        });
    for (size_t i = 0; i < sinks.size(); ++i) {
      const auto [id, output] = sinks[i];
      Place& place = sweep->places[i];
      const bool reduces = accumulates(id) && !held_[id];
      int64_t elements = batch_.count(dims_[id]);
      if (reduces && is_across) elements = kPartials * round_up(elements, kPartials);
      if (reduces && (is_across || walk->sizes[0] > kReducedStretch)) {
        const int64_t stretches = ceil_div(loop_.row_length(), kReducedStretch);
        sweep->parts.push_back(
            allocate(stretches * (is_across ? batch_.extent : 1) * place.element_size));
      }
      if (output == Sink::kBuffer) place.offset = allocate(elements * place.element_size);
      if (output != Sink::kBuffer) written_ |= 1u << output;
      if (!is_summed(output) && !held_[id]) held_[id] = place;
    }
    plan_.sweeps.push_back(std::move(*sweep));
    return true;
  }

  bool add_sweep(const Sinks& sinks, Dims dims, Dims reduced = 0) {
    hoist(sinks, dims);
    return try_sweep(with_extras(sinks, dims), dims, reduced) || try_sweep(sinks, dims, reduced);
  }

  // Terms that are not dense along the row are first stored so.
  bool add_reductions(const Sinks& reductions) {
    const Dims reduced = reduced_dims(nodes_[reductions[0].node]);
    if (reduced == 0) return false;
    if (add_sweep(reductions, batch_.dims, reduced)) return true;
    Sinks terms;
    for (Sink sink : reductions) {
      const NodeId id = nodes_[sink.node].args[0];
      if (dims_[id] != batch_.dims) return false;
      if (!held_[id]) terms.push_back({id});
    }
    return terms.size() != 0 && add_sweep(terms, batch_.dims) &&
           try_sweep(reductions, batch_.dims, reduced);
  }

  // The outputs with the most elements come first, and take others along where that is cheaper.
  bool add_outputs() {
    for (;;) {
      Sinks waiting, alike, all;
      for (int i = 0; i < output_count(); ++i) {
        if (!is_written(i)) waiting.push_back({program_.outputs[i], i});
      }
      if (waiting.size() == 0) return true;
      Dims dims = 0;
      for (Sink sink : waiting) {
        if (batch_.count(dims_of_output(sink.output)) > batch_.count(dims))
          dims = dims_of_output(sink.output);
      }
      hoist(waiting, dims);
      for (Sink sink : waiting) {
        const Dims own = dims_of_output(sink.output);
        if (is_written(sink.output)) continue;
        if (own == dims) alike.push_back(sink);
        // An output with fewer dimensions is written repeatedly, and so would be read when new.
        const bool may_repeat = !is_in_place_ && batch_.across == 0;
        if (own == dims || (may_repeat && (own & ~dims) == 0 && !is_hoisted(own, dims, 0)))
          all.push_back(sink);
      }
      if (alike.size() == 0) continue;
      const bool is_small = dims != batch_.dims;
      if (is_small && batch_.count(dims) < kFewestColumns && try_sweep(alike, dims, 0, true))
        continue;
      if (!try_sweep(all, dims, 0) && !try_sweep(alike, dims, 0) &&
          !((is_small || dims == 0) && try_sweep(alike, dims, 0, true)))
        return false;
    }
  }

  const Program& program_;
  const decltype(Program::nodes)& nodes_;
  const Loop& loop_;
  const KernelSet& kernels_;
  const Batch& batch_;
  SweepPlan& plan_;
  // By node.
  const VaryingDims varying_;
  SmallVector<Dims, 128> dims_;
  std::vector<std::optional<Place>> held_;
  uint32_t written_ = 0;  // a bit for each output
  bool is_in_place_ = false;
};

}  // namespace

std::optional<SweepPlan> plan_sweeps(const Program& program, const Loop& loop,
                                     const KernelSet& kernels, int threads) {
  const std::optional<Batch> batch = choose_batch(program, loop, threads);
  if (!batch) return std::nullopt;
  SweepPlan plan{*batch, {}};
  plan.sweeps.reserve(4);
  Planner planner(program, loop, kernels, plan);
  if (!planner.run()) return std::nullopt;
  add_prefetches(loop, plan);
  for (Sweep& sweep : plan.sweeps) {
    sweep.spec.columns = sweep.walk.columns;
    sweep.spec.columns.resize_uninitialised(sweep.places.size() - sweep.spec.prefetches.size());
    const bool is_cut = sweep.parts.size() != 0 && batch->across == 0;
    const int64_t cols = sweep.walk.sizes[0];
    sweep.spec.fit(is_cut ? kReducedStretch : cols, is_cut ? cols : sweep.walk.last_sizes[0],
                   !planner.is_in_place());
  }
  return plan;
}

}  // namespace elemwise::cpu::jit
