// Writes a recipe out as the `Steps` of cuda/kernels/fused.h, or of rows.h.
#include <sstream>
#include <vector>

#include "cuda/fused/recipe.h"
#include "ir/failures.h"

namespace elemwise::cuda {
namespace {

constexpr int kStepsPerOpaqueZero = 32;

const char* type_name(DType dtype) {
#define X(name, T, ...) #T,
  constexpr const char* kNames[] = {ELEMWISE_DTYPES(X)};
#undef X
  return kNames[int(dtype)];
}

std::ostream& operator<<(std::ostream& out, const Recipe::Value& value) {
  if (value.kind == Node::Kind::kConstant)
    return out << "constant_at<" << type_name(value.dtype) << ">(constants + " << value.position
               << ")";
  return out << (value.kind == Node::Kind::kInput ? "x" : "v") << value.position;
}

std::ostream& operator<<(std::ostream& out, const Recipe::Step& step) {
  if (step.op == Op::quantize) {
    out << "quantize_step<";
  } else {
    out << "step<formula::" << info(step.op).name << "_op, ";
  }
  out << type_name(step.type) << ", " << type_name(step.result.dtype) << ">(";
  for (int i = 0; i < info(step.op).arity; ++i) out << (i == 0 ? "" : ", ") << step.args[i];
  return out << ")";
}

// Threads also compute elements past the ends of their operands, which must not fail a check.
// `exists` is the source of the condition that tells them apart.
void write_step(std::ostream& out, const Recipe::Step& step, const char* exists) {
  out << "const auto " << step.result << " = " << step << ";\n";
  if (checks(step.op)) {
    out << "if (" << exists << ") assert(" << step.result << " && \"" << failure_of(step.op)
        << "\");\n";
  }
}

void write_chunks(std::ostream& out, const char* name, const SmallVector<Recipe::Value>& operands) {
  out << "  using " << name << " = Chunks<kElements";
  for (const Recipe::Value& operand : operands) out << ", " << size_of(operand.dtype);
  out << ">;\n";
}

void write_steps(std::ostream& out, const Recipe& recipe) {
  const BodyShape body = recipe.body_shape();
  out << "struct Steps {\n"
      << "  static constexpr int kElements = " << body.elements
      << ", kUnroll = " << body.chunks_per_block / kThreads
      << ", kStagedSize = " << body.staged_size << ";\n"
      << "  static constexpr int kConstantWords = " << recipe.constants.size() << ";\n"
      << "  static constexpr bool kIsLong = " << recipe.is_long() << ";\n"
      << "  static constexpr uint32_t kIotas = " << recipe.iotas << ";\n";
  write_chunks(out, "Outputs", recipe.outputs);
  write_chunks(out, "Inputs", recipe.inputs);
  out << "  static ELEMWISE_INLINE void apply(const uint64_t* in, uint64_t* out, "
         "const uint32_t* constants, bool exists) {\n";
  for (const Recipe::Value& input : recipe.inputs) {
    out << "    const auto " << input << " = from_raw<" << type_name(input.dtype) << ">(in["
        << input.position << "]);\n";
  }
  for (const Recipe::Step& step : recipe.steps) {
    if (step.result.position % kStepsPerOpaqueZero == 0 && recipe.is_long())
      out << "    constants += opaque_zero();\n";
    write_step(out << "    ", step, "exists");
  }
  for (size_t i = 0; i < recipe.outputs.size(); ++i)
    out << "    out[" << i << "] = to_raw(" << recipe.outputs[i] << ");\n";
  out << "  }\n};\n";
}

// Each round of reductions is a loop over the row, and the outputs are one more. What is the same
// along a row stands between the loops. The rest is computed again in each loop that needs it.
class RowWriter {
 public:
  RowWriter(std::ostream& out, const Recipe& recipe) : out_(out), recipe_(recipe) {
    for (const Recipe::Step& step : recipe.steps) {
      Facts facts{0, false};
      for (int i = 0; i < info(step.op).arity; ++i) {
        facts.round = std::max(facts.round, of(step.args[i]).round);
        facts.varies |= of(step.args[i]).varies;
      }
      steps_.push_back(ends_round(step) ? Facts{facts.round + 1, false}
                       : step.span != 0 ? Facts{facts.round, true}
                                        : facts);
      rounds_ = std::max(rounds_, steps_.back().round);
    }
  }

