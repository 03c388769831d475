// Hands a call that needs a gradient to Python.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "python/bindings.h"
#include "torch/gradients.h"

namespace elemwise {
namespace {

py::handle recorder;  // never released: the interpreter is gone when statics are destroyed

py::object as_argument(const c10::IValue& value, bool is_dtype = false) {
  if (value.isNone()) return py::none();
  if (value.isTensor()) return py::cast(value.toTensor());
  if (value.isTensorList()) return py::tuple(py::cast(value.toTensorVector()));
  if (value.isString()) return py::str(value.toStringRef());
  if (value.isBool()) return py::bool_(value.toBool());
  if (!is_dtype) return py::int_(value.toInt());
  return py::reinterpret_borrow<py::object>(to_python(value.toScalarType()));
}

c10::IValue record_call(const Signature* signature, c10::ArrayRef<c10::IValue> arguments,
                        const c10::IValue& result, bool has_tangents) {
  const py::gil_scoped_acquire locked;
  py::tuple values(arguments.size() - 1);
  for (size_t i = 0; i < values.size(); ++i) {
    values[i] = as_argument(arguments[i], signature && signature->parameters[i].is_dtype());
  }
  const py::object recorded = record(py::str(signature ? signature->name : "fused"), values,
                                     arguments.back().toInt(), as_argument(result), has_tangents);
  if (signature != nullptr) return recorded.cast<at::Tensor>();
  return recorded.cast<std::vector<at::Tensor>>();
}

}  // namespace

py::object record(py::handle name, py::handle arguments, int64_t weak, py::handle result,
                  bool has_tangents) {
  return recorder(name, arguments, weak, result, has_tangents);
}

void bind_recorder(py::module_& module) {
  set_recorder(record_call);
  module.def("set_recorder", [](py::object function) { recorder = function.release(); });
}

}  // namespace elemwise
