// Takes what a call is given, and gives the inputs of a replay; see _fusion/replay.py.
#pragma once

#include "python/watches.h"

namespace elemwise {

py::tuple tuple_of(c10::ArrayRef<PyObject*> objects);

// A call's *values* are what it is given, then the watched values, and then constants, sizes and
// what is derived from those.
class InputReader {
 public:
  // The values of the last call that was read. It borrows the given ones. Calls may share one only
  // if they have the same function and no other Python has run between them.
  class Values {
   public:
    Values() = default;
    Values(const Values&) = delete;
    ~Values();

   private:
    friend InputReader;

    // Gives the object that was there.
    PyObject* replace(size_t position, PyObject* value);
    void set(size_t position, py::object value);

    SmallVector<PyObject*, 128> objects_;
    size_t first_owned_ = 0;
    SmallVector<bool, 128> is_new_;  // the derived values have yet to follow it
    bool is_watched_ = false;        // the watches that read no argument have passed
  };

  // It borrows the objects among the fields of a `Reading`.
  explicit InputReader(py::handle reading);

  // Takes what `make_input_reader` gives.
  static const InputReader& of(PyObject* function);

  // False if the function might now do something else. The inputs are borrowed from `values`.
  bool read(c10::ArrayRef<PyObject*> given, Values& values, Objects& inputs) const;

 private:
  struct Derived {
    int position;
    PyObject* function;
    std::vector<int> operands;
    PyObject* type;
  };

  bool read_watches(Values& values) const;
  bool read_sizes(Values& values) const;
  bool derive(Values& values) const;

  size_t given_count_;
  std::vector<Watch> watches_;
  std::vector<int> all_watches_, argument_watches_;  // indices; the latter depend on an argument
  c10::ArrayRef<PyObject*> later_;                   // the constants, among all that follow
  const Guards* guards_ = nullptr;
  std::vector<int> sized_;  // the position of each of the guards' results
  std::vector<Derived> derived_;
  std::vector<std::pair<int, PyObject*>> pinned_;
  std::vector<std::pair<int, int>> twins_;
  std::vector<int> positions_;  // of the inputs
};

}  // namespace elemwise
