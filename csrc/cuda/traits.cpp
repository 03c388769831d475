#include "cuda/traits.h"

#include "cuda/forms.h"

namespace elemwise::cuda {
namespace {

// A costly step has about this many times the code of a cheap one.
constexpr int kCostlyWeight = 8;
// Past this weight for all of a thread's elements, compiling takes long and gains nothing.
constexpr int kMostWeight = 1024;

int weight_of(Op op) {
  if (op == Op::quantize_by || op == Op::dequantize) return kCostlyWeight / 2;
  return info(op).cost == Cost::Costly ? kCostlyWeight : 1;
}

bool is_written_along_row(const Operand& output, int row_rank) {
  return (output.role == Role::kMemory || output.role == Role::kFirstOfPair) && !output.is_summed &&
         output.varies(0, row_rank);
}

}  // namespace

Traits::Traits(const Task& task) {
  const int past_row = std::max(task.row_rank, 1);
  const bool has_one_row = task.count(past_row, task.rank()) == 1;
  for (const Operand& input : task.inputs) {
    const int size = size_of(input.dtype);
    if (input.is_iota() || input.role == Role::kSecondOfPair) continue;
    if (input.strides[0] == 0) {
      row_inputs += input.varies(past_row, task.rank());
    } else if (has_one_row || input.varies(past_row, task.rank())) {
      input_bytes += size;
      widest_input = std::max(widest_input, size);
    } else {
      column_bytes += size;
    }
  }
  for (const Operand& output : task.outputs) {
    if (is_written_along_row(output, past_row))
      widest_output = std::max(widest_output, size_of(output.dtype));
  }
  std::vector<bool> varies;
  for (const Node& node : task.program.nodes) {
    bool does = node.kind == Node::Kind::kInput && task.inputs[node.operand].varies(0, past_row);
    for (int i = 0; i < node.arity(); ++i) does |= varies[node.args[i]];
    if (node.is_step()) (does ? weight : row_weight) += weight_of(node.op);
    has_float64 |= node.dtype == DType::kFloat64;
    varies.push_back(does && !reduces_row(node));
  }
}

int Traits::most_elements() const { return power_of_two_to(kMostWeight / weight); }

int Traits::usual_run() const {
  const int run = widest_output == 0
                      ? kPacketBytes / widest_input
                      : std::min(kPacketBytes / widest_output, 2 * kPacketBytes / widest_input);
  return std::min(run, most_elements());
}

int least_run(const Task& task) {
  const int span = task.longest_span();
  return std::max(span / kWarp, std::min(span, 2));
}

int run_for_outputs(const Task& task, int run) {
  const int least = least_run(task);
  for (const Operand& output : task.outputs) {
    if (!is_written_along_row(output, task.row_rank)) continue;
    while (run > least && !moves_in_packets(task, output, run)) run /= 2;
  }
  return std::max(run, least);
}

}  // namespace elemwise::cuda
