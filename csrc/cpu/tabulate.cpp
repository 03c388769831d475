#include "cpu/tabulate.h"

#include <numeric>

#include "cpu/emitter.h"
#include "cpu/program_job.h"

namespace elemwise::cpu {
namespace {

// Below this, making the table costs more than it saves.
constexpr int64_t kFewestElements = 2048;
// A lookup takes about as long as this many steps on bytes.
constexpr int kLookupCost = 6;

// The only input that has more than one element.
const Node* sole_varying_input(const Program& program, const Loop& loop) {
  const Node* found = nullptr;
  for (const Node& node : program.nodes) {
    if (node.kind != Node::Kind::kInput) continue;
    const int64_t* strides = loop.operands[node.operand].strides;
    if (std::all_of(strides, strides + loop.rank, [](int64_t s) { return s == 0; })) continue;
    if (found != nullptr) return nullptr;
    found = &node;
  }
  return found;
}

int total_cost(const Program& program) {
  int cost = 0;
  for (const Node& node : program.nodes) {
    if (node.kind != Node::Kind::kStep) continue;
    cost += size_of(node.type) * (info(node.op).cost == Cost::Costly ? kLookupCost : 1);
  }
  return cost;
}

}  // namespace

std::optional<Lowered> tabulate(const Program& program, const Loop& loop, const KernelSet& kernels,
                                uint8_t (&table)[256]) {
  const DType dtype = program.nodes[program.outputs[0]].dtype;
  if (size_of(dtype) != 1 || program.outputs.size() != 1 || loop.element_count() < kFewestElements)
    return {};
  const Node* input = sole_varying_input(program, loop);
  if (input == nullptr || size_of(input->dtype) != 1 || total_cost(program) < kLookupCost)
    return {};

  uint8_t every_byte[256];
  std::iota(every_byte, every_byte + 256, 0);
  Loop entries;
  entries.rank = 1;
  entries.sizes[0] = 256;
  entries.operand_count = loop.operand_count;
  for (int i = 0; i < loop.operand_count; ++i) {
    uint8_t* const bytes = i == 0 ? table : i == input->operand ? every_byte : nullptr;
    entries.operands[i].data = bytes ? reinterpret_cast<char*>(bytes) : loop.operands[i].data;
    entries.operands[i].strides[0] = bytes != nullptr;
  }
  const ProgramJob job(program, entries, kernels);
  // A zero divisor among the 256 values need not be among the tensor's.
  if (!job.run(0, job.task_count())) return {};

  Lowered lowered;
  Emitter emit(kernels, lowered);
  const int bytes = emit.input(input->operand, input->dtype);
  Instruction& lookup = emit.at(emit.call(kernels.lookup, dtype, &bytes, 1));
  lookup.immediate.table = table;
  lookup.operand = 0;
  return lowered;
}

}  // namespace elemwise::cpu
