// Hands Python the calls of our ops that need a gradient or a plan.
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "python/bindings.h"
#include "torch/gradients.h"
#include "torch/moves.h"

namespace elemwise {
namespace {

// Never released: the interpreter is gone when statics are destroyed.
py::handle recorder, plans_finder, planned_runner;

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

std::vector<at::Tensor> run_planned(const ParsedText& program, at::TensorList inputs,
                                    int64_t weak) {
  const c10::NoGradGuard recorded_by_the_caller;
  const py::gil_scoped_acquire locked;
  return planned_runner(program.text, inputs.vec(), weak).cast<std::vector<at::Tensor>>();
}

}  // namespace

py::object record_by_known_plan(const std::string& identity, py::handle name, py::handle arguments,
                                c10::ArrayRef<PyObject*> inputs,
                                c10::ArrayRef<at::Tensor> results) {
  constexpr size_t kMaxPrograms = 1024;
  static auto& known = *new std::unordered_map<std::string, py::object>;  // under the GIL
  const auto found = known.find(identity);
  const bool is_known = found != known.end();
  const py::object plans = is_known ? found->second : plans_finder(name, arguments);
  py::object recorded = record_by_plan(plans, inputs, results);
  if (recorded.is_none()) {
    known.erase(identity);  // Python may have dropped these plans, and be about to add to others
  } else if (!is_known) {
    if (known.size() >= kMaxPrograms) std::exchange(known, {});
    known[identity] = plans;
  }
  return recorded;
}

py::object record(py::handle name, py::handle arguments, int64_t weak, py::handle result,
                  bool has_tangents) {
  return recorder(name, arguments, weak, result, has_tangents);
}

py::object run_by_plan(py::handle text, py::handle inputs, int64_t weak) {
  return planned_runner(text, inputs, weak);
}

void bind_recorder(py::module_& module) {
  set_recorder(record_call);
  module.def("set_callbacks", [](py::object record, py::object find_plans, py::object run) {
    recorder = record.release();
    plans_finder = find_plans.release();
    planned_runner = run.release();
    set_move_runner(run_planned);
  });
  // For tests, which would otherwise need a process without Python.
  module.def("run_unplanned",
             torch::wrap_pybind_function(
                 [](std::string_view text, const std::vector<at::Tensor>& inputs, int64_t weak) {
                   const std::shared_ptr<const ParsedText> program = parsed(text);
                   FusedCall(program, inputs.size()).add_inputs(inputs, weak);
                   return run_unplanned(*program, inputs, weak);
                 }));
}

}  // namespace elemwise
