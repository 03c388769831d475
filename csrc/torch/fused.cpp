#include "torch/fused.h"

#include <unordered_map>

#include "passes/extract.h"
#include "torch/backend.h"
#include "torch/compose.h"

namespace elemwise {
namespace {

static_assert(Script::kMaxInputs + Script::kMaxOutputs <= kMaxOperands);

const Signature& fused_signature() {
  static const Signature signature{"fused", "fused", Op::cast, {}, {}};
  return signature;
}

struct ParsedText {
  std::string text;
  Script script;
};

// Each thread has its own, so that there is no lock to wait for or to be held across a fork.
class ScriptCache {
 public:
  std::shared_ptr<const Script> get(std::string_view text) {
    auto found = entries_.find(text);
    if (found == entries_.end()) {
      Script script = parse_script(text);
      if (entries_.size() == kMaxEntries) entries_.clear();
      const auto entry = std::make_shared<ParsedText>(ParsedText{std::string(text), script});
      found = entries_.emplace(entry->text, entry).first;
    }
    return {found->second, &found->second->script};
  }

 private:
  static constexpr size_t kMaxEntries = 512;

  std::unordered_map<std::string_view, std::shared_ptr<const ParsedText>> entries_;
};

}  // namespace

std::shared_ptr<const Script> script_of(std::string_view text) {
  static thread_local ScriptCache cache;
  try {
    return cache.get(text);
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK_VALUE(false, "elemwise.fused: ", error.what());
  }
}

FusedCall::FusedCall(std::string_view text, size_t input_count)
    : call(fused_signature()), script_(script_of(text)) {
  ELEMWISE_CHECK(input_count == size_t(script_->input_count), call, "the program takes ",
                 script_->input_count, " inputs, but got ", input_count);
}

const char* FusedCall::next_name() const {
  static constexpr const char* kNames[Script::kMaxInputs] = {
      "x0", "x1", "x2",  "x3",  "x4",  "x5",  "x6",  "x7",
      "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15"};
  return kNames[inputs.size()];
}

Inputs FusedCall::tensors(uint32_t mask) const {
  Inputs selected;
  for (size_t i = 0; i < inputs.size(); ++i) {
    if (mask >> i & 1) selected.emplace_back(inputs[i].name, *inputs[i].tensor);
  }
  return selected;
}

Program FusedCall::add_inputs(const Program& program, uint32_t mask, c10::IntArrayRef shape,
                              Loop& loop) const {
  int operands[Script::kMaxInputs];
  for (size_t i = 0; i < inputs.size(); ++i) {
    operands[i] = loop.operand_count;
    if (mask >> i & 1) add_operand(loop, shape, {inputs[i].name, *inputs[i].tensor});
  }
  return extract(program, operands);
}

FusedCall::Results FusedCall::run() const {
  check_device(call);
  Composition values(*script_, inputs);
  const std::vector<int>& outputs = script_->outputs;
  Results results;
  for (int output : outputs) {
    const Inputs sources = tensors(values[output].inputs);
    const at::DimVector shape = broadcast_shape(call, sources);
    results.push_back(allocate(shape, result_strides(shape, sources, StrideRule::kTensorsOnly),
                               values[output].operand.dtype,
                               sources.empty() ? c10::Device(c10::kCPU) : call.device));
  }

  // One pass for each distinct shape among the outputs.
  uint32_t done = 0;
  for (size_t first = 0; first < outputs.size(); ++first) {
    const at::TensorBase& leader = results[first];
    if (done >> first & 1 || leader.numel() == 0 || leader.is_meta()) continue;
    const c10::IntArrayRef shape = leader.sizes();
    Program& program = values.program();
    program.outputs = {};
    Loop loop;
    start_loop(loop, shape);
    uint32_t needed = 0;
    for (size_t i = first; i < outputs.size(); ++i) {
      if (results[i].sizes() != shape || results[i].device() != leader.device()) continue;
      done |= 1 << i;
      needed |= values[outputs[i]].inputs;
      program.outputs.push_back(values.output_step(outputs[i]));
      add_operand(loop, shape, {"out", results[i]});
    }
    const Program part = add_inputs(program, needed, shape, loop);
    loop.simplify();
    run_checked(call, leader.device(), part, loop);
  }
  return results;
}

}  // namespace elemwise
