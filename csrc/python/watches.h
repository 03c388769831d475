// What te.fuse checks before it reuses a trace. In Python this would cost more than a small call.
#pragma once

#include "python/bindings.h"

namespace elemwise {

// Gives a word that is equal for two arguments only if their parts of a key are.
int64_t key_word(PyObject* argument);
// Takes a tuple of a call's arguments and then its function, and gives what its replays share.
py::object key_of_arguments(py::handle given);

// A read of one value and a test of it, as _fusion/watches.py makes them. It borrows its objects.
class Watch {
 public:
  // The tuple has the position of an earlier value, what to read of it, a Test, and what that
  // expects.
  explicit Watch(PyObject* fields);

  // Gives the position of the value that it reads, or -1 if it reads none.
  Py_ssize_t parent() const { return parent_; }
  // Gives its value, or null if the test fails.
  py::object read(PyObject* const* earlier_values) const;

 private:
  Py_ssize_t parent_;
  PyObject* key_;
  long test_;
  PyObject* expected_;
};

// Gives `given` and then the value of each watch, or null if a test fails.
py::object watched_values(PyObject* watches, PyObject* given);

// Says whether two objects are one, or are equal numbers, strings, devices or tuples of such.
bool is_same(PyObject* value, PyObject* expected);

// Guards on the sizes of some values, and the steps whose results are wanted where they hold.
struct Guards {
  std::vector<SizeStep> steps;
  std::vector<int> results;

  bool hold_for(c10::ArrayRef<PyObject*> values, Sizes& sizes) const;
};

// Takes what `make_guards` gives.
const Guards& guards_in(PyObject* capsule);

}  // namespace elemwise
