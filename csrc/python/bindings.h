// The parts of the Python module.
#pragma once

#include <torch/csrc/python_headers.h>
#include <torch/csrc/utils/pybind.h>

#include "ir/sizes.h"
#include "torch/call.h"

namespace elemwise {

namespace py = pybind11;

void bind_accelerate(py::module_& module);
void bind_call_each(py::module_& module);
void bind_convolution(py::module_& module);
void bind_counters(py::module_& module);
void bind_input_reader(py::module_& module);
void bind_short_cuts(py::module_& module);
void bind_recorder(py::module_& module);
void bind_plans(py::module_& module);
void bind_profile(py::module_& module);
void bind_replays(py::module_& module);
void bind_saving(py::module_& module);
void bind_scripts(py::module_& module);
void bind_fallback(py::module_& module);
void bind_stand_ins(py::module_& module);
void bind_walk(py::module_& module);
void bind_watches(py::module_& module);

// The state of this thread that PyTorch's ops read.
inline constexpr int64_t kGradientsBit = 1, kTangentsBit = 2;
int64_t ambient_state();
// The dtype, rank, device and contiguity of a plain tensor, and 0 for anything else.
inline constexpr int64_t kContiguousBit = 1;
int64_t tensor_code(PyObject* object);
int64_t tensor_code(const at::Tensor& tensor);

// Reads rows of (the name of an op, a, b).
std::vector<SizeStep> size_steps_of(py::handle rows);

// Binds a function of the C API, which spares a small call pybind11's handling of arguments.
template <auto kFunction>
void bind(py::module_& module, const char* name, int flags, py::handle self = py::none()) {
  static PyMethodDef definition{
      name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kFunction)), flags, nullptr};
  module.attr(name) = py::reinterpret_steal<py::object>(PyCFunction_New(&definition, self.ptr()));
}

// Borrowed references.
using Objects = c10::SmallVector<PyObject*, 32>;

inline c10::ArrayRef<PyObject*> items_of(PyObject* tuple) {
  return {PySequence_Fast_ITEMS(tuple), size_t(PyTuple_GET_SIZE(tuple))};
}

// Calls the Python function that gives a result its history, and returns what that does.
py::object record(py::handle name, py::handle arguments, int64_t weak, py::handle result,
                  bool has_tangents);

// Does so without Python, and gives a tuple of the results, if one of the plans fits. Otherwise it
// gives None.
py::object record_by_plan(py::handle plans, c10::ArrayRef<PyObject*> inputs,
                          c10::ArrayRef<at::Tensor> results);

// Does that by the plans for the calls with one `identity`, which all have one program.
py::object record_by_known_plan(const std::string& identity, py::handle name, py::handle arguments,
                                c10::ArrayRef<PyObject*> inputs, c10::ArrayRef<at::Tensor> results);

// Runs the text of a program with moves on a tuple of inputs that need no gradient.
py::object run_by_plan(py::handle text, py::handle inputs, int64_t weak);

// Copies an input that may change unnoticed before the backward pass; see _execute/snapshots.py.
at::Tensor snapshot(const at::Tensor& tensor);

// False for an object that is not exactly a bool, a float or an int that int64 holds.
bool read_number(const char* name, PyObject* object, Operand& operand);

inline std::optional<Operand> number_operand(const char* name, PyObject* object) {
  std::optional<Operand> operand(std::in_place);
  if (!read_number(name, object, *operand)) operand.reset();
  return operand;
}

py::handle to_python(c10::ScalarType dtype);
py::object wrap(at::TensorBase&& tensor);

// Up to so many, other Python threads gain nothing from the GIL while a call runs on the CPU.
inline constexpr int64_t kFewElements = 1 << 14;

}  // namespace elemwise
