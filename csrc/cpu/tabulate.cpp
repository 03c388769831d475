#include "cpu/tabulate.h"

#include <numeric>

#include "cpu/program_job.h"

namespace elemwise::cpu {
namespace {

// Below this, making the table costs more than it saves.
constexpr int64_t kFewestElements = 2048;
// A lookup takes about as long as this many steps on bytes: by shuffles where it gives bytes, and
// otherwise element by element.
constexpr int kLookupCost = 6, kWideLookupCost = 28;

template <class T>
bool wide_lookup(const KernelArgs& args) {
  const auto* const table = reinterpret_cast<const T*>(args.immediate.table);
  const View in = args.in[0], out = args.out;
  for (int64_t row = 0, cols = args.cols; row < args.rows; ++row) {
    const auto* const from = reinterpret_cast<const uint8_t*>(in.data + row * in.row_stride);
    T* const to = reinterpret_cast<T*>(out.data + row * out.row_stride);
    if (in.repeated) {
      std::fill_n(to, cols, table[*from]);
    } else {
#pragma GCC unroll 8
      for (int64_t col = 0; col < cols; ++col) to[col] = table[from[col]];
    }
  }
  return true;
}

Kernel lookup_kernel(const KernelSet& kernels, int size) {
  if (size == 1) return kernels.lookup;
  return {size == 2   ? wide_lookup<uint16_t>
          : size == 4 ? wide_lookup<uint32_t>
                      : wide_lookup<uint64_t>,
          1};
}

// The only input that has more than one element.
const Node* sole_varying_input(const Program& program, const Loop& loop) {
  const Node* found = nullptr;
  for (const Node& node : program.nodes) {
    if (node.kind != Node::Kind::kInput || loop.varying_dims(node.operand) == 0) continue;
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

// Gives the input by which the table is indexed, or null if none pays.
const Node* index_of_table(const Program& program, const Loop& loop) {
  if (program.outputs.size() != 1 || program.summed || loop.element_count() < kFewestElements ||
      loop.row_rank != 0)
    return nullptr;
  const Node* input = sole_varying_input(program, loop);
  if (input == nullptr || size_of(input->dtype) != 1 || program.has_iota()) return nullptr;
  const bool gives_bytes = size_of(program.nodes[program.outputs[0]].dtype) == 1;
  return total_cost(program) < (gives_bytes ? kLookupCost : kWideLookupCost) ? nullptr : input;
}

}  // namespace

bool is_best_as_table(const Program& program, const Loop& loop) {
  return index_of_table(program, loop) && (size_of(program.nodes[program.outputs[0]].dtype) == 1 ||
                                           total_cost(program) >= 3 * kWideLookupCost / 2);
}

std::optional<Lowered> tabulate(const Program& program, const Loop& loop, const KernelSet& kernels,
                                Table& table) {
  const Node* const input = index_of_table(program, loop);
  // Not `{}`, which would clear the room for instructions at each small call.
  if (input == nullptr) return std::nullopt;
  const DType dtype = program.nodes[program.outputs[0]].dtype;
  const int size = size_of(dtype);

  uint8_t every_byte[256];
  std::iota(every_byte, every_byte + 256, 0);
  Loop entries;
  entries.rank = 1;
  entries.sizes[0] = 256;
  entries.operand_count = loop.operand_count;
  for (int i = 0; i < loop.operand_count; ++i) {
    uint8_t* const bytes = i == 0 ? table.bytes : i == input->operand ? every_byte : nullptr;
    entries.operands[i].data = bytes ? reinterpret_cast<char*>(bytes) : loop.operands[i].data;
    entries.operands[i].strides[0] = i == 0 ? size : bytes != nullptr;
  }
  const ProgramJob job(program, entries, kernels);
  // A value of the 256 that makes a step fail need not be among the tensor's.
  if (!job.run(0, job.task_count())) return std::nullopt;

  Lowered lowered;
  Instruction bytes{Node::Kind::kInput, input->dtype, input->operand};
  bytes.varying_dims = loop.varying_dims(input->operand);
  Instruction lookup{Node::Kind::kStep, dtype};
  lookup.use("table", lookup_kernel(kernels, size));
  lookup.add(0);
  lookup.immediate.table = table.bytes;
  lookup.operand = 0;
  lookup.varying_dims = loop.all_dims();
  lowered.instructions = {bytes, lookup};
  return lowered;
}

}  // namespace elemwise::cpu