  void write() {
    const Recipe::Rows& rows = recipe_.rows;
    out_ << "struct Steps {\n  static constexpr int kOperands = "
         << recipe_.outputs.size() + recipe_.inputs.size()
         << ", kConstantWords = " << recipe_.constants.size() << ", kRank = " << rows.rank
         << ", kRowRank = " << rows.row_rank << ", kGroup = " << rows.group << ";\n"
         << "  template <class Row>\n  static __device__ __forceinline__ void run(const Row& row, "
            "const uint32_t* constants) {\n";
    for (const Value& input : recipe_.inputs) {
      if (!of(input).varies)
        out_ << "const auto " << input << " = row.template " << reader_of(input) << "_once<"
             << type_name(input.dtype) << ">(" << operand_of(input) << ");\n";
    }
    for (int round = 0;; ++round) {
      for (const Recipe::Step& step : recipe_.steps) {
        const Facts facts = of(step.result);
        if (facts.round == round && !facts.varies && !reduces(step.op))
          write_step(out_, step, "row.exists()");
      }
      if (round == rounds_) break;
      write_round(round + 1);
    }
    write_outputs();
    out_ << "}\n};\n";
  }

 private:
  using Value = Recipe::Value;

  struct Facts {
    int round;  // see passes/rounds.h
    bool varies;
  };

  static bool ends_round(const Recipe::Step& step) { return reduces(step.op) && step.span == 0; }

  size_t operand_of(const Value& input) const { return recipe_.outputs.size() + input.position; }

  const char* reader_of(const Value& input) const {
    return recipe_.is_iota(input) ? "iota" : "read";
  }

  Facts of(const Value& value) const {
    if (value.kind == Node::Kind::kStep) return steps_[value.position];
    return {0, value.kind == Node::Kind::kInput && (recipe_.rows.varying >> operand_of(value) & 1)};
  }

  // The template arguments with which a Row reads or writes an operand.
  std::string form_of(const Value& value, size_t operand) const {
    return std::string("<") + type_name(value.dtype) + ", " +
           std::to_string(recipe_.rows.units[operand]) +
           (recipe_.rows.linear >> operand & 1 ? ", true>" : ", false>");
  }

  struct Needs {
    std::vector<bool> inputs, steps;
  };

  // What varies along the row among the values that `wanted` are made from.
  Needs needs_of(const std::vector<Value>& wanted, bool looks_behind_spans) const {
    Needs needs{std::vector<bool>(recipe_.inputs.size()), std::vector<bool>(recipe_.steps.size())};
    const auto need = [&](const Value& value) {
      if (of(value).varies)
        (value.kind == Node::Kind::kInput ? needs.inputs : needs.steps)[value.position] = true;
    };
    std::for_each(wanted.begin(), wanted.end(), need);
    for (size_t i = needs.steps.size(); i-- != 0;) {
      const Recipe::Step& step = recipe_.steps[i];
      if (needs.steps[i] && (step.span == 0 || looks_behind_spans))
        std::for_each(step.args, step.args + info(step.op).arity, need);
    }
    return needs;
  }

  // Opens the loop over a run's elements, and computes `wanted` in it.
  void open_elements(const std::vector<Value>& wanted) {
    const Needs needs = needs_of(wanted, false);
    out_ << (recipe_.is_long() ? "ELEMWISE_ROLLED" : "ELEMWISE_UNROLLED")
         << "\nfor (int i = 0; i < kRun; ++i) {\n";
    for (const Value& input : recipe_.inputs) {
      if (needs.inputs[input.position])
        out_ << "const auto " << input << " = run_of_" << input << ".get(i);\n";
    }
    for (const Recipe::Step& step : recipe_.steps) {
      if (!needs.steps[step.result.position]) continue;
      if (step.span == 0) {
        write_step(out_, step, "i < at.count");
      } else {
        out_ << "const auto " << step.result << " = run_of_" << step.result << "[i];\n";
      }
    }
  }

