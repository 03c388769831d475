// Writes the values of a program as CUDA source. Each run of each value gets a variable of its own,
// so a value that a thread's runs or rows share is computed once.
#pragma once

#include <optional>
#include <set>
#include <sstream>

#include "cuda/recipe.h"

namespace elemwise::cuda {

const char* type_name(DType dtype);

template <class... Parts>
std::string joined(const Parts&... parts) {
  std::ostringstream out;
  out.imbue(std::locale::classic());  // another might group digits
  (out << ... << parts);
  return out.str();
}

// It knows which values the text so far defines. A subclass writes the loops around them.
class ValueWriter {
 protected:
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

  explicit ValueWriter(const Recipe& recipe);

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

  // Finds, for a step that picks one position of a row, the positions and the value that it
  // compares.
  std::optional<std::pair<NodeId, NodeId>> position_picked_by(const Node& node) const;

  std::string load(NodeId id, const std::string& where) const;
  void write_node(NodeId id, At at);
  // Defines some values, and all that they need.
  void compute(const std::vector<NodeId>& wanted, At at);

  // Marks some values, and what they are computed from, but for the arguments of those where it
  // stops.
  template <class Stops>
  std::vector<bool> sources_of(const std::vector<NodeId>& wanted, Stops stops) const {
    std::vector<bool> is_marked(node_count());
    for (NodeId id : wanted) is_marked[id] = true;
    for (NodeId id = node_count() - 1; id >= 0; --id) {
      if (!is_marked[id] || stops(id)) continue;
      const Node& node = program_.nodes[id];
      for (int i = 0; i < node.arity(); ++i) is_marked[node.args[i]] = true;
    }
    return is_marked;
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

  const Recipe& recipe_;
  const Program& program_;
  const Tiling& tiling_;
  const int output_count_;
  std::vector<Facts> facts_;
  int words_ = 0, rounds_ = 0;
  std::set<std::tuple<NodeId, int, int>> defined_;
  std::string text_;

 private:
  Facts facts_of(const Node& node) const;
  bool ascends_in_runs(const Node& node) const;
  std::string step(NodeId id, At at) const;
  void write_input(NodeId id, At at);
};

}  // namespace elemwise::cuda
