// Writes a recipe out as CUDA source. Each run of each value gets a variable of its own, so a value
// that a thread's runs or rows share is computed once.
#include <optional>
#include <set>
#include <sstream>

#include "cuda/parameters.h"
#include "cuda/recipe.h"
#include "ir/failures.h"

namespace elemwise::cuda {
namespace {

const char* type_name(DType dtype) {
#define X(name, T, ...) #T,
  constexpr const char* kNames[] = {ELEMWISE_DTYPES(X)};
#undef X
  return kNames[int(dtype)];
}

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());  // another might group digits
  (out << ... << parts);
  return out.str();
}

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

class Writer {
 public:
  explicit Writer(const Recipe& recipe)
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

  std::string write() {
    write_head();
    if (tiling_.uses_table) write_table();
    tiling_.order == Rows::kLooped ? write_loop_over_rows() : write_rows();
    line("}");
    return std::move(text_);
  }

 private:
  struct Facts {
    bool along = false;  // it changes along a row
    bool down = false;   // it changes from row to row
    int elements = 1;    // in a run
    int round = 0;       // see passes/rounds.h
    int word = 0;        // of a constant
  };

  // Run `k` of the thread's row `r`.
  struct At {
    int r, k;
  };

  Facts facts_of(const Node& node) const {
    Facts facts;
    facts.word = words_;
    if (node.kind == Node::Kind::kInput) {
      const Form& form = form_of(node);
      return {varies(form, 0, tiling_.row_rank), varies(form, tiling_.row_rank, tiling_.rank),
              tiling_.run / form.unit};
    }
    for (int i = 0; i < node.arity(); ++i) {
      const Facts& of = facts_[node.args[i]];
      facts = {facts.along || of.along, facts.down || of.down,
               std::max(facts.elements, of.elements), std::max(facts.round, of.round)};
    }
    if (reduces_row(node)) return {false, true, 1, facts.round + 1};
    if (node.span != 0) return {true, true, std::max(tiling_.run / node.span, 1), facts.round};
    return facts;
  }

  static bool varies(const Form& form, int begin, int end) {
    return (~form.zero & ((uint64_t{1} << end) - (uint64_t{1} << begin))) != 0;
  }

  int operand_of(const Node& input) const { return output_count_ + input.operand; }
  const Form& form_of(const Node& input) const { return recipe_.forms[operand_of(input)]; }
  NodeId node_count() const { return program_.nodes.size(); }

  template <class... Parts>
  void line(const Parts&... parts) {
    (text_ += joined(parts...)) += '\n';
  }

  At own(NodeId id, At at) const {
    return {facts_[id].down ? at.r : 0, facts_[id].along ? at.k : 0};
  }

  std::string name(NodeId id, At at) const {
    return joined('v', id, '_', own(id, at).r, '_', own(id, at).k);
  }

  static std::string site(At at) { return joined("t.site(", at.r, ", ", at.k, ")"); }

  std::string site_of(NodeId id, At at) const {
    return facts_[id].along ? site(own(id, at)) : joined("t.start(", own(id, at).r, ")");
  }

  bool is_defined(NodeId id, At at) const { return defined_.count(key(id, at)) != 0; }

  std::tuple<NodeId, int, int> key(NodeId id, At at) const {
    return {id, own(id, at).r, own(id, at).k};
  }

  void define(NodeId id, At at, const std::string& expression) {
    line("const auto ", name(id, at), " = ", expression, ";");
    defined_.insert(key(id, at));
  }

  // What `body` defines is unknown after it.
  template <class Body>
  void block(const std::string& heading, Body body) {
    const auto outer = defined_;
    line(heading, " {");
    body();
    line("}");
    defined_ = outer;
  }

