#include "torch/plan.h"

#include <algorithm>

#include "ir/iota.h"
#include "passes/extract.h"
#include "torch/backend.h"
#include "torch/compose.h"
#include "torch/overlap.h"
#include "torch/profile.h"
#include "torch/summing.h"

namespace elemwise {
namespace {

using Kind = Access::Kind;

constexpr const char* kName = "an operand";

Operand value_of(const Access& access, c10::ArrayRef<Given> inputs, c10::ArrayRef<at::Tensor> made,
                 const Sizes& sizes) {
  if (access.kind == Kind::kSize)
    return Operand::number(kName, Number(sizes[access.offset]), DType::kInt64);
  const size_t buffer = access.buffer;
  const at::Tensor* tensor =
      buffer < inputs.size() ? inputs[buffer].tensor : &made[buffer - inputs.size()];
  if (tensor == nullptr) return inputs[buffer].number;
  const char* element = static_cast<const char*>(tensor->const_data_ptr()) +
                        sizes[access.offset] * size_of(access.dtype);
  return {kName, nullptr, Number::load(element, access.dtype), access.dtype};
}

// Gives the number of elements from a view's first to its last, both included.
int64_t span_of(c10::IntArrayRef shape, c10::IntArrayRef strides) {
  int64_t span = 1;
  for (size_t dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] == 0) return 0;
    span += (shape[dim] - 1) * strides[dim];
  }
  return span;
}

at::Tensor allocate(const NewBuffer& buffer, const Sizes& sizes) {
  return at::Tensor(elemwise::allocate(values_at(buffer.shape, sizes),
                                       values_at(buffer.strides, sizes), buffer.dtype,
                                       buffer.device));
}

// The memory of one call.
struct Buffers {
  c10::ArrayRef<Given> inputs;
  const Plan::Tensors& made;
  const Sizes& sizes;

  // Gives null for an iota.
  const at::Tensor* tensor_of(const Access& access) const {
    const size_t buffer = access.buffer;
    if (access.kind == Kind::kIota) return nullptr;
    return buffer < inputs.size() ? inputs[buffer].tensor : &made[buffer - inputs.size()];
  }

  void add_operand(Loop& loop, const Access& access) const {
    const at::Tensor* const tensor = tensor_of(access);
    const void* const start =
        tensor ? tensor->const_data_ptr() : reinterpret_cast<const void*>(kIotaOrigin);
    Strided& operand = loop.operands[loop.operand_count++];
    const int64_t size = size_of(access.dtype);
    operand.data = static_cast<char*>(const_cast<void*>(start)) + sizes[access.offset] * size;
    std::transform(access.strides.rbegin(), access.strides.rend(), operand.strides,
                   [&](int slot) { return sizes[slot] * size; });
  }

  // Gives an empty loop the shape and the outputs of a pass, and then the inputs at `reads`.
  void fill(Loop& loop, const Pass& pass, c10::ArrayRef<int> reads) const {
    for (auto slot = pass.shape.rbegin(); slot != pass.shape.rend(); ++slot)
      loop.sizes[loop.rank++] = sizes[*slot];
    loop.row_rank = pass.row_rank;
    for (const Access& output : pass.outputs) add_operand(loop, output);
    for (int read : reads) add_operand(loop, pass.inputs[read]);
  }
};

void simplify(Loop& loop, const Program& program) {
  loop.row_rank == 0 ? loop.simplify() : loop.simplify_rows(!program.has_spans());
}

void run_program(const Pass& pass, const Program& program, c10::ArrayRef<int> reads,
                 const Buffers& buffers) {
  const Call call(fused_signature());
  Loop loop;
  buffers.fill(loop, pass, reads);
  const PassScope scope(program, loop);
  if (program.summed == 0) {
    simplify(loop, program);
    return run_checked(call, pass.device, program, loop);
  }
  c10::SmallVector<const at::Tensor*, kMaxOperands> targets;
  for (const Access& output : pass.outputs) targets.push_back(buffers.tensor_of(output));
  run_summed(call, pass.device, program, loop, targets);
}

