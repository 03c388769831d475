// Takes the steps of a tape that are known. In Python a step would cost several times the op that
// it stands for.
#include "python/walk.h"

#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/plain_calls.h"
#include "python/stand_ins.h"

namespace elemwise {
namespace {

// The fields of a Prefix, and the values of `roles`.
enum NodeField { kNext, kEntry, kStandIn, kHidesGradients };
enum Role { kStep = 1, kKeyedMetadata };

// Never released: the interpreter is gone when statics are destroyed.
PyObject* roles;

void append(PyObject* list, py::handle item) {
  if (PyList_Append(list, item.ptr()) != 0) throw py::error_already_set();
}

py::object id_of(py::handle object) { return steal(PyLong_FromVoidPtr(object.ptr())); }

int64_t version_of(PyObject* object) {
  if (!THPVariable_Check(object)) return 0;
  const auto& counter = THPVariable_Unpack(object).unsafeGetTensorImpl()->version_counter();
  return counter.enabled() ? counter.current_version() : 0;
}

bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  const at::NoGradGuard unrecorded;
  const at::Tensor x = a.contiguous(), y = b.contiguous();
  return x.numel() == 0 || std::memcmp(x.const_data_ptr(), y.const_data_ptr(), x.nbytes()) == 0;
}

PyObject* child(const Walk& walk, py::handle key) {
  return PyDict_GetItem(PyTuple_GET_ITEM(walk.node, kNext), key.ptr());
}

// Goes to `node`, whose value `tensor` then stands for, unless it is null. Gives the new slot.
py::object advance(Walk& walk, PyObject* node, PyObject* tensor) {
  const py::int_ slot(PyList_GET_SIZE(walk.tape));
  if (tensor != nullptr) py::handle(walk.slots)[id_of(tensor)] = slot;
  append(walk.tape, PyTuple_GET_ITEM(node, kEntry));
  Py_SETREF(walk.node, Py_NewRef(node));
  return slot;
}

py::object add_input(Walk& walk, PyObject* node, PyObject* tensor) {
  const py::object slot = advance(walk, node, tensor);
  py::handle(walk.inputs)[slot] = py::handle(tensor);
  walk.versions += version_of(tensor);
  walk.follows_strides |= !(tensor_code(tensor) & kContiguousBit);
  return slot;
}

// How an entry refers to a plain argument. Null for any other, for an input that is new here, and
// for a tensor in foreign memory.
py::object reference_to(Walk& walk, PyObject* value) {
  static PyObject *const kIs = PyUnicode_InternFromString("is"),
                         *const kInt = PyUnicode_InternFromString("int"),
                         *const kFloat = PyUnicode_InternFromString("float"),
                         *const kMinusZero = PyUnicode_InternFromString("-0.0");
  if (PyBool_Check(value) || value == Py_None || THPDtype_Check(value) ||
      PyUnicode_CheckExact(value))
    return steal(PyTuple_Pack(2, kIs, value));
  if (const std::optional<Operand> number = number_operand("", value)) {
    // -0.0 has a name of its own, since it would compare equal to a 0.0 in a program's text.
    const double real = number->value.to_double();
    PyObject* const kind = !is_float(number->dtype)          ? kInt
                           : real == 0 && std::signbit(real) ? kMinusZero
                                                             : kFloat;
    const py::int_ position(PyList_GET_SIZE(walk.numbers));
    append(walk.numbers, value);
    return steal(PyTuple_Pack(2, kind, position.ptr()));
  }
  if (PyObject* const slot = PyDict_GetItem(walk.slots, id_of(value).ptr())) {
    const bool is_watched = PySet_GET_SIZE(walk.watched) != 0 && PySet_Contains(walk.watched, slot);
    return py::reinterpret_borrow<py::object>(is_watched ? nullptr : slot);
  }
  const int64_t code = tensor_code(value);
  PyObject* const node = code == 0 || is_foreign(value) ? nullptr : child(walk, py::int_(code));
  return node == nullptr ? py::object() : add_input(walk, node, value);
}

// Gives what the step's call returns. `first` is the call's first tensor.
py::object take_step(Walk& walk, PyObject* node, PyObject* first) {
  PyObject* const form = PyTuple_GET_ITEM(node, kStandIn);
  if (form == Py_None) {
    // An input keeps its slot, since nothing writes to it and a cast to its own dtype is idle.
    PyObject* const slot = PyDict_GetItem(walk.slots, id_of(first).ptr());
    const bool is_input = slot != nullptr && PyDict_GetItem(walk.inputs, slot) == first;
    advance(walk, node, is_input ? nullptr : first);
    return py::reinterpret_borrow<py::object>(first);
  }
  const py::object stand_in =
      new_stand_in(reinterpret_cast<THPDtype*>(PyTuple_GET_ITEM(form, 0))->scalar_type,
                   reinterpret_cast<THPDevice*>(PyTuple_GET_ITEM(form, 1))->device);
  append(walk.stand_ins, stand_in);
  advance(walk, node, stand_in.ptr());
  return stand_in;
}

PyObject* or_none(py::object result) {
  return result ? result.release().ptr() : Py_NewRef(Py_None);
}

// (function, types, args, kwargs), as a TorchFunctionMode's. What is not known goes to `call`.
PyObject* torch_function(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 || count == 4, "expected a function, types, args and kwargs");
  PyObject *const function = args[0], *const given = args[2],
                  *const kwargs = count == 4 ? args[3] : Py_None;
  PyObject* const found = !walk_of(self).is_on ? nullptr : PyDict_GetItem(roles, function);
  const long role = found == nullptr ? 0 : PyLong_AsLong(found);
  if (role == kStep) {
    if (py::object result = known_step(walk_of(self), function, given, kwargs))
      return result.release().ptr();
  }
  if (role == kKeyedMetadata && PyTuple_Check(given) && PyTuple_GET_SIZE(given) == 1 &&
      THPVariable_CheckExact(PyTuple_GET_ITEM(given, 0)) &&
      (kwargs == Py_None || PyDict_Size(kwargs) == 0)) {
    return PyObject_Call(function, given, nullptr);
  }
  return py::handle(self)
      .attr("call")(py::handle(function), py::handle(given), py::handle(kwargs))
      .release()
      .ptr();
  END_HANDLE_TH_ERRORS
}