  void write_head() {
    const auto uses = [&](auto test) {
      return std::any_of(program_.nodes.begin(), program_.nodes.end(),
                         [&](const Node& node) { return node.is_step() && test(node.op); });
    };
    line("#include \"cuda/kernels/memory.h\"\n#include \"cuda/kernels/steps.h\"");
    if (uses(codes)) line("#include \"cuda/kernels/codes.h\"");
    if (uses([](Op op) { return op == Op::quantize_by || op == Op::dequantize; }))
      line("#include \"cuda/kernels/quantization.h\"");
    if (uses(reduces) || tiling_.order == Rows::kLooped) line("#include \"cuda/kernels/reduce.h\"");
    const Tiling& x = tiling_;
    line("using namespace elemwise::cuda;\nstruct Kernel {\nstatic constexpr Tiling kTiling{",
         x.run, ", ", x.runs, ", ", x.rows, ", ", x.lanes, ", ", x.slots, ", ", x.stack, ", ",
         x.threads, ", ", x.blocks, ", ", x.rank, ", ", x.row_rank, ", {", x.fixed_sizes[0], ", ",
         x.fixed_sizes[1], ", ", x.fixed_sizes[2], "}, Rows(", int(x.order), "), ", x.is_wide, ", ",
         x.is_ragged, ", ", x.has_parts, ", ", x.streams, ", ", x.uses_table, "};");
    line("static constexpr Form kForms[] = {");
    for (const Form& form : recipe_.forms) {
      line("{", form.zero, "u, ", form.one, "u, ", form.joined, "u, ", form.unit, ", ", form.packet,
           ", ", form.partner, ", ", form.is_guarded, ", Role(", int(form.role), ")},");
    }
    line("};\nstatic constexpr int kWords = ", std::max(words_, 1), ";\n};");
    line("extern \"C\" __global__ void __launch_bounds__(", x.threads, ", ", x.blocks,
         ") elemwise_fused(const __grid_constant__ Parameters<Kernel> given) {");
    line("const Thread<Kernel> first(given), t = first;");
  }

  std::string load(NodeId id, const std::string& where) const {
    const Node& input = program_.nodes[id];
    return joined("load<", operand_of(input), ", ", type_name(input.dtype), ">(t, ", where, ")");
  }

