#include "torch/fused.h"

#include <unordered_map>

#include "passes/shapes.h"
#include "torch/compose.h"
#include "torch/execute.h"
#include "torch/follow_strides.h"
#include "torch/profile.h"
#include "torch/reductions.h"

namespace elemwise {
namespace {

static_assert(Script::kMaxOperands <= kMaxOperands);

// Each thread has its own, so that there is no lock to wait for or to be held across a fork.
class ScriptCache {
 public:
  std::shared_ptr<const ParsedText> get(std::string_view text) {
    auto found = entries_.find(text);
    if (found == entries_.end()) {
      Script script = parse_script(text);
      if (entries_.size() == kMaxEntries) entries_.clear();
      const auto entry =
          std::make_shared<ParsedText>(ParsedText{std::string(text), script, sources_of(script)});
      found = entries_.emplace(entry->text, entry).first;
    }
    return found->second;
  }

 private:
  static constexpr size_t kMaxEntries = 512;

  std::unordered_map<std::string_view, std::shared_ptr<const ParsedText>> entries_;
};

}  // namespace

const Signature& fused_signature() {
  static const Signature signature{"fused", "fused", Op::cast, {}, {}};
  return signature;
}

std::shared_ptr<const ParsedText> parsed(std::string_view text) {
  static thread_local ScriptCache cache;
  try {
    return cache.get(text);
  } catch (const std::invalid_argument& error) {
    TORCH_CHECK_VALUE(false, "elemwise.fused: ", error.what());
  }
}

FusedCall::FusedCall(std::shared_ptr<const ParsedText> program, size_t input_count)
    : call(fused_signature()), parsed_(std::move(program)) {
  ELEMWISE_CHECK(input_count == size_t(script().input_count), call, "the program takes ",
                 script().input_count, " inputs, but got ", input_count);
  ELEMWISE_CHECK_AS(
      ValueError, !script().has_spans, call,
      "span= stands only in the passes that a fused function prints, which cannot be run as text");
  destinations.resize(script().outputs.size());
}

const char* input_name(size_t position) {
  static constexpr const char* kNames[Script::kMaxInputs] = {
      "x0", "x1", "x2",  "x3",  "x4",  "x5",  "x6",  "x7",
      "x8", "x9", "x10", "x11", "x12", "x13", "x14", "x15"};
  return position < Script::kMaxInputs ? kNames[position] : "an input";
}

void FusedCall::add_inputs(c10::ArrayRef<at::Tensor> tensors, int64_t numbers) {
  for (const at::Tensor& tensor : tensors)
    inputs.push_back(call.operand_of(next_name(), tensor, numbers >> inputs.size() & 1));
}

// Inputs that travel by value are constants to the builder, which numbers only the others.
uint32_t FusedCall::tensors_behind(int value) const {
  uint32_t tensors = 0;
  for (size_t i = 0, position = 0; i < inputs.size(); ++i) {
    if (!inputs[i].is_by_value()) tensors |= (parsed_->sources[value] >> i & 1) << position++;
  }
  return tensors;
}

std::vector<at::Tensor> FusedCall::take_results() {
  std::vector<at::Tensor> results;
  for (Destination& destination : destinations) results.emplace_back(std::move(destination.tensor));
  return results;
}

// An update may not broadcast the value that it replaces, as an in-place op may not.
void FusedCall::check_updates(const Inputs& tensors) const {
  int value = script().input_count;
  for (const Script::Statement& statement : script().statements) {
    const int result = value++, old = statement.operands[0].value;
    if (statement.signature->kind != Signature::Kind::kUpdate) continue;
    if (parsed_->sources[old] == parsed_->sources[result]) continue;
    const at::DimVector before = broadcast_shape(call, selected(tensors, tensors_behind(old))),
                        after = broadcast_shape(call, selected(tensors, tensors_behind(result)));
    ELEMWISE_CHECK(before == after, call, "an update would broadcast a value of shape ", before,
                   " to ", after);
  }
}

void FusedCall::run() {
  count_runs(1);
  Composition values(script(), inputs);
  values.builder.rule = StrideRule::kTensorsOnly;
  for (size_t i = 0; i < destinations.size(); ++i) {
    values.add_output(script().outputs[i]);
    destinations[i].sources = tensors_behind(script().outputs[i]);
  }
  if (script().version >= 2) {
    check_updates(values.builder.inputs);
    follow_strides(call, script(), inputs, destinations.data());
  }
  (script().reduction_count == 0 ? execute : execute_with_reductions)(call, values.builder,
                                                                      destinations.data());
}

}  // namespace elemwise
