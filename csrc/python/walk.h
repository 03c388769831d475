// A run of a fused function as it walks down the tree of known tapes; see _fusion/tape_cache.py and
// _fusion/tape.py. _fusion/trace.py subclasses it.
#pragma once

#include "python/bindings.h"
// This must follow Python.h.
#include <structmember.h>

namespace elemwise {

struct Walk {
  PyObject ob_base;
  PyObject *node, *tape, *slots, *inputs, *numbers, *stand_ins;
  PyObject* watched;   // the set of slots that only Python may read; see _fusion/foreign.py
  long long versions;  // the sum of the inputs' counters when they were first read
  char follows_strides, is_on;
};

inline Walk& walk_of(PyObject* self) { return *reinterpret_cast<Walk*>(self); }

// Records a call, and gives its result. It gives null, with no number added, unless the call is a
// known step with plain arguments.
py::object known_step(Walk& walk, PyObject* function, PyObject* args, PyObject* kwargs);

// Lists the stand-ins that something besides the walk refers to.
py::list escaped_stand_ins(const Walk& walk);

// Whether NumPy, or anything else that PyTorch does not know of, may write to a tensor's memory.
bool is_foreign(PyObject* object);

inline py::object steal(PyObject* object) {
  if (object == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(object);
}

template <auto kFunction>
PyMethodDef fast_call(const char* name) {
  return {name, reinterpret_cast<PyCFunction>(reinterpret_cast<void (*)()>(kFunction)),
          METH_FASTCALL, nullptr};
}

}  // namespace elemwise