  std::string step(NodeId id, At at) const {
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
      return joined("quantize<", type, ", ", result, ", ", node.range.min, ", ", node.range.max,
                    ", ", node.range.ties_away, ">", args);
    }
    if (node.op == Op::dequantize) return joined("dequantize<", result, ">", args);
    if (const char* const format = format_in_bytes(program_, node)) {
      return node.dtype == DType::kUInt8 ? joined("encode<", format, ">", args)
                                         : joined("decode<", format, ", ", result, ">", args);
    }
    if (node.op == Op::cast) return joined("converted_run<", result, ">", args);
    if (node.op == Op::div && node.type == DType::kFloat32 && facts_[id].elements >= 4 &&
        facts_[node.args[1]].elements == 1)
      return joined("divide_run<", result, ">", args);
    return joined("step<formula::", info(node.op).name, "_op, ", type, ", ", result, ">", args);
  }

  void write_input(NodeId id, At at) {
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

  void write_node(NodeId id, At at) {
    const Node& node = program_.nodes[id];
    if (recipe_.is_fixed(node))
      return define(id, at,
                    joined("Loaded<", type_name(node.dtype), ", 1>{", node.element & 255, "}"));
    if (node.kind == Node::Kind::kConstant)
      return define(id, at,
                    joined("t.constant<", type_name(node.dtype), ">(", facts_[id].word, ")"));
    if (!node.is_step()) return write_input(id, at);
    define(id, at, step(id, at));
    if (checks(node.op)) {
      line("assert(holds<", tiling_.run, ">(", site_of(id, at), ", ", name(id, at), ") && \"",
           failure_of(node.op), "\");");
    }
  }

  // Defines some values, and all that they need.
  void compute(const std::vector<NodeId>& wanted, At at) {
    std::vector<bool> is_needed(node_count());
    for (NodeId id : wanted) is_needed[id] = true;
    for (NodeId id = node_count() - 1; id >= 0; --id) {
      is_needed[id] = is_needed[id] && !is_defined(id, at);
      const Node& node = program_.nodes[id];
      for (int i = 0; is_needed[id] && i < node.arity(); ++i) is_needed[node.args[i]] = true;
    }
    for (NodeId id = 0; id < node_count(); ++id) {
      if (is_needed[id]) write_node(id, at);
    }
  }

  // Calls visit(id, at) for each run that a thread loads of the inputs that pass the test.
  template <class Test, class Visit>
  void for_each_load(Test test, Visit visit) {
    for (int r = 0; r < tiling_.rows; ++r) {
      for (int k = 0; k < tiling_.runs; ++k) {
        for (NodeId id = 0; id < node_count(); ++id) {
          const Node& node = program_.nodes[id];
          if (node.kind != Node::Kind::kInput || !test(id)) continue;
          const Role role = form_of(node).role;
          const bool is_own = own(id, {r, k}).r == r && own(id, {r, k}).k == k;
          if (is_own && role != Role::kIota && role != Role::kIotaFromZero &&
              !is_defined(id, {r, k}))
            visit(id, At{r, k});
        }
      }
    }
  }

  // All loads come before their first use, so that they are on their way together. That also puts
  // them before the stores, which may replace them.
  template <class Test>
  void write_loads(Test test) {
    const auto is_guarded = [&](NodeId id) { return form_of(program_.nodes[id]).is_guarded; };
    for_each_load([&](NodeId id) { return test(id) && !is_guarded(id); },
                  [&](NodeId id, At at) { write_node(id, at); });
    for_each_load(is_guarded, [&](NodeId id, At at) {
      // A run that several of the thread's runs share may be wanted by any of them.
      if (!facts_[id].along || (!facts_[id].down && tiling_.rows > 1) ||
          form_of(program_.nodes[id]).role == Role::kTransposed)
        return write_node(id, at);
      compute({recipe_.guard}, at);
      define(id, at,
             load(id, joined("only_if_any(", site(at), ", ", name(recipe_.guard, at), ")")));
    });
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
    const std::vector<bool> is_read = read_by(wanted);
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
      line("const auto t = first.in_slot(", round % 2 ? "given.filled_slots - 1 - " : "", "turn);");
      load_what_is_read();
      each_run();
    });
  }

  // Marks what some values are computed from, short of the reductions of whole rows.
  std::vector<bool> read_by(const std::vector<NodeId>& wanted) const {
    std::vector<bool> is_read(node_count());
    for (NodeId id : wanted) is_read[id] = true;
    for (NodeId id = node_count() - 1; id >= 0; --id) {
      const Node& node = program_.nodes[id];
      for (int i = 0; is_read[id] && !reduces_row(node) && i < node.arity(); ++i)
        is_read[node.args[i]] = true;
    }
    return is_read;
  }

  // Finds, for a step that picks one position of a row, the iota and the value that it compares.
  std::optional<std::pair<NodeId, NodeId>> position_picked_by(const Node& node) const {
    if (!node.is_step() || node.op != Op::where || facts_[node.args[2]].along) return {};
    const Node& test = program_.nodes[node.args[0]];
    if (!test.is_step() || test.op != Op::eq || facts_[test.args[1]].along) return {};
    const Node& iota = program_.nodes[test.args[0]];
    const bool ascends = iota.is_iota && form_of(iota).packet != 0;
    const bool has_one_type =
        iota.dtype == test.type && program_.nodes[test.args[1]].dtype == test.type &&
        program_.nodes[node.args[2]].dtype == node.dtype && node.type == node.dtype;
    return ascends && has_one_type ? std::optional(std::pair(test.args[0], test.args[1]))
                                   : std::nullopt;
  }

  // Where the terms pick one position, as a loss does its class, most runs need not look for it.
  void write_terms(const std::string& total, NodeId terms, At at) {
    const auto take = [&](NodeId id) {
      compute({id}, at);
      line(total, ".take(", at.k, ", ", site(at), ", ", name(id, at), ");");
    };
    const Node& node = program_.nodes[terms];
    const auto picked = position_picked_by(node);
    if (!picked) return take(terms);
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

  const Recipe& recipe_;
  const Program& program_;
  const Tiling& tiling_;
  const int output_count_;
  std::vector<Facts> facts_;
  int words_ = 0, rounds_ = 0;
  std::set<std::tuple<NodeId, int, int>> defined_;
  std::string text_;
};

}  // namespace

std::string generate_source(const Recipe& recipe) { return Writer(recipe).write(); }

}  // namespace elemwise::cuda
