// Writes a recipe out as the `Steps` of cuda/kernels/fused.h.
#include <sstream>

#include "cuda/fused/recipe.h"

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
      << "  static constexpr bool kIsLong = " << recipe.is_long() << ";\n";
  write_chunks(out, "Outputs", recipe.outputs);
  write_chunks(out, "Inputs", recipe.inputs);
  out << "  static ELEMWISE_INLINE void apply(const uint64_t* in, uint64_t* out, "
         "const uint32_t* constants) {\n";
  for (const Recipe::Value& input : recipe.inputs) {
    out << "    const auto " << input << " = from_raw<" << type_name(input.dtype) << ">(in["
        << input.position << "]);\n";
  }
  for (const Recipe::Step& step : recipe.steps) {
    if (step.result.position % kStepsPerOpaqueZero == 0 && recipe.is_long())
      out << "    constants += opaque_zero();\n";
    out << "    const auto " << step.result << " = " << step << ";\n";
  }
  for (size_t i = 0; i < recipe.outputs.size(); ++i)
    out << "    out[" << i << "] = to_raw(" << recipe.outputs[i] << ");\n";
  out << "  }\n};\n";
}

}  // namespace

std::string generate_source(const Recipe& recipe, bool wide) {
  std::ostringstream out;
  out.imbue(std::locale::classic());  // another might group digits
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
