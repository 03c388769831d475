#include "cuda/fused/recipe.h"

#include <stdexcept>

#include "cuda/kernels/format.h"
#include "cuda/kernels/lookup.h"
#include "cuda/target.h"

namespace elemwise::cuda {
namespace {

using Value = Recipe::Value;
constexpr DType kFloat32 = DType::kFloat32;

// A costly step has about this many times the code of a cheap one.
constexpr int kCostlyWeight = 8;
// Past this weight for a whole chunk, compiling takes long and the kernel is bound by arithmetic.
constexpr int kMostUnrolledWeight = 320;
// A lookup takes about as long as steps of this weight.
constexpr int kLookupWeight = 4;
// A thread takes a second chunk if the first has no more than this of loads to keep in flight.
constexpr int kFewBytes = 32;

class Writer {
 public:
  Writer(const Program& program, Recipe& recipe)
      : program_(program), recipe_(recipe), values_(program.nodes.size()) {}

  void write() {
    for (size_t id = 0; id < program_.nodes.size(); ++id) {
      const Node& node = program_.nodes[id];
      if (node.kind == Node::Kind::kStep) values_[id] = write_step(node);
      if (node.kind != Node::Kind::kInput) continue;
      const uint16_t position = node.operand - program_.outputs.size();
      values_[id] = recipe_.inputs[position] = {node.kind, node.dtype, position};
      recipe_.iotas |= uint32_t{node.is_iota} << position;
    }
    for (NodeId id : program_.outputs) recipe_.outputs.push_back(values_[id]);
    while (recipe_.constants.size() < 2 || recipe_.constants.size() % 2 != 0)
      recipe_.constants.push_back(0);
  }

 private:
  Value constant(const Number& value, DType dtype) {
    const uint16_t position = recipe_.constants.size();
    const uint64_t element = value.to_element(dtype);
    recipe_.constants.push_back(uint32_t(element));
    if (size_of(dtype) == 8) recipe_.constants.push_back(uint32_t(element >> 32));
    return {Node::Kind::kConstant, dtype, position};
  }

  // Each use of a constant has words of its own, so that equal numbers do not choose the kernel.
  Value argument(NodeId id) {
    const Node& node = program_.nodes[id];
    return node.kind == Node::Kind::kConstant ? constant(node.number(), node.dtype) : values_[id];
  }

  Value step(Op op, DType type, DType dtype, std::initializer_list<Value> args, uint16_t span = 0) {
    Recipe::Step step{
        op, type, {}, {Node::Kind::kStep, dtype, uint16_t(recipe_.steps.size())}, span};
    std::copy(args.begin(), args.end(), step.args);
    recipe_.steps.push_back(step);
    return step.result;
  }

  Value write_step(const Node& node) {
    Value args[3] = {};
    for (int i = 0; i < node.arity(); ++i) args[i] = argument(node.args[i]);
    if (node.op != Op::quantize_by)
      return step(node.op, node.type, node.dtype, {args[0], args[1], args[2]}, node.span);
    const Op product = node.range.ties_away ? Op::product_away : Op::mul;
    const Number range(int64_t(uint32_t(node.range.min) | uint64_t(node.range.max) << 32));
    return step(Op::quantize, node.type, node.dtype,
                {step(product, kFloat32, kFloat32, {args[0], args[1]}), args[2],
                 constant(range, DType::kInt64)});
  }

  const Program& program_;
  Recipe& recipe_;
  SmallVector<Value> values_;  // of the nodes that are not constants
};

int weight_of(const Recipe& recipe) {
  int weight = 0;
  for (const Recipe::Step& step : recipe.steps)
    weight += info(step.op).cost == Cost::Costly ? kCostlyWeight : 1;
  return weight;
}

int chunk_length_of(const Recipe& recipe) {
  int narrowest = 8, widest = 1;
  for (const auto* operands : {&recipe.outputs, &recipe.inputs}) {
    for (const Value& operand : *operands) {
      narrowest = std::min(narrowest, size_of(operand.dtype));
      widest = std::max(widest, size_of(operand.dtype));
    }
  }
  return chunk_length(narrowest, widest);
}

template <class Index>
size_t grid_bytes(size_t operands) {
  return sizeof(Grid<Index, 1>) + (operands - 1) * sizeof(GridOperand<Index>);
}

template <class T>
void append_bytes(std::string& bytes, const SmallVector<T>& items) {
  static_assert(std::has_unique_object_representations_v<T>, "padding would differ at random");
  const size_t count = items.size();
  bytes.append(reinterpret_cast<const char*>(&count), sizeof count);
  bytes.append(reinterpret_cast<const char*>(items.begin()), count * sizeof(T));
}

}  // namespace

Recipe::Recipe(const Program& program, int operand_count)
    : inputs(operand_count - program.outputs.size()) {
  const Program prepared = prepare(program, CudaTarget());
  // A step may take several positions, and these have 16 bits.
  if (prepared.nodes.size() > UINT16_MAX / 6)
    throw std::length_error("elemwise.fused: the program is too long for one CUDA kernel");
  Writer(prepared, *this).write();
}

std::string Recipe::key(bool wide) const {
  std::string bytes(1, wide);
  bytes.reserve(32 + (outputs.size() + inputs.size()) * sizeof(Value) +
                steps.size() * sizeof(Step));
  bytes.append(reinterpret_cast<const char*>(&rows), sizeof rows);
  bytes.append(reinterpret_cast<const char*>(&iotas), sizeof iotas);
  append_bytes(bytes, outputs);
  append_bytes(bytes, inputs);
  append_bytes(bytes, steps);
  return bytes;
}

bool Recipe::uses_table() const {
  const auto is_one_byte = [](const SmallVector<Value>& operands) {
    return operands.size() == 1 && size_of(operands[0].dtype) == 1;
  };
  // A check might fail on a value that the table has and the input has not.
  const auto is_check = [](const Step& step) { return checks(step.op); };
  return is_one_byte(outputs) && is_one_byte(inputs) && weight_of(*this) >= kLookupWeight &&
         std::none_of(steps.begin(), steps.end(), is_check);
}

bool Recipe::is_long() const {
  return weight_of(*this) * chunk_length_of(*this) > kMostUnrolledWeight;
}

int Recipe::table_bytes() const { return uses_table() ? Lookup::kTableBytes : 0; }

size_t Recipe::parameter_bytes(bool wide) const {
  const size_t operands = outputs.size() + inputs.size();
  return (wide ? grid_bytes<uint64_t>(operands) : grid_bytes<uint32_t>(operands)) +
         constants.size() * sizeof(uint32_t);
}

BodyShape Recipe::body_shape() const {
  const int operands = outputs.size() + inputs.size();
  if (uses_table()) {
    return {operands, Lookup::kElements, Lookup::kUnroll * kThreads, Lookup::kStagedSize,
            operands - 1};
  }
  const int elements = chunk_length_of(*this);
  int bytes = 0, staged_size = inputs.size() == 0 ? 1 : size_of(inputs[0].dtype);
  for (const Value& input : inputs) {
    bytes += elements * size_of(input.dtype);
    if (size_of(input.dtype) != staged_size) staged_size = kAnySize;
  }
  const int unroll = bytes <= kFewBytes && !is_long() ? 2 : 1;
  return {operands, elements, unroll * kThreads, staged_size, operands - 1};
}

}  // namespace elemwise::cuda