void run_standalone(const Pass& pass, const Buffers& buffers) {
  Loop loop;
  buffers.fill(loop, pass, {});
  for (const Access& input : pass.inputs) buffers.add_operand(loop, input);
  c10::SmallVector<const at::Tensor*, kMaxOperands> tensors;
  c10::SmallVector<DType, kMaxOperands> dtypes;
  for (const auto* accesses : {&pass.outputs, &pass.inputs}) {
    for (const Access& access : *accesses) {
      tensors.push_back(buffers.tensor_of(access));
      dtypes.push_back(access.dtype);
    }
  }
  elemwise::run_standalone(
      Call(fused_signature()),
      {pass.op, values_at(pass.integers, buffers.sizes), pass.device, loop, dtypes, tensors});
}

}  // namespace

at::DimVector values_at(const Slots& slots, const Sizes& sizes) {
  at::DimVector values;
  for (int slot : slots) values.push_back(sizes[slot]);
  return values;
}

Plan::Plan(int input_count, std::vector<SizeStep> steps, std::vector<NewBuffer> buffers,
           std::vector<Pass> passes, std::vector<Write> writes)
    : input_count_(input_count),
      steps_(std::move(steps)),
      buffers_(std::move(buffers)),
      passes_(std::move(passes)),
      writes_(std::move(writes)),
      prepared_(passes_.size()),
      is_written_(input_count) {
  for (const Write& write : writes_) is_written_[write.input] = true;
  for (const Pass& pass : passes_) TORCH_INTERNAL_ASSERT(pass.shape.size() < kMaxRank - 2);
  find_lifetimes();
  find_levels();
}

// No allocation comes after a write to an input, since it might fail.
void Plan::find_lifetimes() {
  const int count = passes_.size();
  std::vector<int> first(buffers_.size(), count), last(buffers_.size());
  int first_write = count;
  for (int i = 0; i < count; ++i) {
    for (const auto* accesses : {&passes_[i].outputs, &passes_[i].inputs}) {
      for (const Access& access : *accesses) {
        if (!access.is_in_memory() && access.kind != Kind::kValue) continue;
        if (const int buffer = access.buffer - input_count_; buffer >= 0) {
          prepared_[i].reads_new_values |= access.kind == Kind::kValue;
          first[buffer] = std::min(first[buffer], i);
          last[buffer] = i;
        } else if (accesses == &passes_[i].outputs) {
          first_write = std::min(first_write, i);
        }
      }
    }
  }
  for (int i = 0; i < int(buffers_.size()); ++i) {
    if (first[i] == count) {
      if (!buffers_[i].is_temporary) unused_.push_back(i);
      continue;
    }
    prepared_[std::min(first[i], first_write)].allocated.push_back(i);
    if (buffers_[i].is_temporary) prepared_[last[i]].freed.push_back(i);
  }
}

// Inputs that are written to share no memory with others, so passes meet only in whole buffers.
void Plan::find_levels() {
  // For each buffer, the lowest levels at which a further pass may read it and write it.
  std::vector<int> to_read(input_count_ + buffers_.size()), to_write(to_read.size());
  int count = 0;
  for (size_t i = 0; i < passes_.size(); ++i) {
    const Pass& pass = passes_[i];
    if (!pass.script || prepared_[i].reads_new_values) return;
    int& level = prepared_[i].level;
    for (const Access& output : pass.outputs) {
      if (output.kind == Kind::kSums) return;
      level = std::max(level, to_write[output.buffer]);
    }
    for (const Access& input : pass.inputs) {
      if (input.is_in_memory()) level = std::max(level, to_read[input.buffer]);
    }
    for (const Access& input : pass.inputs) {
      if (input.is_in_memory())
        to_write[input.buffer] = std::max(to_write[input.buffer], level + 1);
    }
    for (const Access& output : pass.outputs)
      to_read[output.buffer] = to_write[output.buffer] = level + 1;
    count = std::max(count, level + 1);
  }
  level_count_ = count;
}

bool Plan::bind(c10::ArrayRef<Given> inputs, Sizes& sizes) const {
  const auto read = [&](const SizeStep& step) {
    const Given& given = inputs[step.a];
    // A guard on a float compares its bits.
    if (step.op == SizeOp::kNumber)
      return int64_t(given.number.value.to_element(given.number.dtype));
    return (step.op == SizeOp::kSize ? given.tensor->sizes() : given.tensor->strides())[step.b];
  };
  return evaluate(steps_, read, sizes);
}