  // Opens the loop over runs, and then that over the elements. A reduction over spans takes a loop
  // of its own between the two.
  void open_loops(const std::vector<Value>& wanted, const std::string& declarations) {
    const Needs needs = needs_of(wanted, true);
    out_ << "for (auto at = row.first(); row.goes_on(at); at = row.after(at)) {\n" << declarations;
    for (const Value& input : recipe_.inputs) {
      if (needs.inputs[input.position])
        out_ << "const auto run_of_" << input << " = row.template " << reader_of(input)
             << form_of(input, operand_of(input)) << "(" << operand_of(input) << ", at);\n";
    }
    for (const Recipe::Step& step : recipe_.steps) {
      if (step.span == 0 || !needs.steps[step.result.position]) continue;
      const char* const type = type_name(step.type);
      out_ << type << " run_of_" << step.result << "[kRun];\n";
      open_elements({step.args[0]});
      out_ << "run_of_" << step.result << "[i] = converted<" << type << ">(" << step.args[0]
           << ");\n}\n"
           << "reduce_spans<reducer::" << info(step.op).name << "_op, " << step.span << ">(run_of_"
           << step.result << ");\n";
    }
    open_elements(wanted);
  }

  void write_round(int round) {
    std::vector<Recipe::Step> reductions;
    std::vector<Value> terms;
    for (const Recipe::Step& step : recipe_.steps) {
      if (!ends_round(step) || of(step.result).round != round) continue;
      reductions.push_back(step);
      terms.push_back(step.args[0]);
      out_ << "Total<reducer::" << info(step.op).name << "_op, " << type_name(step.type)
           << "> total_of_" << step.result << ";\n";
    }
    open_loops(terms, "");
    for (const Recipe::Step& step : reductions)
      out_ << "if (i < at.count) total_of_" << step.result << ".take(" << step.args[0] << ");\n";
    out_ << "}\n";
    for (const Recipe::Step& step : reductions)
      out_ << "total_of_" << step.result << ".end_run();\n";
    out_ << "}\n";
    for (const Recipe::Step& step : reductions)
      out_ << "const auto " << step.result << " = row.shared(total_of_" << step.result << ");\n";
  }

  void write_outputs() {
    std::vector<Value> wanted;
    std::string declarations, sets, writes;
    for (size_t i = 0; i < recipe_.outputs.size(); ++i) {
      const Value& output = recipe_.outputs[i];
      const std::string index = std::to_string(i), name = "v" + std::to_string(output.position);
      if (!(recipe_.rows.varying >> i & 1)) {
        out_ << "row.write_once(" << index << ", " << name << ");\n";
        continue;
      }
      wanted.push_back(output);
      declarations += std::string("Run<") + type_name(output.dtype) + ", " +
                      std::to_string(recipe_.rows.units[i]) + "> out" + index + ";\n";
      sets += "out" + index + ".set(i, " + name + ");\n";
      writes +=
          "row.template write" + form_of(output, i) + "(" + index + ", at, out" + index + ");\n";
    }
    if (wanted.empty()) return;
    open_loops(wanted, declarations);
    out_ << sets << "}\n" << writes << "}\n";
  }

  std::ostream& out_;
  const Recipe& recipe_;
  std::vector<Facts> steps_;
  int rounds_ = 0;
};

}  // namespace

std::string generate_source(const Recipe& recipe, bool wide) {
  std::ostringstream out;
  out.imbue(std::locale::classic());  // another might group digits
  if (recipe.rows.rank != 0) {
    RowWriter(out << "#include \"cuda/kernels/rows.h\"\nusing namespace elemwise::cuda;\n", recipe)
        .write();
    out << "extern \"C\" ELEMWISE_ENTRY(elemwise_fused, RowKernel<Steps>)\n";
    return out.str();
  }
  out << "#include \"cuda/kernels/fused.h\"\n"
         "using namespace elemwise::cuda;\n";
  write_steps(out, recipe);
  out << "using Fused = Kernel<" << (recipe.uses_table() ? "FusedTableBody" : "FusedBody")
      << "<Steps>, " << (wide ? "uint64_t" : "uint32_t") << ">;\n"
      << "static_assert(sizeof(Fused) == " << recipe.parameter_bytes(wide) << ");\n"
      << "extern \"C\" ELEMWISE_ENTRY(elemwise_fused, Fused)\n";
  return out.str();
}

}  // namespace elemwise::cuda
