#include "python/input_reader.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "python/walk.h"

namespace elemwise {
namespace input_readers {
namespace {

constexpr const char* kCapsule = "torch_elemwise input reader";

// `self` is a tuple of the reader and its Reading, which the garbage collector can thus follow.
const InputReader& reader_in(PyObject* self) {
  return *static_cast<InputReader*>(PyCapsule_GetPointer(PyTuple_GET_ITEM(self, 0), kCapsule));
}

// Gives a tuple of the inputs, or None.
PyObject* read_inputs(PyObject* self, PyObject* given) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyTuple_Check(given), "expected a tuple");
  InputReader::Values values;
  Objects inputs;
  if (!reader_in(self).read(items_of(given), values, inputs)) Py_RETURN_NONE;
  return tuple_of(inputs).release().ptr();
  END_HANDLE_TH_ERRORS
}

py::object make(const py::tuple& reading) {
  static PyMethodDef definition{"read_inputs", read_inputs, METH_O, nullptr};
  const py::capsule reader(
      new InputReader(reading), kCapsule,
      +[](void* owned) { delete static_cast<InputReader*>(owned); });
  return steal(PyCFunction_New(&definition, py::make_tuple(reader, reading).ptr()));
}

c10::ArrayRef<PyObject*> rows_of(py::handle reading, const char* field) {
  const py::object rows = reading.attr(field);
  TORCH_CHECK_TYPE(PyTuple_Check(rows.ptr()), "expected a tuple as ", field);
  return items_of(rows.ptr());
}

}  // namespace
}  // namespace input_readers

py::tuple tuple_of(c10::ArrayRef<PyObject*> objects) {
  py::tuple tuple(objects.size());
  for (size_t i = 0; i < objects.size(); ++i)
    PyTuple_SET_ITEM(tuple.ptr(), i, Py_NewRef(objects[i]));
  return tuple;
}

InputReader::Values::~Values() {
  for (size_t i = first_owned_; i < objects_.size(); ++i) Py_XDECREF(objects_[i]);
}

PyObject* InputReader::Values::replace(size_t position, PyObject* value) {
  PyObject* const old = std::exchange(objects_[position], value);
  if (!is_new_[position]) is_new_[position] = !is_same(value, old);
  return old;
}

void InputReader::Values::set(size_t position, py::object value) {
  Py_XDECREF(replace(position, value.release().ptr()));
}

InputReader::InputReader(py::handle reading)
    : given_count_(reading.attr("given_count").cast<size_t>()),
      later_(input_readers::rows_of(reading, "later")),
      sized_(reading.attr("sized").cast<std::vector<int>>()),
      twins_(reading.attr("twins").cast<std::vector<std::pair<int, int>>>()),
      positions_(reading.attr("positions").cast<std::vector<int>>()) {
  using input_readers::rows_of;
  std::vector<bool> depends_on_argument(given_count_, true);
  depends_on_argument.back() = false;  // the function
  for (PyObject* row : rows_of(reading, "watches")) {
    const int index = watches_.size(), parent = watches_.emplace_back(row).parent();
    depends_on_argument.push_back(parent >= 0 && depends_on_argument[parent]);
    all_watches_.push_back(index);
    if (depends_on_argument.back()) argument_watches_.push_back(index);
  }
  if (const py::object guards = reading.attr("guards"); !guards.is_none())
    guards_ = &guards_in(guards.ptr());
  for (PyObject* row : rows_of(reading, "derived")) {
    const auto [position, function, operands, type] =
        py::handle(row).cast<std::tuple<int, py::handle, std::vector<int>, py::handle>>();
    derived_.push_back({position, function.ptr(), operands, type.ptr()});
  }
  for (PyObject* row : rows_of(reading, "pinned"))
    pinned_.emplace_back(py::handle(items_of(row)[0]).cast<int>(), items_of(row)[1]);
}

const InputReader& InputReader::of(PyObject* function) {
  TORCH_CHECK_TYPE(PyCFunction_Check(function) &&
                       PyCFunction_GET_FUNCTION(function) == input_readers::read_inputs,
                   "expected a reader of inputs");
  return input_readers::reader_in(PyCFunction_GET_SELF(function));
}

bool InputReader::read_watches(Values& values) const {
  for (int index : values.is_watched_ ? argument_watches_ : all_watches_) {
    py::object value = watches_[index].read(values.objects_.begin());
    if (!value) return false;
    values.set(given_count_ + index, std::move(value));
  }
  return values.is_watched_ = true;
}

bool InputReader::read_sizes(Values& values) const {
  if (guards_ == nullptr) return true;
  Sizes sizes;
  if (!guards_->hold_for({values.objects_.begin(), given_count_ + watches_.size()}, sizes))
    return false;
  for (size_t i = 0; i < sized_.size(); ++i)
    values.set(sized_[i], py::int_(sizes[guards_->results[i]]));
  return true;
}

// The functions are pure, so each is called only if an operand is new.
bool InputReader::derive(Values& values) const {
  const auto is_new = [&](int position) { return values.is_new_[position]; };
  for (const Derived& next : derived_) {
    if (std::none_of(next.operands.begin(), next.operands.end(), is_new)) continue;
    Objects operands;
    for (int position : next.operands) operands.push_back(values.objects_[position]);
    PyObject* const value =
        PyObject_Vectorcall(next.function, operands.data(), operands.size(), nullptr);
    // The function itself may not get this far.
    for (PyObject* kind : {PyExc_ArithmeticError, PyExc_TypeError, PyExc_ValueError}) {
      if (value == nullptr && PyErr_ExceptionMatches(kind)) return PyErr_Clear(), false;
    }
    values.set(next.position, steal(value));
    if (py::type::handle_of(value).ptr() != next.type) return false;
  }
  for (const Derived& next : derived_) {
    for (int position : next.operands) values.is_new_[position] = false;
  }
  return true;
}

bool InputReader::read(c10::ArrayRef<PyObject*> given, Values& values, Objects& inputs) const {
  TORCH_CHECK_TYPE(given.size() == given_count_, "expected ", given_count_, " values");
  auto& objects = values.objects_;
  if (objects.size() == 0) {
    const size_t watched = given_count_ + watches_.size(), count = watched + later_.size();
    values.is_new_.resize_uninitialised(count);
    objects.resize_uninitialised(count);
    std::fill_n(values.is_new_.begin(), count, true);
    values.first_owned_ = given_count_;
    std::fill_n(std::copy(given.begin(), given.end(), objects.begin()), watches_.size(), nullptr);
    for (size_t i = watched; i < count; ++i) objects[i] = Py_NewRef(later_[i - watched]);
  } else {
    for (size_t i = 0; i < given_count_; ++i) values.replace(i, given[i]);
  }
  if (!read_watches(values) || !read_sizes(values) || !derive(values)) return false;
  for (const auto& [position, expected] : pinned_) {
    const int differs = PyObject_RichCompareBool(objects[position], expected, Py_NE);
    if (differs < 0) throw py::error_already_set();
    if (differs) return false;
  }
  for (const auto& [first, second] : twins_) {
    if (objects[first] != objects[second]) return false;
  }
  for (int position : positions_) inputs.push_back(objects[position]);
  return true;
}

void bind_input_reader(py::module_& module) {
  module.def("make_input_reader", input_readers::make);
}

}  // namespace elemwise
