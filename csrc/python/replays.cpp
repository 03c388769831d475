#include "python/replays.h"

#include <ATen/SavedTensorHooks.h>
#include <torch/csrc/Exceptions.h>

#include "python/profile.h"
#include "python/walk.h"

namespace elemwise {

UnpackedArguments::UnpackedArguments(PyObject* args, PyObject* kwargs) : values_(items_of(args)) {
  if (PyDict_GET_SIZE(kwargs) != 0) {
    keywords_ = steal(PySequence_Tuple(kwargs));
    PyObject* value;
    for (Py_ssize_t at = 0; PyDict_Next(kwargs, &at, nullptr, &value);) values_.push_back(value);
  }
  static_cast<Arguments&>(*this) = {values_.data(), PyTuple_GET_SIZE(args), keywords_.ptr()};
}

Objects all_given(PyObject* instance, c10::ArrayRef<PyObject*> arguments, PyObject* function) {
  Objects given;
  if (instance != nullptr) given.push_back(instance);
  given.append(arguments.begin(), arguments.end());
  given.push_back(function);
  return given;
}

Replay::Replay(PyObject* tuple) {
  PyObject** const fields[] = {&inputs, &run, &text, &pack, &plans, &check, &checked};
  TORCH_CHECK_TYPE(PyTuple_Check(tuple) && items_of(tuple).size() == std::size(fields),
                   "expected a replay");
  for (size_t i = 0; i < std::size(fields); ++i) *fields[i] = PyTuple_GET_ITEM(tuple, i);
}

py::object Replay::run_on(py::handle found_inputs) const {
  PyObject* const arguments[] = {found_inputs.ptr(), text};
  PyObject* const results = PyObject_Vectorcall(run, arguments, 2, nullptr);
  return results ? steal(PyObject_CallOneArg(pack, steal(results).ptr())) : py::object();
}

py::object replays_for(py::handle calls, py::handle key) {
  static PyObject* const kReplays = PyUnicode_InternFromString("replays");
  PyObject* const found = PyDict_GetItem(calls.ptr(), key.ptr());
  return found ? steal(PyObject_GetAttr(found, kReplays)) : py::tuple();
}

namespace replays {
namespace {

// Gives the class of the error that is set, if the owner handles it. The error itself is dropped,
// with the tensors that its traceback holds.
py::object take_error(py::handle owner) {
  const py::error_already_set error;
  if (!error.matches(owner.attr("_replay_errors"))) throw error;
  return error.type();
}

// call_by_replay(owner, label, calls, function, args, kwargs) makes a call of a fused function; see
// _fusion/function.py. The owner's methods take a call that none of them fits, or whose replay
// raises. A label of None says that the call has begun already.
PyObject* call_by_replay(PyObject*, PyObject* const* parts, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(
      count == 6 && PyDict_Check(parts[2]) && PyTuple_Check(parts[4]) && PyDict_Check(parts[5]),
      "expected an owner, a label, calls, a function, args and kwargs");
  const py::handle owner = parts[0], label = parts[1], args = parts[4], kwargs = parts[5];
  std::optional<CallScope> scope;
  if (!label.is_none()) {
    scope.emplace(label.ptr());
    if (at::SavedTensorDefaultHooks::get_hooks())
      return owner.attr("_under_hooks")(args, kwargs).release().ptr();
  }
  const UnpackedArguments arguments(args.ptr(), kwargs.ptr());
  const py::tuple given = tuple_of(all_given(nullptr, arguments.all(), parts[3]));
  py::object key = key_of_arguments(given);
  if (arguments.keywords != nullptr) key = py::make_tuple(key, py::handle(arguments.keywords));
  const py::object replays = replays_for(parts[2], key);
  for (PyObject* fields : items_of(replays.ptr())) {
    const Replay replay(fields);
    const py::object inputs = steal(PyObject_CallOneArg(replay.inputs, given.ptr()));
    if (inputs.is_none()) continue;
    if (py::object result = replay.run_on(inputs)) return result.release().ptr();
    const py::object kind = take_error(owner);
    return owner.attr("_after_failure")(kind, key, given, args, kwargs).release().ptr();
  }
  return owner.attr("_after_miss")(key, given, args, kwargs).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace replays

void bind_replays(py::module_& module) {
  bind<replays::call_by_replay>(module, "call_by_replay", METH_FASTCALL);
}

}  // namespace elemwise
