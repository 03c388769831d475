// Registers every signature with the dispatcher, as `name` and as `_name_out`. The second mutates
// its first argument and returns nothing, the one form of `out=` that functionalization accepts.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "torch/fused.h"
#include "torch/gradients.h"
#include "torch/moves.h"
#include "torch/run.h"

namespace elemwise {
namespace {

using Kind = Parameter::Kind;
using Key = c10::DispatchKey;
using torch::jit::Stack;

constexpr const char* kFusedSchema =
    "fused(Tensor[] inputs, str program, *, int weak=0) -> Tensor[]";

Recorder record = nullptr;

struct Form {
  const Signature& signature;
  bool has_out;

  std::string name() const { return has_out ? "_" + signature.name + "_out" : signature.name; }

  // Operands are always tensors. Bit i of `weak` says that operand i stands for a number.
  std::string schema() const {
    std::string positional = has_out ? "Tensor(a!) out, " : "", keywords;
    for (const Parameter& parameter : signature.parameters) {
      // Much of PyTorch, vmap for one, cannot take a tensor that is keyword-only.
      std::string& text = parameter.keyword_only && !parameter.is_operand() ? keywords : positional;
      text += c10::str(parameter.schema_type(), " ", parameter.name);
      text += parameter.default_value ? c10::str("=", parameter.default_value, ", ") : ", ";
    }
    return c10::str(name(), "(", positional, "*, ", keywords, "int weak=0) -> ",
                    has_out ? "()" : "Tensor");
  }

  size_t argument_count() const { return has_out + signature.parameters.size() + 1; }
  c10::IValue* arguments(Stack& stack) const { return &*(stack.end() - argument_count()); }
};

void read_arguments(Call& call, c10::IValue* argument) {
  const int64_t weak = argument[call.signature.parameters.size()].toInt();
  for (const Parameter& parameter : call.signature.parameters) {
    c10::IValue& value = *argument++;
    if (value.isNone()) {
      if (parameter.is_operand()) call.add({});
    } else if (parameter.is_dtype()) {
      call.dtype = call.checked_dtype(value.toScalarType(), "the result");
    } else if (parameter.kind == Kind::kUpper) {
      call.upper = value.toBool();
    } else if (parameter.kind == Kind::kOptionalInt) {
      call.*parameter.integer = value.toInt();
    } else if (parameter.kind == Kind::kRounding) {
      call.rounding = value.toStringRef();
    } else {
      if (value.toTensor().is_neg()) value = value.toTensor().resolve_neg();
      call.add(call.operand_of(parameter.name, value.toTensor(), weak >> call.operand_count & 1));
    }
  }
}

class DeviceKernel final : public c10::OperatorKernel {
 public:
  explicit DeviceKernel(Form form) : form_(form) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, Stack* stack) {
    c10::IValue* const arguments = form_.arguments(*stack);
    Call call(form_.signature);
    read_arguments(call, arguments + form_.has_out);
    if (form_.has_out) call.set_out(arguments[0].toTensor());
    at::Tensor result(run(call));
    // The memory of a lazily negated view holds the opposite of its values.
    if (result.is_neg()) result._neg_view().neg_();
    torch::jit::drop(*stack, form_.argument_count());
    if (!form_.has_out) stack->emplace_back(std::move(result));
  }

 private:
  Form form_;
};

std::vector<at::Tensor> fused(at::TensorList inputs, std::string_view program, int64_t weak) {
  const std::shared_ptr<const ParsedText> found = parsed(program);
  FusedCall fused(found, inputs.size());
  fused.add_inputs(inputs, weak);
  if (found->script.has_moves) return run_with_moves(*found, inputs, weak);
  fused.run();
  return fused.take_results();
}

// The result is computed first, in the caller's modes, so that transforms further out still see it.
// Python is entered only to record it.
class AutogradKernel final : public c10::OperatorKernel {
 public:
  // No form stands for `fused`.
  explicit AutogradKernel(std::optional<Form> form) : form_(form) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys, Stack* stack) {
    const c10::ArrayRef<c10::IValue> given =
        torch::jit::last(*stack, op.schema().arguments().size());
    const GradientNeeds needs = needs_of(given);
    TORCH_CHECK(!needs || record, op.schema().name(),
                ": gradients need the Python package torch_elemwise; for inference, use "
                "c10::InferenceMode or torch::NoGradGuard");
    const Stack arguments = needs ? given.vec() : Stack();
    {
      const at::AutoDispatchBelowADInplaceOrView guard;
      op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
    }
    if (!needs) return;
    stack->back() =
        record(form_ ? &form_->signature : nullptr, arguments, stack->back(), needs.forward);
  }

 private:
  GradientNeeds needs_of(c10::ArrayRef<c10::IValue> arguments) const {
    GradientNeeds needs;
    if (!form_) {
      for (const c10::IValue& input : arguments[0].toListRef()) needs.note(input.toTensor());
      return needs;
    }
    for (const c10::IValue& value : arguments) {
      if (value.isTensor()) needs.note(value.toTensor());
    }
    if (!needs || !form_->signature.may_give_floats) return {};
    const bool is_cast = form_->signature.op == Op::cast;
    if (is_cast && !c10::isFloatingType(arguments[form_->has_out + 1].toScalarType())) return {};
    ELEMWISE_CHECK(!form_->has_out, *form_,
                   "functions with out=... arguments don't support automatic differentiation, but "
                   "one of the arguments requires grad");
    return needs;
  }

  std::optional<Form> form_;
};

template <class Kernel, class Argument>
torch::CppFunction boxed(Key key, Argument argument) {
  return torch::dispatch(
      key, torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(argument)));
}

}  // namespace

void set_recorder(Recorder recorder) { record = recorder; }

TORCH_LIBRARY(elemwise, library) {
  // Every device and layout reaches the kernel, which refuses what it cannot do by name.
  constexpr Key kDeviceKeys[] = {Key::CompositeExplicitAutograd, Key::NestedTensorCPU,
                                 Key::NestedTensorCUDA};
  for (const Signature& signature : signatures()) {
    for (const Form form : {Form{signature, false}, Form{signature, true}}) {
      const std::string name = form.name();
      library.def(form.schema().c_str(), {at::Tag::pt2_compliant_tag});
      for (Key key : kDeviceKeys) library.impl(name.c_str(), boxed<DeviceKernel>(key, form));
      library.impl(name.c_str(), boxed<AutogradKernel>(Key::Autograd, form));
      // PyTorch's fallback for this key cannot handle a mutating op that returns nothing.
      library.impl(name.c_str(),
                   torch::dispatch(Key::Negative, torch::CppFunction::makeFallthrough()));
    }
  }
  library.def(kFusedSchema, {at::Tag::pt2_compliant_tag});
  for (Key key : kDeviceKeys) library.impl("fused", torch::dispatch(key, fused));
  library.impl("fused", boxed<AutogradKernel>(Key::Autograd, std::nullopt));
}

}  // namespace elemwise
