// Registers every signature with the dispatcher, as `name` and as `_name_out`. The second mutates
// its first argument and returns nothing, the one form of `out=` that functionalization accepts.
#include <ATen/core/LegacyTypeDispatch.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/library.h>

#include "ops/call.h"
#include "ops/gradients.h"

namespace elemwise {
namespace {

using Kind = Parameter::Kind;

struct Form {
  const Signature& signature;
  bool has_out;

  std::string name() const { return has_out ? "_" + signature.name + "_out" : signature.name; }

  // Operands are always tensors. Bit i of `weak` says that operand i stands for a number.
  std::string schema() const {
    std::string positional = has_out ? "Tensor(a!) out, " : "", keywords;
    for (const Parameter& parameter : signature.parameters) {
      std::string& text = parameter.keyword_only ? keywords : positional;
      text += c10::str(parameter.schema_type(), " ", parameter.name);
      text += parameter.default_value ? c10::str("=", parameter.default_value, ", ") : ", ";
    }
    return c10::str(name(), "(", positional, "*, ", keywords, "int weak=0) -> ",
                    has_out ? "()" : "Tensor");
  }

  size_t argument_count() const { return has_out + signature.parameters.size() + 1; }
  c10::IValue* arguments(torch::jit::Stack& stack) const {
    return &*(stack.end() - argument_count());
  }
};

void read_arguments(Call& call, c10::IValue* argument) {
  const int64_t weak = argument[call.signature.parameters.size()].toInt();
  for (const Parameter& parameter : call.signature.parameters) {
    c10::IValue& value = *argument++;
    if (value.isNone()) {
      if (parameter.is_operand()) call.add_absent();
    } else if (parameter.kind == Kind::kDType || parameter.kind == Kind::kOptionalDType) {
      call.dtype = call.checked_dtype(value.toScalarType(), "the result");
    } else if (parameter.kind == Kind::kUpper) {
      call.upper = value.toBool();
    } else if (parameter.kind == Kind::kOptionalInt) {
      call.*parameter.integer = value.toInt();
    } else if (parameter.kind == Kind::kRounding) {
      call.rounding = value.toStringRef();
    } else {
      if (value.toTensor().is_neg()) value = value.toTensor().resolve_neg();
      call.add_tensor(parameter.name, value.toTensor(), (weak >> call.operand_count) & 1);
    }
  }
}

class DeviceKernel final : public c10::OperatorKernel {
 public:
  explicit DeviceKernel(Form form) : form_(form) {}

  void operator()(const c10::OperatorHandle&, c10::DispatchKeySet, torch::jit::Stack* stack) {
    c10::IValue* const arguments = form_.arguments(*stack);
    Call call(form_.signature);
    read_arguments(call, arguments + form_.has_out);
    if (form_.has_out) call.set_out(arguments[0].toTensor());
    at::Tensor result(form_.signature.run(call));
    // The memory of a lazily negated view holds the opposite of its values.
    if (result.is_neg()) result._neg_view().neg_();
    torch::jit::drop(*stack, form_.argument_count());
    if (!form_.has_out) stack->emplace_back(std::move(result));
  }

 private:
  Form form_;
};

class AutogradKernel final : public c10::OperatorKernel {
 public:
  explicit AutogradKernel(Form form) : form_(form) {}

  void operator()(const c10::OperatorHandle& op, c10::DispatchKeySet keys,
                  torch::jit::Stack* stack) {
    const c10::IValue* const arguments = form_.arguments(*stack);
    const auto needs = [](const c10::IValue& value) {
      return value.isTensor() && needs_gradient(value.toTensor());
    };
    if (std::any_of(arguments, arguments + form_.argument_count(), needs) &&
        is_differentiable(arguments)) {
      ELEMWISE_CHECK(!form_.has_out, form_,
                     "functions with out=... arguments don't support "
                     "automatic differentiation, but one of the arguments requires grad");
      ELEMWISE_CHECK_AS(NotImplementedError, false, form_,
                        "an input needs a gradient, and gradients "
                        "are not implemented; use torch.no_grad() or detach()");
    }
    const at::AutoDispatchBelowADInplaceOrView guard;
    op.redispatchBoxed(keys & c10::after_ADInplaceOrView_keyset, stack);
  }

 private:
  bool is_differentiable(const c10::IValue* arguments) const {
    if (!form_.signature.may_give_floats || form_.signature.op != Op::cast)
      return form_.signature.may_give_floats;
    return c10::isFloatingType(arguments[form_.has_out + 1].toScalarType());
  }

  Form form_;
};

template <class Kernel>
torch::CppFunction boxed(c10::DispatchKey key, Form form) {
  return torch::dispatch(key,
                         torch::CppFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(form)));
}

}  // namespace

TORCH_LIBRARY(elemwise, library) {
  using Key = c10::DispatchKey;
  for (const Signature& signature : signatures()) {
    for (const Form form : {Form{signature, false}, Form{signature, true}}) {
      const std::string name = form.name();
      library.def(form.schema().c_str());
      // Every device and layout reaches the kernel, which refuses what it cannot do by name.
      for (Key key :
           {Key::CompositeExplicitAutograd, Key::NestedTensorCPU, Key::NestedTensorCUDA}) {
        library.impl(name.c_str(), boxed<DeviceKernel>(key, form));
      }
      library.impl(name.c_str(), boxed<AutogradKernel>(Key::Autograd, form));
      // PyTorch's fallback for this key cannot handle a mutating op that returns nothing.
      library.impl(name.c_str(),
                   torch::dispatch(Key::Negative, torch::CppFunction::makeFallthrough()));
    }
  }
}

}  // namespace elemwise
