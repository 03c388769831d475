#include "torch/passes.h"

#include <ATen/ExpandUtils.h>
#include <ATen/core/LegacyTypeDispatch.h>

#include "passes/extract.h"
#include "torch/backend.h"
#include "torch/compose.h"
#include "torch/overlap.h"
#include "torch/summing.h"

namespace elemwise {
namespace {

constexpr const char* kName = "an operand";

Operand value_of(const Access& access, const Given& given) {
  if (given.tensor == nullptr) return given.number;
  return {kName, nullptr, Number::load(given.tensor->const_data_ptr(), access.dtype), access.dtype};
}

// Its input nodes hold positions among the pass's inputs.
Program compose(const Pass& pass, c10::ArrayRef<Given> inputs) {
  c10::SmallVector<Operand, Script::kMaxInputs> operands;
  for (const Access& access : pass.inputs) {
    operands.push_back(access.is_by_value
                           ? value_of(access, inputs[access.buffer])
                           : Operand{kName, nullptr, {}, access.dtype, false, true, 0});
  }
  const Script& script = pass.program->script;
  Composition values(script, operands);
  Program& program = values.builder.program;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_by_value()) program.nodes[values[i].operand.node].operand = i;
  }
  for (int output : script.outputs) values.add_output(output);
  return extract(program, program.outputs);
}

void add_operand(Loop& loop, const Access& access, const at::Tensor& buffer) {
  Strided& operand = loop.operands[loop.operand_count++];
  const int64_t size = size_of(access.dtype);
  operand.data =
      static_cast<char*>(const_cast<void*>(buffer.const_data_ptr())) + access.offset * size;
  std::transform(access.strides.rbegin(), access.strides.rend(), operand.strides,
                 [&](int64_t stride) { return stride * size; });
}

// Where a Summation does not pay, the terms are stored and PyTorch sums them.
void run_summed(const Call& call, c10::Device device, const Pass& pass, Program& program,
                c10::ArrayRef<at::Tensor> targets, c10::function_ref<void(Loop&)> add_inputs) {
  const size_t count = pass.outputs.size();
  const at::DimVector dense = contiguous_strides(pass.shape);
  std::vector<at::DimVector> wanted(count);
  std::vector<Destination> destinations(count);
  Summation summation;
  Loop loop;
  start_loop(loop, pass.shape);
  bool pays = device.is_cpu();
  for (size_t i = 0; i < count; ++i) {
    for (size_t dim = 0; dim < pass.shape.size(); ++dim)
      wanted[i].push_back(pass.outputs[i].strides[dim] == 0 ? 1 : pass.shape[dim]);
    Destination& next = destinations[i];
    next.shape = pass.shape;
    next.strides = dense;
    next.summed_to = wanted[i];
    next.tensor = targets[i];
    pays &= Summation::pays(next, pass.outputs[i].dtype);
    summation.add(next, dense, loop);
  }
  add_inputs(loop);
  if (pays && summation.run(call, program, dense, *std::make_unique<Loop>(loop))) return;

  const int operand_count = std::exchange(loop.operand_count, 0);
  for (size_t i = 0; i < count; ++i) {
    destinations[i].tensor.reset();
    destinations[i].open(call, pass.outputs[i].dtype, device);
    add_operand(loop, pass.shape, {"terms", destinations[i].tensor});
  }
  loop.operand_count = operand_count;
  loop.simplify();
  run_checked(call, device, program, loop);
  const at::AutoDispatchBelowADInplaceOrView unrecorded;
  for (size_t i = 0; i < count; ++i) {
    const at::Tensor sums = at::sum_to(at::Tensor(destinations[i].tensor), wanted[i]);
    targets[i].copy_(sums.reshape(targets[i].sizes()));
  }
}

}  // namespace

Passes::Passes(std::vector<NewBuffer> buffers, std::vector<Pass> passes, std::vector<int> written)
    : buffers_(std::move(buffers)), passes_(std::move(passes)), written_(std::move(written)) {
  for (const Pass& pass : passes_) {
    const bool varies =
        std::any_of(pass.inputs.begin(), pass.inputs.end(), std::mem_fn(&Access::is_by_value));
    fixed_.push_back(varies ? std::nullopt : std::optional(compose(pass, {})));
    element_count_ += c10::multiply_integers(pass.shape);
  }
}

void Passes::check_writes(const Call& call, c10::ArrayRef<Given> inputs) const {
  for (int written : written_) {
    const at::Tensor& target = *inputs[written].tensor;
    if (target.numel() == 0) continue;
    ELEMWISE_CHECK(!overlaps_itself(target), call,
                   "more than one element of a tensor that the function writes to refers to a "
                   "single memory location");
    for (const Given& other : inputs) {
      ELEMWISE_CHECK(&other == &inputs[written] || other.tensor == nullptr ||
                         other.tensor->numel() == 0 || !may_overlap(target, *other.tensor),
                     call, kSharesMemory);
    }
  }
}

c10::SmallVector<at::Tensor, 4> Passes::run(c10::ArrayRef<Given> inputs) const {
  const Call call(fused_signature());
  for (const Given& given : inputs) {
    if (given.tensor != nullptr) call.check_storage(kName, *given.tensor);
  }
  check_writes(call, inputs);
  c10::SmallVector<Program, 2> programs;
  for (size_t i = 0; i < passes_.size(); ++i)
    programs.push_back(fixed_[i] ? *fixed_[i] : compose(passes_[i], inputs));
  c10::SmallVector<at::Tensor, 4> made;
  c10::SmallVector<HugePageRequest, 4> huge_pages;
  for (const NewBuffer& buffer : buffers_) {
    made.emplace_back(allocate(buffer.shape, buffer.strides, buffer.dtype, buffer.device));
    huge_pages.push_back(prepare_pages(made.back()));
  }
  for (int written : written_) {
    inputs[written].tensor->unsafeGetTensorImpl()->bump_version();
    inputs[written].tensor->mutable_data_ptr();  // gives a lazy clone memory of its own
  }

  const auto buffer_of = [&](const Access& access) -> const at::Tensor& {
    const size_t i = access.buffer;
    return i < inputs.size() ? *inputs[i].tensor : made[i - inputs.size()];
  };
  for (size_t i = 0; i < passes_.size(); ++i) {
    const Pass& pass = passes_[i];
    // A sum may be the gradient of a 0-dim CPU tensor beside CUDA ones.
    c10::Device device = buffer_of(pass.outputs[0]).device();
    for (const Access& input : pass.inputs)
      device = input.is_by_value ? device : buffer_of(input).device();
    const auto add_inputs = [&](Loop& loop) {
      for (Node& node : programs[i].nodes) {
        if (node.kind != Node::Kind::kInput) continue;
        const Access& input = pass.inputs[node.operand];
        node.operand = loop.operand_count;
        add_operand(loop, input, buffer_of(input));
      }
    };
    if (pass.is_summed) {
      c10::SmallVector<at::Tensor, 4> targets;
      for (const Access& output : pass.outputs) targets.push_back(buffer_of(output));
      run_summed(call, device, pass, programs[i], targets, add_inputs);
      continue;
    }
    Loop loop;
    start_loop(loop, pass.shape);
    for (const Access& output : pass.outputs) add_operand(loop, output, buffer_of(output));
    add_inputs(loop);
    loop.row_rank = pass.row_rank;
    pass.row_rank == 0 ? loop.simplify() : loop.simplify_rows(!programs[i].has_spans());
    run_checked(call, device, programs[i], loop);
  }
  return made;
}

}  // namespace elemwise