bool Plan::takes_longer_than(int64_t elements, const Sizes& sizes) const {
  for (const Pass& pass : passes_) {
    int64_t count = 1;
    for (int slot : pass.shape) count *= sizes[slot];
    if ((elements -= count) < 0 || !pass.device.is_cpu()) return true;
  }
  return false;
}

Plan::Ranges Plan::check(c10::ArrayRef<Given> inputs, const Sizes& sizes) const {
  const Call call(fused_signature());
  c10::SmallVector<int64_t, 32> spans;
  for (const Given& given : inputs) {
    const at::Tensor* const x = given.tensor;
    if (x != nullptr) call.check_storage(kName, *x);
    spans.push_back(x ? span_of(x->sizes(), x->strides()) : 0);
  }
  for (const NewBuffer& buffer : buffers_)
    spans.push_back(span_of(values_at(buffer.shape, sizes), values_at(buffer.strides, sizes)));
  Ranges ranges = check_writes(call, inputs, spans);
  check_bounds(spans, sizes);
  return ranges;
}

// An optimizer's step has thousands of inputs, so only those that meet in memory are compared.
Plan::Ranges Plan::check_writes(const Call& call, c10::ArrayRef<Given> inputs,
                                c10::IntArrayRef spans) const {
  Ranges ranges;
  if (writes_.empty()) return ranges;
  for (size_t i = 0; i < inputs.size(); ++i) {
    const at::Tensor* const x = inputs[i].tensor;
    if (x == nullptr || spans[i] == 0) continue;
    // Copying a struct that was just written field by field would stall the processor.
    MemoryRange& range = ranges.emplace_back();
    range.begin = static_cast<const char*>(x->const_data_ptr());
    range.end = range.begin + spans[i] * x->element_size();
    range.tensor = x;
    range.is_written = is_written_[i];
    ELEMWISE_CHECK(!range.is_written || !overlaps_itself(*x), call,
                   "more than one element of a tensor that the function writes to refers to a "
                   "single memory location");
  }
  std::sort(ranges.begin(), ranges.end(),
            [](const auto& a, const auto& b) { return std::less<>()(a.begin, b.begin); });
  for (auto a = ranges.begin(); a != ranges.end(); ++a) {
    for (auto b = a + 1; b != ranges.end() && std::less<>()(b->begin, a->end); ++b) {
      ELEMWISE_CHECK(!(a->is_written && may_overlap(*a->tensor, *b->tensor)) &&
                         !(b->is_written && may_overlap(*b->tensor, *a->tensor)),
                     call, kSharesMemory);
    }
  }
  return ranges;
}

// A guard that the planner had missed would otherwise let a pass run outside its tensors.
void Plan::check_bounds(c10::IntArrayRef spans, const Sizes& sizes) const {
  for (const Pass& pass : passes_) {
    bool is_inside = std::all_of(pass.shape.begin(), pass.shape.end(),
                                 [&](int slot) { return sizes[slot] > 0; });
    const int table = pass.script ? -1 : table_of(pass.op);
    int operand = 0;
    for (const auto* accesses : {&pass.outputs, &pass.inputs}) {
      for (const Access& access : *accesses) {
        const bool is_table = operand++ == table;
        if (!access.is_in_memory()) {
          const int64_t at = access.kind == Kind::kValue ? sizes[access.offset] : 0;
          is_inside &= pass.script && (at == 0 || (at > 0 && at < spans[access.buffer]));
          continue;
        }
        int64_t first = sizes[access.offset], last = first;
        const auto extend = [&](int size, int stride) {
          (sizes[stride] < 0 ? first : last) += (sizes[size] - 1) * sizes[stride];
        };
        for (size_t dim = 0; dim < pass.shape.size(); ++dim)
          extend(pass.shape[dim], access.strides[dim]);
        if (is_table) extend(pass.integers[0], pass.integers[1]);
        is_inside &= first >= 0 && last < spans[access.buffer];
      }
    }
    TORCH_INTERNAL_ASSERT(is_inside, "elemwise.fused: a plan does not fit the sizes of this call");
  }
}