// Whether a stand-in has been written to or given a history, or an input has been written to.
py::bool_ has_hidden_changes(const Walk& walk) {
  int64_t versions = 0;
  for (const auto [slot, input] : py::reinterpret_borrow<py::dict>(walk.inputs))
    versions += version_of(input.ptr());
  for (const py::handle stand_in : py::reinterpret_borrow<py::list>(walk.stand_ins)) {
    if (version_of(stand_in.ptr()) != 0 || THPVariable_Unpack(stand_in.ptr()).requires_grad())
      return true;
  }
  return versions != walk.versions;
}

template <auto kFunction, Py_ssize_t kCount>
PyObject* method(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == kCount, "expected ", kCount, " arguments");
  if constexpr (kCount == 0) return or_none(kFunction(walk_of(self)));
  if constexpr (kCount == 1) return or_none(kFunction(walk_of(self), args[0]));
  if constexpr (kCount == 2) return or_none(kFunction(walk_of(self), args[0], args[1]));
  if constexpr (kCount == 3) return or_none(kFunction(walk_of(self), args[0], args[1], args[2]));
  END_HANDLE_TH_ERRORS
}

PyObject* new_walk(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* const self = type->tp_alloc(type, 0);
  if (self == nullptr) return nullptr;
  Walk& walk = walk_of(self);
  walk.node = Py_NewRef(Py_None);
  for (PyObject** list : {&walk.tape, &walk.numbers, &walk.stand_ins}) *list = PyList_New(0);
  for (PyObject** dict : {&walk.slots, &walk.inputs}) *dict = PyDict_New();
  walk.watched = PySet_New(nullptr);
  return self;
}

void delete_walk(PyObject* self) {
  Walk& walk = walk_of(self);
  for (PyObject* part :
       {walk.node, walk.tape, walk.slots, walk.inputs, walk.numbers, walk.stand_ins, walk.watched})
    Py_XDECREF(part);
  PyTypeObject* const type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

}  // namespace

