// The way past the dispatcher for plain calls. Anything unusual gives NotImplemented, and the
// general path then handles or reports it.
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/bindings.h"
#include "python/plain_calls.h"
#include "python/profile.h"
#include "torch/fused.h"
#include "torch/gradients.h"
#include "torch/run.h"

namespace elemwise {
namespace {

using Key = c10::DispatchKey;
using Kind = Parameter::Kind;

// Kernels of other ops run below autograd, with gradient mode still on.
bool must_record(GradientNeeds needs) {
  return needs && !c10::impl::tls_is_dispatch_key_excluded(Key::AutogradFunctionality);
}

// Where a call has no better name, a profiler is to see the op itself, with its arguments.
bool is_for_dispatcher(const Label* label) { return label && label->is_op() && has_observer(); }

const at::Tensor* plain_tensor(PyObject* object, GradientNeeds& needs) {
  if (!THPVariable_CheckExact(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  if (!is_plain(tensor.key_set())) return nullptr;
  needs.note(tensor);
  return &tensor;
}

std::optional<Operand> read_operand(Call& call, const char* name, PyObject* object, bool is_number,
                                    GradientNeeds& needs) {
  if (const at::Tensor* tensor = plain_tensor(object, needs))
    return call.operand_of(name, *tensor, is_number);
  return number_operand(name, object);
}

bool read_option(Call& call, const Parameter& parameter, PyObject* object) {
  if (parameter.kind == Kind::kOptionalDType && object == Py_None) return true;
  if (parameter.is_dtype()) {
    if (!THPDtype_Check(object)) return false;
    call.dtype = call.checked_dtype(reinterpret_cast<THPDtype*>(object)->scalar_type, "the result");
    return true;
  }
  if (parameter.kind == Kind::kUpper) {
    call.upper = object == Py_True;
    return PyBool_Check(object);
  }
  if (parameter.kind == Kind::kOptionalInt) {
    int overflow = 0;
    if (!PyLong_CheckExact(object)) return object == Py_None;
    call.*parameter.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
    return overflow == 0;
  }
  if (!PyUnicode_CheckExact(object)) return false;
  call.rounding = py::handle(object).cast<std::string_view>();
  return true;
}

bool read_argument(Call& call, const Parameter& parameter, PyObject* object, GradientNeeds& needs) {
  if (!parameter.is_operand()) return read_option(call, parameter, object);
  const bool absent = object == Py_None && parameter.kind == Kind::kOptionalOperand;
  const auto operand =
      absent ? Operand() : read_operand(call, parameter.name, object, false, needs);
  if (operand) call.add(*operand);
  return operand.has_value();
}

// Lets other Python threads run, if the result may be large enough for them to gain from that. On a
// GPU a call of any size may wait, for NVRTC or for room in the stream.
template <class Operands, class Work>
auto unlocked_if_long(const Operands& operands, Work work) {
  double bound = 1;
  const at::TensorBase* previous = nullptr;
  for (const Operand& operand : operands) {
    if (operand.is_by_value() || (previous && previous->sizes() == operand.tensor->sizes()))
      continue;
    previous = operand.tensor;
    bound *= static_cast<double>(previous->numel());
  }
  std::optional<py::gil_scoped_release> unlocked;
  if (bound > kFewElements || (previous && previous->is_cuda())) unlocked.emplace();
  return work();
}

// call(name, out, arguments). `indices` maps names to signatures.
PyObject* call_directly(PyObject* indices, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  PyObject* const index =
      count == 3 && PyTuple_Check(args[2]) ? PyDict_GetItem(indices, args[0]) : nullptr;
  TORCH_CHECK_TYPE(index != nullptr, "expected an op's name, out and a tuple of arguments");
  const Signature& signature = signatures()[PyLong_AsSize_t(index)];
  if (size_t(PyTuple_GET_SIZE(args[2])) != signature.parameters.size() || !has_no_mode())
    Py_RETURN_NOTIMPLEMENTED;
  const Label* const label = label_for_run(signature.name);
  if (is_for_dispatcher(label)) Py_RETURN_NOTIMPLEMENTED;
  Call call(signature);
  GradientNeeds needs;
  for (size_t i = 0; i < signature.parameters.size(); ++i) {
    if (!read_argument(call, signature.parameters[i], PyTuple_GET_ITEM(args[2], i), needs))
      Py_RETURN_NOTIMPLEMENTED;
  }
  if (args[1] != Py_None) {
    const at::Tensor* out = plain_tensor(args[1], needs);
    if (out == nullptr || needs) Py_RETURN_NOTIMPLEMENTED;
    call.set_out(*out);
  }
  const LabelScope scope(label);
  at::Tensor result(unlocked_if_long(call, [&] { return run(call); }));
  if (!must_record(needs) || !result.is_floating_point())
    return THPVariable_Wrap(std::move(result));
  if (!needs.forward && signature.kind == Signature::Kind::kElementwise) {
    std::string identity = signature.name + char(result.scalar_type());
    c10::SmallVector<PyObject*, 3> operands;
    for (PyObject* operand : items_of(args[2]).slice(0, call.operand_count)) {
      identity += operand == Py_None ? '-' : '+';
      if (operand != Py_None) operands.push_back(operand);
    }
    const py::object recorded = record_by_known_plan(identity, args[0], args[2], operands, result);
    if (!recorded.is_none()) return Py_NewRef(PyTuple_GET_ITEM(recorded.ptr(), 0));
  }
  return record(args[0], args[2], 0, wrap(std::move(result)), needs.forward).release().ptr();
  END_HANDLE_TH_ERRORS
}

// call_fused(inputs, program, weak) gives a tuple.
PyObject* call_fused_directly(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3, "expected inputs, a program and a mask");
  if (!PyTuple_Check(args[0]) || !PyUnicode_CheckExact(args[1]) || !has_no_mode())
    Py_RETURN_NOTIMPLEMENTED;
  const Label* const label = label_for_run("fused");
  if (is_for_dispatcher(label)) Py_RETURN_NOTIMPLEMENTED;
  const auto weak = py::handle(args[2]).cast<int64_t>();
  const auto text = py::handle(args[1]).cast<std::string_view>();
  FusedCall fused(parsed(text), PyTuple_GET_SIZE(args[0]));
  GradientNeeds needs;
  for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(args[0]); ++i) {
    const auto operand = read_operand(fused.call, fused.next_name(), PyTuple_GET_ITEM(args[0], i),
                                      weak >> i & 1, needs);
    if (!operand) Py_RETURN_NOTIMPLEMENTED;
    fused.inputs.push_back(*operand);
  }
  if (fused.script().has_moves) {
    if (needs || fused.call.device.is_meta()) Py_RETURN_NOTIMPLEMENTED;
    return run_by_plan(args[1], args[0], weak).release().ptr();
  }
  const LabelScope scope(label);
  unlocked_if_long(fused.inputs, [&] { fused.run(); });
  auto& results = fused.destinations;
  const auto outputs = [&] {
    py::tuple wrapped(results.size());
    for (size_t i = 0; i < results.size(); ++i) wrapped[i] = wrap(std::move(results[i].tensor));
    return wrapped;
  };
  if (!must_record(needs)) return outputs().release().ptr();
  const py::str name("fused");
  const py::tuple arguments = py::make_tuple(py::handle(args[0]), py::handle(args[1]));
  if (!needs.forward && weak == 0) {
    c10::SmallVector<at::Tensor, 4> tensors;
    for (const Destination& result : results) tensors.emplace_back(result.tensor);
    py::object recorded =
        record_by_known_plan(std::string(text), name, arguments, items_of(args[0]), tensors);
    if (!recorded.is_none()) return recorded.release().ptr();
  }
  return record(name, arguments, weak, outputs(), needs.forward).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace

py::object wrap(at::TensorBase&& tensor) {
  PyObject* const object = THPVariable_Wrap(std::move(tensor));
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

bool read_number(const char* name, PyObject* object, Operand& operand) {
  if (PyFloat_CheckExact(object)) {
    operand = Operand::number(name, Number(PyFloat_AS_DOUBLE(object)), DType::kFloat64);
    return true;
  }
  if (!PyLong_CheckExact(object) && !PyBool_Check(object)) return false;
  int overflow = 0;
  const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
  operand =
      Operand::number(name, Number(value), PyBool_Check(object) ? DType::kBool : DType::kInt64);
  return overflow == 0;
}

void bind_short_cuts(py::module_& module) {
  py::dict indices;
  for (const Signature& signature : signatures()) indices[py::str(signature.name)] = indices.size();
  bind<call_directly>(module, "call", METH_FASTCALL, indices);
  bind<call_fused_directly>(module, "call_fused", METH_FASTCALL);
}

}  // namespace elemwise