std::shared_ptr<const Plan::Composed> Plan::composed(size_t index, c10::ArrayRef<Given> inputs,
                                                     c10::ArrayRef<at::Tensor> made,
                                                     const Sizes& sizes) const {
  const Pass& pass = passes_[index];
  const Prepared& prepared = prepared_[index];
  const auto if_free = [&](auto action) {
    if (prepared.is_busy.test_and_set(std::memory_order_acquire)) return;
    action();
    prepared.is_busy.clear(std::memory_order_release);
  };
  c10::SmallVector<uint64_t, 16> values;
  for (const Access& access : pass.inputs) {
    if (!access.is_by_value()) continue;
    const Operand operand = value_of(access, inputs, made, sizes);
    values.push_back(operand.value.to_element(operand.dtype));
  }
  std::shared_ptr<const Composed> last;
  if_free([&] { last = prepared.last; });
  if (last && last->values == values) return last;

  c10::SmallVector<Operand, Script::kMaxInputs> operands;
  for (const Access& access : pass.inputs) {
    operands.push_back(access.is_by_value()
                           ? value_of(access, inputs, made, sizes)
                           : Operand{kName, nullptr, {}, access.dtype, false, true, 0});
  }
  Composition composition(*pass.script, operands);
  Program& whole = composition.builder.program;
  for (size_t i = 0; i < operands.size(); ++i) {
    if (!operands[i].is_by_value()) whole.nodes[composition[i].operand.node].operand = i;
  }
  for (int output : pass.script->outputs) composition.add_output(output);
  for (size_t i = 0; i < pass.outputs.size(); ++i) {
    const DType terms = whole.nodes[whole.outputs[i]].dtype, sums = pass.outputs[i].dtype;
    if (pass.outputs[i].kind == Kind::kSums && sums != terms)
      whole.outputs[i] = whole.step(Op::cast, terms, sums, {whole.outputs[i]});
  }
  const auto next = std::make_shared<Composed>(Composed{values, extract(whole, whole.outputs), {}});
  for (Node& node : next->program.nodes) {
    next->may_fail |= node.is_step() && may_fail(node.op, node.type);
    if (node.kind != Node::Kind::kInput) continue;
    node.is_iota = pass.inputs[node.operand].kind == Kind::kIota;
    next->reads.push_back(std::exchange(node.operand, pass.outputs.size() + next->reads.size()));
  }
  for (size_t i = 0; i < pass.outputs.size(); ++i)
    next->program.summed |= uint32_t{pass.outputs[i].kind == Kind::kSums} << i;
  if_free([&] { prepared.last = next; });
  return next;
}

Plan::Programs Plan::programs_for(c10::ArrayRef<Given> inputs, const Sizes& sizes) const {
  Programs programs;
  for (size_t i = 0; i < passes_.size(); ++i) {
    const bool is_ready = passes_[i].script && !prepared_[i].reads_new_values;
    programs.push_back(is_ready ? composed(i, inputs, {}, sizes) : nullptr);
  }
  return programs;
}

// Larger buffers may want huge pages, and larger temporaries should be freed early.
bool Plan::suits_queue(const Programs& programs, const Sizes& sizes) const {
  constexpr int64_t kMostBytes = 1 << 20;
  if (level_count_ < 0) return false;
  int64_t temporary_bytes = 0;
  for (const NewBuffer& buffer : buffers_) {
    int64_t bytes = size_of(buffer.dtype);
    for (int slot : buffer.shape) bytes *= sizes[slot];
    if ((buffer.is_temporary ? temporary_bytes += bytes : bytes) > kMostBytes) return false;
  }
  return std::none_of(programs.begin(), programs.end(), [](const auto& x) { return x->may_fail; });
}

Plan::Tensors Plan::allocate_at_once(const Sizes& sizes) const {
  Tensors made;
  for (const NewBuffer& buffer : buffers_) made.push_back(allocate(buffer, sizes));
  return made;
}

void Plan::begin_writes(c10::ArrayRef<Given> inputs) const {
  for (const Write& write : writes_) {
    const at::Tensor& target = *inputs[write.input].tensor;
    if (write.is_counted) target.unsafeGetTensorImpl()->bump_version();
    target.mutable_data_ptr();  // gives a lazy clone memory of its own
  }
}