py::object known_step(Walk& walk, PyObject* function, PyObject* args, PyObject* kwargs) {
  const Py_ssize_t number_count = PyList_GET_SIZE(walk.numbers);
  const auto unknown = [&] {
    PyList_SetSlice(walk.numbers, number_count, PY_SSIZE_T_MAX, nullptr);
    return py::object();
  };
  if (!PyTuple_Check(args) || PyTuple_GET_SIZE(args) == 0) return {};
  py::tuple references(PyTuple_GET_SIZE(args)), named(kwargs == Py_None ? 0 : PyDict_Size(kwargs));
  for (size_t i = 0; i < references.size(); ++i) {
    py::object reference = reference_to(walk, PyTuple_GET_ITEM(args, i));
    if (!reference) return unknown();
    PyTuple_SET_ITEM(references.ptr(), i, reference.release().ptr());
  }
  PyObject *name, *value;
  for (Py_ssize_t at = 0, i = 0; !named.empty() && PyDict_Next(kwargs, &at, &name, &value); ++i) {
    const py::object reference = reference_to(walk, value);
    if (!reference) return unknown();
    PyTuple_SET_ITEM(named.ptr(), i, steal(PyTuple_Pack(2, name, reference.ptr())).release().ptr());
  }
  const py::int_ output(0), state(ambient_state());
  PyObject* const node = child(walk, steal(PyTuple_Pack(5, function, references.ptr(), named.ptr(),
                                                        output.ptr(), state.ptr())));
  if (node == nullptr || PyTuple_GET_ITEM(node, kHidesGradients) == Py_True) return unknown();
  return take_step(walk, node, PyTuple_GET_ITEM(args, 0));
}

py::list escaped_stand_ins(const Walk& walk) {
  py::list found;
  for (Py_ssize_t i = 0; i < PyList_GET_SIZE(walk.stand_ins); ++i) {
    PyObject* const stand_in = PyList_GET_ITEM(walk.stand_ins, i);
    if (Py_REFCNT(stand_in) > 1) append(found.ptr(), stand_in);
  }
  return found;
}

bool is_foreign(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return false;
  const at::Tensor& tensor = THPVariable_Unpack(object);
  return is_plain(tensor.key_set()) && tensor.is_cpu() && !tensor.storage().resizable();
}

void bind_walk(py::module_& module) {
  static PyMethodDef methods[] = {fast_call<torch_function>("__torch_function__"),
                                  fast_call<method<known_step, 3>>("known_step"),
                                  fast_call<method<take_step, 2>>("take_step"),
                                  fast_call<method<add_input, 2>>("add_input"),
                                  fast_call<method<reference_to, 1>>("reference_to"),
                                  fast_call<method<has_hidden_changes, 0>>("has_hidden_changes"),
                                  fast_call<method<escaped_stand_ins, 0>>("escaped"),
                                  {}};
  static PyMemberDef members[] = {
      {"node", T_OBJECT_EX, offsetof(Walk, node), 0, nullptr},
      {"tape", T_OBJECT_EX, offsetof(Walk, tape), READONLY, nullptr},
      {"slots", T_OBJECT_EX, offsetof(Walk, slots), READONLY, nullptr},
      {"inputs", T_OBJECT_EX, offsetof(Walk, inputs), READONLY, nullptr},
      {"numbers", T_OBJECT_EX, offsetof(Walk, numbers), READONLY, nullptr},
      {"stand_ins", T_OBJECT_EX, offsetof(Walk, stand_ins), READONLY, nullptr},
      {"watched", T_OBJECT_EX, offsetof(Walk, watched), READONLY, nullptr},
      {"versions", T_LONGLONG, offsetof(Walk, versions), 0, nullptr},
      {"is_on", T_BOOL, offsetof(Walk, is_on), 0, nullptr},
      {"follows_strides", T_BOOL, offsetof(Walk, follows_strides), READONLY, nullptr},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_walk)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(delete_walk)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec{"torch_elemwise._C.Walk", sizeof(Walk), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  module.attr("Walk") = steal(PyType_FromSpec(&spec));
  module.def("is_foreign", [](py::handle value) { return is_foreign(value.ptr()); });
  module.def("have_same_bits", torch::wrap_pybind_function(have_same_bits));
  module.attr("roles") = py::handle(roles = PyDict_New());
}

}  // namespace elemwise
