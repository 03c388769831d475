// Writes a recipe out as CUDA source: the kernel's heading, and its loops over rows and rounds.
#include "cuda/value_writer.h"
#include "ir/failures.h"

namespace elemwise::cuda {
namespace {

using Kind = Algorithm::Kind;

class KernelWriter : ValueWriter {
 public:
  explicit KernelWriter(const Recipe& recipe) : ValueWriter(recipe) {}

  std::string write() {
    write_includes();
    write_heading();
    recipe_.algorithm.kind == Kind::kProgram ? write_program() : write_call();
    line("}");
    return std::move(text_);
  }

 private:
  void write_includes() {
    const auto include = [&](const char* name) { line("#include \"cuda/kernels/", name, ".h\""); };
    const Kind kind = recipe_.algorithm.kind;
    if (kind != Kind::kProgram) return include(kind == Kind::kScan ? "scan" : "look_up");
    const auto uses = [&](auto test) {
      return std::any_of(program_.nodes.begin(), program_.nodes.end(),
                         [&](const Node& node) { return node.is_step() && test(node.op); });
    };
    if (recipe_.is_batched) include("batch");
    include("memory");
    include("steps");
    if (uses(codes)) include("codes");
    if (uses([](Op op) { return op == Op::quantize_by || op == Op::dequantize; }))
      include("quantization");
    if (uses(reduces) || tiling_.order == Rows::kLooped) include("reduce");
  }

  void write_heading() {
    const Tiling& x = tiling_;
    line("using namespace elemwise::cuda;\nstruct Kernel {\nstatic constexpr Tiling kTiling{",
         x.run, ", ", x.runs, ", ", x.rows, ", ", x.lanes, ", ", x.slots, ", ", x.stack, ", ",
         x.threads, ", ", x.blocks, ", ", x.digits, ", ", x.digit_bits, ", ", x.rank, ", ",
         x.row_rank, ", {", x.fixed_sizes[0], ", ", x.fixed_sizes[1], ", ", x.fixed_sizes[2],
         "}, Rows(", int(x.order), "), ", x.is_wide, ", ", x.is_ragged, ", ", x.has_parts, ", ",
         x.streams, ", ", x.uses_table, "};");
    line("static constexpr Form kForms[] = {");
    for (const Form& form : recipe_.forms) {
      line("{", form.zero, "u, ", form.one, "u, ", form.minus_one, "u, ", form.joined, "u, ",
           form.unit, ", ", form.packet, ", ", form.partner, ", ", form.is_guarded, ", Role(",
           int(form.role), ")},");
    }
    line("};\nstatic constexpr int kWords = ", std::max(words_, 1), ";\n};");
    line("extern \"C\" __global__ void __launch_bounds__(", x.threads, ", ", x.blocks,
         ") elemwise_fused(const __grid_constant__ ",
         recipe_.is_batched ? "Batch<Parameters<Kernel>> batch" : "Parameters<Kernel> given",
         ") {");
  }

  // A scan or a look-up is one template, which takes the types of the operands.
  void write_call() {
    const auto [kind, op] = recipe_.algorithm;
    const size_t count = kind == Kind::kScan && op != Scan::Op::kRecurrence ? 2 : 3;
    std::string types;
    for (size_t i = 0; i < count; ++i) types += joined(", ", type_name(recipe_.dtypes[i]));
    if (kind == Kind::kScan) {
      constexpr const char* kOps[] = {"Sum",     "Product",   "Maximum",
                                      "Minimum", "LogSumExp", "Recurrence"};
      return line("scan<Kernel, scans::", kOps[int(op)], types, ">(given);");
    }
    line("const bool is_in_range = ", kind == Kind::kGather ? "gather" : "scatter_add", "<Kernel",
         types, ">(given);");
    line("assert(is_in_range && \"", failure_of(Op::check_index), "\");");
  }

  void write_program() {
    if (recipe_.is_batched) {
      line("const uint32_t job = batch.job_of(blockIdx.x);");
      line("const Parameters<Kernel>& given = batch.jobs[job];");
    }
    line("const Thread<Kernel> first(given, blockIdx.x",
         recipe_.is_batched ? " - batch.first_blocks[job]" : "", "), t = first;");
    if (tiling_.uses_table) write_table();
    tiling_.order == Rows::kLooped ? write_loop_over_rows() : write_rows();
  }

  NodeId table_input() const {
    NodeId id = 0;
    while (program_.nodes[id].is_step() || !(facts_[id].along || facts_[id].down)) ++id;
    return id;
  }

