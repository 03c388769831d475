#include "cuda/task.h"

#include <cmath>
#include <numeric>

#include "passes/extract.h"
#include "passes/prepare.h"

namespace elemwise::cuda {
namespace {

// The steps from which a program may be bound by its arithmetic.
constexpr int kLongProgram = 24;

// Kernels convert as they load, and take the steps of quantization whole.
class CudaTarget final : public Target {
 public:
  bool loads(Op, DType, DType) const override { return true; }

  bool keeps_whole(Op op, DType, ZeroPoint zero_point) const override {
    return op == Op::quantize || zero_point == ZeroPoint::kAny;
  }

  // Never kZero, since a number's value must not choose the kernel. A number is checked against the
  // quantized dtype beforehand, so it is always small where that matters.
  ZeroPoint classify(const Node& node) const override {
    const bool is_small = node.kind == Node::Kind::kConstant
                              ? std::abs(node.number().to_double()) <= kSmallZeroPoint
                              : size_of(node.dtype) <= 2;
    return is_small ? ZeroPoint::kSmall : ZeroPoint::kAny;
  }
};

bool has_byte_codes(Op op) { return codes(op) && op != Op::encode_e8m0 && op != Op::decode_e8m0; }
bool encodes(Op op) {
  return op == Op::encode_e4m3 || op == Op::encode_e5m2 || op == Op::encode_e2m1;
}

// A program passes codes around as floats. Where they come from bytes or go to bytes, the coding
// step takes the cast over.
void keep_codes_in_bytes(Program& program) {
  for (Node& node : program.nodes) {
    if (!node.is_step()) continue;
    const Node& source = program.nodes[node.args[0]];
    if (!source.is_step() || source.dtype != DType::kFloat32) continue;
    if (node.op == Op::cast && node.dtype == DType::kUInt8 && encodes(source.op)) {
      node = source;
      node.dtype = DType::kUInt8;
    } else if (has_byte_codes(node.op) && !encodes(node.op) && source.op == Op::cast &&
               program.nodes[source.args[0]].dtype == DType::kUInt8) {
      node.args[0] = source.args[0];
    }
  }
}

Operand operand_of(const Loop& loop, int position, DType dtype, bool is_iota = false) {
  const Strided& given = loop.operands[position];
  const int64_t start = reinterpret_cast<intptr_t>(given.data), size = size_of(dtype);
  Operand operand{{position, 0, int(start % kPacketBytes)}, dtype, {}};
  for (int dim = 0; dim < loop.rank; ++dim) operand.strides.push_back(given.strides[dim] / size);
  if (const int before = operand_before(loop, position); before >= 0)
    operand.address = {before, given.strides[0] / 2, operand.address.residue};
  if (is_iota) {
    operand.address = {position, 0, 0};
    operand.start_bound = iota_start_bound(loop, position, dtype);
    operand.role = operand.start_bound == 0 ? Role::kIotaFromZero : Role::kIota;
  }
  return operand;
}

// Whether the bits that are set lie side by side.
bool is_mask(uint64_t bits) { return bits != 0 && ((bits + (bits & -bits)) & bits) == 0; }

template <class Test>
bool any_of(const Program& program, Test test) {
  return std::any_of(program.nodes.begin(), program.nodes.end(), test);
}

}  // namespace

int operand_before(const Loop& loop, int operand) {
  const Strided& own = loop.operands[operand];
  for (int i = 0; i < loop.operand_count && own.strides[0] > 1; ++i) {
    if (loop.operands[i].data + own.strides[0] / 2 == own.data) return i;
  }
  return -1;
}

int Operand::contiguous_dim() const {
  const auto is_unit = [](int64_t stride) { return std::abs(stride) == 1; };
  return std::find_if(strides.begin(), strides.end(), is_unit) - strides.begin();
}

bool Operand::varies(int begin, int end) const {
  return std::any_of(&strides[0] + begin, &strides[0] + end, [](int64_t x) { return x != 0; });
}

Program prepare_for_cuda(const Program& program) { return prepare(program, CudaTarget()); }

std::vector<bool> shifts_and_masks_of(const Program& prepared) {
  std::vector<bool> marks;
  if (prepared.step_count() < kLongProgram) return marks;
  marks.resize(prepared.nodes.size());
  for (const Node& step : prepared.nodes) {
    const bool shifts = step.op == Op::bitwise_left_shift || step.op == Op::bitwise_right_shift;
    for (int i = 0; i < step.arity(); ++i) {
      const Node& arg = prepared.nodes[step.args[i]];
      if (arg.kind != Node::Kind::kConstant) continue;
      if (shifts ? i == 1 && arg.element < 64 : step.op == Op::bitwise_and && is_mask(arg.element))
        marks[step.args[i]] = true;
    }
  }
  return marks;
}

Task::Task(const Program& prepared, const Loop& loop)
    : program(prepared),
      shifts_and_masks(shifts_and_masks_of(prepared)),
      sizes(loop.sizes, loop.sizes + loop.rank),
      row_rank(loop.row_rank) {
  for (size_t i = 0; i < program.outputs.size(); ++i) {
    outputs.push_back(operand_of(loop, i, program.nodes[program.outputs[i]].dtype));
    outputs.back().is_summed = prepared.summed >> i & 1;
  }
  for (Node& node : program.nodes) {
    if (node.kind == Node::Kind::kConstant) node.operand = &node - program.nodes.begin();
    if (node.kind != Node::Kind::kInput) continue;
    inputs.push_back(operand_of(loop, node.operand, node.dtype, node.is_iota));
    node.operand = inputs.size() - 1;
  }
  keep_codes_in_bytes(program);
  prune();
}

Task::Task(Algorithm algorithm, const Loop& loop, const std::array<DType, 3>& dtypes)
    : algorithm(algorithm), sizes(loop.sizes, loop.sizes + loop.rank), row_rank(loop.row_rank) {
  for (int i = 0; i < loop.operand_count; ++i)
    (i == 0 ? outputs : inputs).push_back(operand_of(loop, i, dtypes[i]));
}

int64_t Task::count(int begin, int end) const {
  return std::accumulate(sizes.begin() + begin, sizes.begin() + end, int64_t{1}, std::multiplies());
}

bool Task::reduces_rows() const { return any_of(program, reduces_row); }

bool Task::has_sums() const {
  return std::any_of(outputs.begin(), outputs.end(), [](const Operand& x) { return x.is_summed; });
}

bool Task::has_role(Role role) const {
  return std::any_of(outputs.begin(), outputs.end(),
                     [&](const Operand& x) { return x.role == role; });
}

int Task::longest_span() const {
  int longest = 1;
  for (const Node& node : program.nodes) longest = std::max(longest, node.span);
  return longest;
}

bool Task::shares_within_span(const Operand& operand) const {
  int64_t sharers = 1;
  for (int dim = 0; dim < row_rank; ++dim) sharers *= operand.strides[dim] == 0 ? sizes[dim] : 1;
  return longest_span() % sharers == 0;
}

std::vector<const Operand*> Task::operands() const {
  std::vector<const Operand*> all;
  for (const Operand& output : outputs) all.push_back(&output);
  for (const Operand& input : inputs) all.push_back(&input);
  return all;
}

NodeId Task::add_input(const Operand& input) {
  inputs.push_back(input);
  return program.input(inputs.size() - 1, input.dtype);
}

void Task::add_output(NodeId node, const Operand& output) {
  program.outputs.push_back(node);
  outputs.push_back(output);
}

Task Task::without_outputs() const {
  Task other = *this;
  other.outputs.clear();
  other.program.outputs = {};
  return other;
}

void Task::prune() {
  program = extract(program, program.outputs);
  std::vector<Operand> used;
  for (Node& node : program.nodes) {
    if (node.kind != Node::Kind::kInput) continue;
    used.push_back(inputs[node.operand]);
    node.operand = used.size() - 1;
  }
  inputs = std::move(used);
}

void Task::select_dims(const std::vector<int>& dims) {
  // A dimension past the last is a new one, of size 1.
  const auto select = [&](Dims& values, int64_t of_new) {
    Dims chosen;
    for (size_t dim : dims) chosen.push_back(dim < values.size() ? values[dim] : of_new);
    values = std::move(chosen);
  };
  select(sizes, 1);
  for (Operand& output : outputs) select(output.strides, 0);
  for (Operand& input : inputs) select(input.strides, 0);
}

void Task::narrow(int64_t begin, int64_t end) {
  sizes[0] = end - begin;
  for (std::vector<Operand>* group : {&outputs, &inputs}) {
    for (Operand& operand : *group) {
      Address& address = operand.address;
      const int64_t distance =
          begin * operand.strides[0] * (operand.is_iota() ? 1 : size_of(operand.dtype));
      address.offset += distance;
      address.residue = (address.residue + distance) & (kPacketBytes - 1);
      if (operand.is_iota() && distance != 0) operand.role = Role::kIota;
    }
  }
}

void Task::swap_dims(int a, int b) {
  std::swap(sizes[a], sizes[b]);
  for (Operand& output : outputs) std::swap(output.strides[a], output.strides[b]);
  for (Operand& input : inputs) std::swap(input.strides[a], input.strides[b]);
}

void Task::order_by_memory() {
  simplify();
  for (const Operand* operand : operands()) {
    const Dims& strides = operand->strides;
    if (std::count(strides.begin(), strides.end(), 0) != 0 || operand->is_iota()) continue;
    std::vector<int> dims(rank());
    std::iota(dims.begin(), dims.end(), 0);
    std::stable_sort(dims.begin() + row_rank, dims.end(),
                     [&](int a, int b) { return operand->spacing(a) < operand->spacing(b); });
    select_dims(dims);
    return simplify();
  }
}

void Task::simplify() {
  const std::vector<const Operand*> all = operands();
  std::vector<int> kept;
  const auto keep = [&](int begin, int end) {
    const size_t first = kept.size();
    for (int dim = begin; dim < end; ++dim) {
      if (sizes[dim] == 1) continue;
      const auto continues = [&](const Operand* x) {
        return x->strides[kept.back()] * sizes[kept.back()] == x->strides[dim];
      };
      if (kept.size() > first && std::all_of(all.begin(), all.end(), continues)) {
        sizes[kept.back()] *= sizes[dim];
      } else {
        kept.push_back(dim);
      }
    }
    if (kept.size() == first) kept.push_back(rank());
  };
  const int given = row_rank;
  if (given != 0) keep(0, given);
  row_rank = kept.size();
  keep(given, rank());
  select_dims(kept);
}

}  // namespace elemwise::cuda