void Plan::add_pass(size_t index, const std::shared_ptr<const Composed>& program,
                    c10::ArrayRef<Given> inputs, const Tensors& made, const Sizes& sizes,
                    PassQueue& queue) const {
  const Pass& pass = passes_[index];
  Loop& loop = queue.add(prepared_[index].level, pass.device, {program, &program->program});
  Buffers{inputs, made, sizes}.fill(loop, pass, program->reads);
  simplify(loop, program->program);
}

Plan::Tensors Plan::run_in_turn(Programs& programs, c10::ArrayRef<Given> inputs,
                                const Sizes& sizes) const {
  Tensors made(buffers_.size());
  c10::SmallVector<HugePageRequest, 8> huge_pages;
  huge_pages.resize(buffers_.size());
  const auto allocate_all = [&](const std::vector<int>& buffers) {
    for (int i : buffers) huge_pages[i] = prepare_pages(made[i] = allocate(buffers_[i], sizes));
  };
  allocate_all(unused_);
  begin_writes(inputs);
  for (size_t i = 0; i < passes_.size(); ++i) {
    allocate_all(prepared_[i].allocated);
    if (passes_[i].script) {
      if (!programs[i]) programs[i] = composed(i, inputs, made, sizes);
      run_program(passes_[i], programs[i]->program, programs[i]->reads, {inputs, made, sizes});
    } else {
      run_standalone(passes_[i], {inputs, made, sizes});
    }
    for (int buffer : prepared_[i].freed) {
      huge_pages[buffer].reset();
      made[buffer].reset();
    }
  }
  return made;
}

Plan::Tensors Plan::run_together(const Programs& programs, c10::ArrayRef<Given> inputs,
                                 const Sizes& sizes) const {
  Tensors made = allocate_at_once(sizes);
  begin_writes(inputs);
  PassQueue queue;
  for (size_t i = 0; i < passes_.size(); ++i) {
    if (queue.is_full()) queue.run();
    add_pass(i, programs[i], inputs, made, sizes, queue);
  }
  queue.run();
  for (size_t i = 0; i < made.size(); ++i) {
    if (buffers_[i].is_temporary) made[i].reset();
  }
  return made;
}

Plan::Tensors Plan::run(c10::ArrayRef<Given> inputs, const Sizes& sizes) const {
  constexpr int kPassesForALevel = 8;
  check(inputs, sizes);
  count_runs(1);
  Programs programs = programs_for(inputs, sizes);
  const bool is_wide = level_count_ > 0 && int(passes_.size()) >= kPassesForALevel * level_count_;
  return is_wide && suits_queue(programs, sizes) ? run_together(programs, inputs, sizes)
                                                 : run_in_turn(programs, inputs, sizes);
}

Plan::Queued Plan::enqueue(c10::ArrayRef<Given> inputs, const Sizes& sizes,
                           PassQueue& queue) const {
  constexpr size_t kMostPasses = 32;  // a longer plan fills a queue of its own
  // A plan that writes nothing gives no ranges, though its passes may read.
  if (passes_.size() > (writes_.empty() ? 0 : kMostPasses)) return Queued::kNever;
  const Ranges ranges = check(inputs, sizes);
  // Programs hold the values of 0-dim tensors, so no write to those may be waiting.
  if (queue.is_full() || !queue.claim(ranges)) return Queued::kNotYet;
  const Programs programs = programs_for(inputs, sizes);
  // A lazy clone moves to other memory than has been claimed.
  const auto moves = [](const MemoryRange& x) {
    return x.is_written && x.tensor->mutable_data_ptr() != x.begin;
  };
  if (!suits_queue(programs, sizes) || std::any_of(ranges.begin(), ranges.end(), moves))
    return Queued::kNever;
  Tensors made = allocate_at_once(sizes);
  begin_writes(inputs);
  for (size_t i = 0; i < passes_.size(); ++i) add_pass(i, programs[i], inputs, made, sizes, queue);
  for (at::Tensor& buffer : made) queue.keep(std::move(buffer));
  return Queued::kYes;
}

}  // namespace elemwise