  // Each thread of the block works out one entry. The other inputs have one value.
  void write_table() {
    const NodeId input = table_input(), output = program_.outputs[0];
    write_loads([&](NodeId id) { return id == input; });
    line("__shared__ ", type_name(program_.nodes[output].dtype), " table[256];");
    block("", [&] {
      defined_.clear();
      define(
          input, {},
          joined("Loaded<", type_name(program_.nodes[input].dtype), ", 1>{uint8_t(threadIdx.x)}"));
      for (NodeId id = 0; id < node_count(); ++id) {
        if (id != input && program_.nodes[id].kind == Node::Kind::kInput)
          define(id, {}, load(id, "Thread<Kernel>::Site{0, 0, 1}"));
      }
      compute({output}, {});
      line("table[threadIdx.x] = ", name(output, {}), "[0];");
    });
    line("__syncthreads();");
    for (int r = 0; r < tiling_.rows; ++r) {
      for (int k = 0; k < tiling_.runs; ++k) {
        if (!is_defined(output, {r, k}))
          define(output, {r, k}, joined("look_up(table, ", name(input, {r, k}), ")"));
      }
    }
  }

  // Writes `body` for each of the thread's runs in row `r`, and then `after`. A row that is not
  // held is read again, in the other direction than last time, so that the cache still has its
  // start.
  template <class After, class Body>
  void walk_row(int r, int round, const std::vector<NodeId>& wanted, Body body, After after) {
    const auto each_run = [&] {
      for (int k = 0; k < tiling_.runs; ++k) body(At{r, k});
      after();
    };
    const std::vector<bool> is_read =
        sources_of(wanted, [&](NodeId id) { return reduces_row(program_.nodes[id]); });
    const auto load_what_is_read = [&] { write_loads([&](NodeId id) { return is_read[id]; }); };
    // What is known of the row comes first, while loads are on their way.
    std::vector<NodeId> of_row;
    for (NodeId id = 0; id < node_count() && rounds_ != 0; ++id) {
      if (!facts_[id].along && facts_[id].round <= round) of_row.push_back(id);
    }
    if (!tiling_.streams) load_what_is_read();
    compute(of_row, {r, 0});
    if (!tiling_.streams) return each_run();
    line("#pragma unroll 1");
    block("for (int turn = first.slot; turn < given.filled_slots; turn += given.warps)", [&] {
      const std::string moved =
          joined("first.in_slot(", round % 2 ? "given.filled_slots - 1 - " : "", "turn)");
      const auto write_turn = [&](const char* kind) {
        line("const auto t = ", moved, kind, ";");
        load_what_is_read();
        each_run();
      };
      // A loss is bound by its instructions, and a run that may be short costs many. So the turn is
      // written twice, and only the row's last stretch takes the one that tests its bounds.
      if (!tiling_.is_ragged || !picks_a_position()) return write_turn("");
      block("if (" + moved + ".fills_slot())", [&] { write_turn(".as_filled()"); });
      block("else", [&] { write_turn(""); });
    });
  }

  bool picks_a_position() const {
    return std::any_of(program_.nodes.begin(), program_.nodes.end(),
                       [&](const Node& node) { return position_picked_by(node).has_value(); });
  }

  // Where the terms pick one position, as a loss does its class, most runs need not look for it.
  void write_terms(const std::string& total, NodeId terms, At at) {
    const auto take = [&](NodeId id) {
      compute({id}, at);
      line(total, ".take(", at.k, ", ", site(at), ", ", name(id, at), ");");
    };
    const Node& node = program_.nodes[terms];
    const auto picked = position_picked_by(node);
    if (!picked || facts_[node.args[2]].along || node.type != node.dtype ||
        program_.nodes[node.args[2]].dtype != node.dtype)
      return take(terms);
    compute({picked->first, picked->second, node.args[1], node.args[2]}, at);
    take(node.args[2]);
    const std::string compared = name(picked->first, at) + ", " + name(picked->second, at);
    block("if (ELEMWISE_UNLIKELY(may_be_among(" + compared + ")))", [&] {
      line("keep_branch();");
      take(terms);
    });
  }

  void write_round(int r, int round) {
    std::vector<NodeId> reductions, terms;
    // A loop over rows takes turns with two sets of slots, and so needs no second barrier.
    const bool is_looped = tiling_.order == Rows::kLooped, has_slots = tiling_.slots > 1;
    const auto total = [&](NodeId id) { return joined("total", id, '_', r); };
    const auto slots = [&](NodeId id) {
      return joined("slots", id, '_', r, is_looped ? "[turn & 1]" : "[0]");
    };
    for (NodeId id = 0; id < node_count(); ++id) {
      const Node& node = program_.nodes[id];
      if (!reduces_row(node) || facts_[id].round != round + 1) continue;
      reductions.push_back(id);
      terms.push_back(node.args[0]);
      line("Total<reducer::", info(node.op).name, "_op, ", type_name(node.type),
           ", Thread<Kernel>> ", total(id), ";");
      if (has_slots)
        line("__shared__ decltype(", total(id), ")::Slots slots", id, '_', r, "[", 1 + is_looped,
             "];");
    }
    const auto take = [&](At at) {
      for (NodeId id : reductions) write_terms(total(id), program_.nodes[id].args[0], at);
    };
    walk_row(r, round, terms, take, [&] {
      if (!has_slots) return;
      for (NodeId id : reductions)
        line("const auto own_", total(id), " = ", total(id), ".of_warp(t);");
      for (NodeId id : reductions)
        line(total(id), ".share(t, own_", total(id), ", ", slots(id), ");");
    });
    if (has_slots) line("__syncthreads();");
    for (NodeId id : reductions)
      define(id, {r, 0},
             total(id) + (has_slots ? ".of_block(t, " + slots(id) + ")" : ".of_warp(t)"));
  }

