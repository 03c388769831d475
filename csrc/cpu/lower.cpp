#include "cpu/lower.h"

#include <optional>

#include "plan/short_forms.h"

namespace elemwise::cpu {
namespace {

class Lowering {
 public:
  Lowering(const Program& program, const KernelSet& kernels, Lowered& lowered)
      : program_(program), kernels_(kernels), lowered_(lowered) {}

  void run() {
    for (const Node& node : program_.nodes) values_.push_back(lower_node(node));
    for (size_t i = 0; i < program_.outputs.size(); ++i) {
      int value = values_[program_.outputs[i]];
      if (!at(value).is_step() || at(value).is_output()) value = copy(value);
      at(value).operand = static_cast<int>(i);
    }
  }

 private:
  struct Conversion {
    int from;
    DType dtype;
    int to;
  };

  Instruction& at(int value) { return lowered_.instructions[value]; }

  int append(const Instruction& instruction) {
    lowered_.instructions.push_back(instruction);
    return static_cast<int>(lowered_.instructions.size()) - 1;
  }

  int constant(uint64_t element, DType dtype) {
    return append({Node::Kind::kConstant, dtype, -1, element});
  }

  int call(Kernel kernel, DType dtype, const int* args, int arity) {
    Instruction step{Node::Kind::kStep, dtype, -1, 0, kernel, arity};
    for (int i = 0; i < arity; ++i) step.args[i] = args[i];
    return append(step);
  }

  int call(Op op, DType type, DType dtype, std::initializer_list<int> args) {
    return call(kernels_.map[int(op)][int(type)], dtype, args.begin(), info(op).arity);
  }

  int copy(int value) {
    return call(Op::cast, raw_type(at(value).dtype), at(value).dtype, {value});
  }

  int convert(int value, DType to) {
    const DType from = at(value).dtype;
    if (from == to) return value;
    if (at(value).kind == Node::Kind::kConstant) {
      return constant(Number::load(&at(value).element, from).to_element(to), to);
    }
    for (const Conversion& done : conversions_) {
      if (done.from == value && done.dtype == to) return done.to;
    }
    int result;
    if (is_half(to) || (loads_as_float32(from) && to == DType::kFloat32)) {
      result = call(Op::cast, DType::kFloat32, to, {argument(value, DType::kFloat32)});
    } else if (to == DType::kBool) {
      const DType type = compute_type(from);
      result = call(Op::ne, type, to, {value, constant(0, type)});
    } else if (is_half(from)) {
      result = convert(convert(value, DType::kFloat32), to);
    } else {
      result = call(kernels_.convert[int(from)][int(to)], to, &value, 1);
    }
    conversions_.push_back({value, to, result});
    return result;
  }

  // `value` in a form that the kernels of a step of type `type` can load.
  int argument(int value, DType type) {
    if (is_half(type)) return argument(convert(value, type), DType::kFloat32);
    const bool converts_on_load = type == DType::kFloat32 && loads_as_float32(at(value).dtype) &&
                                  at(value).kind != Node::Kind::kConstant;
    return converts_on_load ? value : convert(value, type);
  }

  // The sign bit of a half can be changed without a round trip through float32.
  std::optional<int> as_sign_change(const Node& node) {
    const int x = values_[node.args[0]];
    if (!is_half(node.dtype) || at(x).dtype != node.dtype) return {};
    constexpr DType kRaw = DType::kInt16;
    if (node.op == Op::neg) return call(Op::add, kRaw, node.dtype, {x, constant(0x8000, kRaw)});
    if (node.op == Op::abs)
      return call(Op::mask_bits, kRaw, node.dtype, {x, constant(0x7fff, kRaw)});
    return {};
  }

  int lower_node(const Node& node) {
    if (node.kind == Node::Kind::kInput) return append({node.kind, node.dtype, node.operand});
    if (node.kind == Node::Kind::kConstant) return constant(node.element, node.dtype);
    if (const auto result = as_sign_change(node)) return *result;
    const Op op = short_form(program_, node);
    if (op == Op::cast) return convert(values_[node.args[0]], node.dtype);

    lowered_.costly |= info(op).cost == Cost::Costly;
    int args[kMaxKernelInputs];
    for (int i = 0; i < info(op).arity; ++i) args[i] = argument(values_[node.args[i]], node.type);
    const Kernel kernel = kernels_.map[int(op)][int(compute_type(node.type))];
    return call(kernel, node.dtype, args, info(op).arity);
  }

  const Program& program_;
  const KernelSet& kernels_;
  Lowered& lowered_;
  SmallVector<int> values_;  // the instruction that yields each node
  SmallVector<Conversion> conversions_;
};

}  // namespace

Lowered lower(const Program& program, const KernelSet& kernels) {
  Lowered lowered;
  Lowering(program, kernels, lowered).run();
  return lowered;
}

}  // namespace elemwise::cpu
