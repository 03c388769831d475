// The Python module: the table of ops, and a short cut past the dispatcher for plain calls.
#include <ATen/PythonTorchFunctionTLS.h>
#include <ATen/record_function.h>
#include <pybind11/stl.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "ops/backend.h"
#include "ops/cpu_runner.h"
#include "ops/gradients.h"

namespace elemwise {
namespace {

namespace py = pybind11;
using Key = c10::DispatchKey;
using Kind = Parameter::Kind;

// The keys at which the dispatcher would do nothing for a call that needs no gradient.
bool is_plain(c10::DispatchKeySet keys) {
  constexpr c10::DispatchKeySet kPlain({Key::CPU, Key::AutogradCPU, Key::AutocastCPU, Key::CUDA,
                                        Key::AutogradCUDA, Key::AutocastCUDA, Key::ADInplaceOrView,
                                        Key::BackendSelect});
  return (keys.raw_repr() & ~kPlain.raw_repr()) == 0;
}

// No mode, transform, tracer or profiler wants to see the call.
bool is_unobserved() {
  return is_plain(c10::impl::tls_local_dispatch_key_set().included_) &&
         !at::impl::torch_function_mode_enabled() &&
         !at::getStepCallbacksUnlessEmpty(at::RecordScope::FUNCTION).has_value();
}

const at::Tensor* plain_tensor(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return is_plain(tensor.key_set()) && !needs_gradient(tensor) ? &tensor : nullptr;
}

bool read_operand(Call& call, const Parameter& parameter, PyObject* object) {
  if (const at::Tensor* tensor = plain_tensor(object)) {
    call.add_tensor(parameter.name, *tensor, false);
  } else if (PyFloat_CheckExact(object)) {
    call.add_number(parameter.name, Number(PyFloat_AS_DOUBLE(object)), DType::kFloat64);
  } else if (PyLong_CheckExact(object) || PyBool_Check(object)) {
    int overflow = 0;
    const int64_t value = PyLong_AsLongLongAndOverflow(object, &overflow);
    if (overflow != 0) return false;
    call.add_number(parameter.name, Number(value),
                    PyBool_Check(object) ? DType::kBool : DType::kInt64);
  } else if (object == Py_None && parameter.kind == Kind::kOptionalOperand) {
    call.add_absent();
  } else {
    return false;
  }
  return true;
}

// False for anything unusual, which the general path then handles or reports.
bool read_argument(Call& call, const Parameter& parameter, PyObject* object) {
  switch (parameter.kind) {
    case Kind::kOptionalDType:
      if (object == Py_None) return true;
      [[fallthrough]];
    case Kind::kDType:
      if (!THPDtype_Check(object)) return false;
      call.dtype =
          call.checked_dtype(reinterpret_cast<THPDtype*>(object)->scalar_type, "the result");
      return true;
    case Kind::kUpper:
      call.upper = object == Py_True;
      return PyBool_Check(object);
    case Kind::kOptionalInt: {
      int overflow = 0;
      if (!PyLong_CheckExact(object)) return object == Py_None;
      call.*parameter.integer = PyLong_AsLongLongAndOverflow(object, &overflow);
      return overflow == 0;
    }
    case Kind::kRounding:
      if (!PyUnicode_CheckExact(object)) return false;
      call.rounding = py::handle(object).cast<std::string_view>();
      return true;
    default:
      return read_operand(call, parameter, object);
  }
}

// Whether the result may be large enough for other Python threads to gain from the wait.
bool may_run_long(const Call& call) {
  double bound = 1;
  const at::TensorBase* previous = nullptr;
  for (const Operand& operand : call) {
    if (operand.is_by_value() || (previous && previous->sizes() == operand.tensor->sizes()))
      continue;
    previous = operand.tensor;
    bound *= static_cast<double>(previous->numel());
  }
  return bound > 1 << 14;
}

// call(name, out, arguments) gives the result, or NotImplemented if the dispatcher is needed.
// `indices` maps names to signatures. It is on the C API to spare small calls pybind11's
// argument handling.
PyObject* call_directly(PyObject* indices, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  PyObject* const index =
      count == 3 && PyTuple_Check(args[2]) ? PyDict_GetItem(indices, args[0]) : nullptr;
  TORCH_CHECK_TYPE(index != nullptr, "expected an op's name, out and a tuple of arguments");
  const Signature& signature = signatures()[PyLong_AsSize_t(index)];
  if (size_t(PyTuple_GET_SIZE(args[2])) != signature.parameters.size() || !is_unobserved()) {
    Py_RETURN_NOTIMPLEMENTED;
  }
  Call call(signature);
  for (size_t i = 0; i < signature.parameters.size(); ++i) {
    if (!read_argument(call, signature.parameters[i], PyTuple_GET_ITEM(args[2], i)))
      Py_RETURN_NOTIMPLEMENTED;
  }
  if (args[1] != Py_None) {
    const at::Tensor* out = plain_tensor(args[1]);
    if (out == nullptr) Py_RETURN_NOTIMPLEMENTED;
    call.set_out(*out);
  }
  std::optional<py::gil_scoped_release> unlocked;
  if (may_run_long(call)) unlocked.emplace();
  at::TensorBase result = signature.run(call);
  unlocked.reset();
  return THPVariable_Wrap(std::move(result));
  END_HANDLE_TH_ERRORS
}

py::dict describe(const Signature& signature) {
  py::list parameters;
  for (const Parameter& p : signature.parameters) {
    parameters.append(py::make_tuple(p.name, p.schema_type(), p.keyword_only));
  }
  constexpr const char* kDomains[] = {"any", "numeric", "float"};
  return py::dict(py::arg("name") = signature.name, py::arg("family") = signature.family,
                  py::arg("domain") = kDomains[int(info(signature.op).domain)],
                  py::arg("parameters") = parameters);
}

}  // namespace

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::dict indices;
  py::list table;
  for (const Signature& signature : signatures()) {
    indices[py::str(signature.name)] = table.size();
    table.append(describe(signature));
  }
  static PyMethodDef definition{
      "call", reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(call_directly)),
      METH_FASTCALL, nullptr};
  module.attr("call") =
      py::reinterpret_steal<py::object>(PyCFunction_New(&definition, indices.ptr()));
  module.attr("table") = table;
  module.def("instruction_set", cpu_instruction_set);
  // Runners travel as addresses, since they come from other libraries.
  module.attr("cpu_runner") = reinterpret_cast<uintptr_t>(&cpu_runner());
  module.def("set_runner", [](const std::string& device, uintptr_t runner) {
    set_runner(c10::Device(device).type(), reinterpret_cast<const Runner*>(runner));
  });
}

}  // namespace elemwise
