// Finds and runs replays, for te.fuse and te.accelerate alike.
#pragma once

#include "python/input_reader.h"

namespace elemwise {

// The arguments of a call, as the vectorcall protocol has them.
struct Arguments {
  PyObject* const* values;
  Py_ssize_t positional;
  PyObject* keywords;  // or null

  c10::ArrayRef<PyObject*> all() const {
    return {values, size_t(positional + (keywords ? PyTuple_GET_SIZE(keywords) : 0))};
  }
};

// Those of a tuple and a dict, which must outlive it.
class UnpackedArguments : public Arguments {
 public:
  UnpackedArguments(PyObject* args, PyObject* kwargs);
  UnpackedArguments(const UnpackedArguments&) = delete;

 private:
  Objects values_;
  py::object keywords_;
};

// Gives what a call is *given*: `instance` unless that is null, the arguments, and the function.
Objects all_given(PyObject* instance, c10::ArrayRef<PyObject*> arguments, PyObject* function);

// The fields of a Replay of _fusion/replay.py.
struct Replay {
  PyObject *inputs, *run, *text, *pack, *plans, *check, *checked;

  explicit Replay(PyObject* tuple);

  // Gives the function's result. If `run` raises, it gives null and leaves the error set. Nothing
  // has been written then.
  py::object run_on(py::handle found_inputs) const;
};

// Gives a tuple of a fused function's replays for a key. `calls` is its dict of those.
py::object replays_for(py::handle calls, py::handle key);

}  // namespace elemwise