  void write_output(int i, At at) {
    const Form& form = recipe_.forms[i];
    const NodeId id = program_.outputs[i];
    std::string value = name(id, at);
    if (form.role == Role::kSecondOfPair) return;
    if (form.role == Role::kColumnSums)
      return line("add_to_columns(sums", i, '_', at.k, ", ", site(at), ", ", value, ");");
    if (form.role == Role::kFirstOfPair) {
      value = joined("paired<", type_name(twice_as_wide(program_.nodes[id].dtype)), ", ",
                     tiling_.run, ">(", value, ", ", name(program_.outputs[form.partner], at), ")");
    }
    line("store<", i, ">(t, ", site(at), ", ", value, ");");
  }

  void write_outputs(int r) {
    std::vector<int> along;
    std::vector<NodeId> wanted;
    // A value that several lanes share may replace an input, which all of them must have read.
    if (program_.has_reductions()) line("__syncwarp();");
    for (int i = 0; i < output_count_; ++i) {
      const NodeId id = program_.outputs[i];
      const Form& form = recipe_.forms[i];
      if (form.role == Role::kOfParts) {
        line("store_of_part<", i, ">(t, ", site({r, 0}), ", ", name(id, {r, 0}), ");");
      } else if (varies(form, 0, tiling_.row_rank) || facts_[id].along) {
        along.push_back(i);
        wanted.push_back(id);
      } else {
        compute({id}, {r, 0});
        write_output(i, {r, 0});
      }
    }
    if (along.empty()) return;
    const auto write = [&](At at) {
      // Computing with the zeros past the end would take a division's slow path.
      if (!program_.has_reductions() && tiling_.order != Rows::kLooped)
        line("if (", site(at), ".count == 0) return;");
      if (tiling_.streams && at.k == 0 && program_.has_spans()) line("__syncwarp();");
      compute(wanted, at);
      for (int i : along) {
        write_output(i, at);
      }
    };
    walk_row(r, rounds_, wanted, write, [] {});
  }

  void write_rows() {
    // What all rows share comes from the cache, and need take no registers until it is used.
    const auto is_down = [](const Form& form) {
      return form.role == Role::kMemory && form.zero == 0;
    };
    const bool shares_late =
        rounds_ != 0 && std::any_of(recipe_.forms.begin(), recipe_.forms.end(), is_down);
    write_loads([&](NodeId id) {
      return !facts_[id].along || (!tiling_.streams && (facts_[id].down || !shares_late));
    });
    for (int r = 0; r < tiling_.rows; ++r) {
      for (int round = 0; round < rounds_; ++round) write_round(r, round);
      write_outputs(r);
    }
  }

  template <class Visit>
  void for_each_column_sum(Visit visit) {
    for (int i = 0; i < output_count_; ++i) {
      for (int k = 0; k < tiling_.runs && recipe_.forms[i].role == Role::kColumnSums; ++k)
        visit(i, k, joined("sums", i, '_', k));
    }
  }

  // Few threads fit beside the sums. So where they wait for each other's reductions, they load the
  // next rows meanwhile.
  void write_loop_over_rows() {
    for_each_column_sum([&](int i, int, const std::string& sums) {
      line("Values<", type_name(program_.nodes[program_.outputs[i]].dtype), ", ", tiling_.run, "> ",
           sums, "{};");
    });
    write_loads([&](NodeId id) { return !facts_[id].down; });
    const auto is_early = [&](NodeId id) { return facts_[id].down && rounds_ != 0; };
    for_each_load(is_early, [&](NodeId id, At at) {
      line("auto next_", name(id, at), " = ", load(id, site_of(id, at)), ";");
    });
    line("#pragma unroll 1");
    block(joined("for (int turn = 0; turn * ", tiling_.rows, " < given.depth; ++turn)"), [&] {
      line("const auto t = first.further_down(turn * ", tiling_.rows, ");");
      for_each_load(is_early, [&](NodeId id, At at) {
        define(id, at, "next_" + name(id, at));
        line("next_", name(id, at), " = ", load(id, site_of(id, {at.r + tiling_.rows, at.k})), ";");
      });
      write_rows();
    });
    for_each_column_sum([&](int i, int k, const std::string& sums) {
      line("store<", i, ">(t, ", site({0, k}), ", ", sums, ");");
    });
  }
};

}  // namespace

std::string generate_source(const Recipe& recipe) { return KernelWriter(recipe).write(); }

}  // namespace elemwise::cuda
