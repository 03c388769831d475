#include "python/watches.h"

#include <ATen/autocast_mode.h>
#include <c10/core/AutogradState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/bit_cast.h>
#include <pybind11/stl.h>
#include <torch/csrc/Device.h>
#include <torch/csrc/Dtype.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/Size.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/plain_calls.h"
#include "python/walk.h"

namespace elemwise {

int64_t ambient_state() {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  // No float dtype has the number 0.
  const auto autocast = [](c10::DeviceType device) {
    return at::autocast::is_autocast_enabled(device) ? int(at::autocast::get_autocast_dtype(device))
                                                     : 0;
  };
  return state.get_grad_mode() * kGradientsBit | state.get_fw_grad_mode() * kTangentsBit |
         state.get_inference_mode() << 2 | int(c10::get_default_dtype_as_scalartype()) << 3 |
         autocast(c10::kCPU) << 10 | autocast(c10::kCUDA) << 17;
}

int64_t tensor_code(PyObject* object) {
  return THPVariable_CheckExact(object) ? tensor_code(THPVariable_Unpack(object)) : 0;
}

std::vector<SizeStep> size_steps_of(py::handle rows) {
  std::vector<SizeStep> steps;
  for (const auto& [name, a, b] :
       rows.cast<std::vector<std::tuple<std::string, int64_t, int64_t>>>()) {
    const auto* const found = std::find(std::begin(kSizeOpNames), std::end(kSizeOpNames), name);
    TORCH_INTERNAL_ASSERT(found != std::end(kSizeOpNames));
    steps.push_back({SizeOp(found - kSizeOpNames), a, b});
  }
  return steps;
}

int64_t tensor_code(const at::Tensor& x) {
  if (x.is_nested() || x.layout() != c10::kStrided ||
      x.unsafeGetTensorImpl()->has_symbolic_sizes_strides()) {
    return 0;
  }
  return x.is_contiguous() * kContiguousBit | 2 | int(x.scalar_type()) << 2 |
         int(x.device().type()) << 9 | (x.device().index() + 1) << 15 | x.dim() << 24;
}

namespace {

PyObject* ambient(PyObject*, PyObject*) { return PyLong_FromLongLong(ambient_state()); }

// A plain tensor's code, or else the object's type.
PyObject* describe_object(PyObject*, PyObject* object) {
  HANDLE_TH_ERRORS
  const int64_t code = tensor_code(object);
  return code != 0 ? PyLong_FromLongLong(code) : Py_NewRef(Py_TYPE(object));
  END_HANDLE_TH_ERRORS
}

// Takes a call's arguments, and then its function.
PyObject* key_of_call(PyObject*, PyObject* given) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyTuple_Check(given) && PyTuple_GET_SIZE(given) > 0, "expected a tuple");
  const Py_ssize_t count = PyTuple_GET_SIZE(given) - 1;
  py::tuple key(count + 1);
  for (Py_ssize_t i = 0; i <= count; ++i) {
    const int64_t word =
        i == count ? ambient_state() << 1 | 1 : key_word(PyTuple_GET_ITEM(given, i));
    PyObject* const part =
        word & 1 ? PyLong_FromLongLong(word >> 1) : Py_NewRef(reinterpret_cast<PyObject*>(word));
    if (part == nullptr) return nullptr;
    PyTuple_SET_ITEM(key.ptr(), i, part);
  }
  return key.release().ptr();
  END_HANDLE_TH_ERRORS
}

// _fusion/watches.py has the same.
enum Test { kAnything, kSame, kAlike, kEmpty, kAbsent, kHolds, kConstant, kFilled };

// A quantized weight would pass the question of its dtype through its Python.
PyObject* get_attribute(PyObject* holder, PyObject* key) {
  if (!PyObject_TypeCheck(holder, reinterpret_cast<PyTypeObject*>(THPVariableClass)))
    return PyObject_GetAttr(holder, key);
  using State = at::impl::PythonTorchFunctionTLS;
  const auto before = State::get_disabled_state();
  State::set_disabled_state(at::impl::ALL_DISABLED);
  PyObject* const value = PyObject_GetAttr(holder, key);
  State::set_disabled_state(before);
  return value;
}

// An item of a dict or a tuple, or else an attribute. A key of None gives the holder itself.
py::object read_part(PyObject* holder, PyObject* key) {
  // Most reads are of modules, and looking at their types first takes twice as long.
  if (PyModule_CheckExact(holder) && PyUnicode_CheckExact(key)) holder = PyModule_GetDict(holder);
  PyObject* const value = key == Py_None              ? Py_NewRef(holder)
                          : PyDict_CheckExact(holder) ? Py_XNewRef(PyDict_GetItem(holder, key))
                          : PyLong_CheckExact(key)    ? PyObject_GetItem(holder, key)
                                                      : get_attribute(holder, key);
  if (value == nullptr && PyErr_ExceptionMatches(PyExc_Exception)) PyErr_Clear();
  if (value == nullptr && PyErr_Occurred()) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(value);
}

bool passes(PyObject* value, long test, PyObject* expected) {
  if (value == nullptr || test == kAbsent) return value == nullptr && test == kAbsent;
  if (test == kSame) return is_same(value, expected);
  if (test == kEmpty || test == kFilled)
    return PyDict_Check(value) && (PyDict_GET_SIZE(value) == 0) == (test == kEmpty);
  if (test == kHolds) return py::handle(expected)().ptr() == Py_True;
  if (test != kAlike) return true;
  return PyLong_CheckExact(expected) ? tensor_code(value) == PyLong_AsLongLong(expected)
                                     : reinterpret_cast<PyObject*>(Py_TYPE(value)) == expected;
}

constexpr const char* kGuardsCapsule = "torch_elemwise guards";

// guarded_sizes(guards, values) gives the wanted sizes, or None if a guard fails.
PyObject* guarded_sizes(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(args[1]), "expected guards and values");
  const Guards& guards = guards_in(args[0]);
  Sizes sizes;
  if (!guards.hold_for(items_of(args[1]), sizes)) Py_RETURN_NONE;
  py::tuple wanted(guards.results.size());
  for (size_t i = 0; i < wanted.size(); ++i) wanted[i] = py::int_(sizes[guards.results[i]]);
  return wanted.release().ptr();
  END_HANDLE_TH_ERRORS
}

// read_watched(watches, given) gives all the values, or None if a test fails.
PyObject* read_watched(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(args[0]) && PyTuple_Check(args[1]),
                   "expected watches and values");
  py::object values = watched_values(args[0], args[1]);
  return values ? values.release().ptr() : Py_NewRef(Py_None);
  END_HANDLE_TH_ERRORS
}

// Bytes that change when a tensor gets other memory or a counted write. They hold the first
// elements of each CPU tensor too, which a write that is not counted is likely to change.
PyObject* fingerprint_of(PyObject*, PyObject* tensors) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyTuple_Check(tensors), "expected a tuple");
  std::string bytes;
  for (PyObject* object : items_of(tensors)) {
    TORCH_CHECK_TYPE(THPVariable_Check(object), "expected tensors");
    const at::Tensor& x = THPVariable_Unpack(object);
    const int64_t words[] = {reinterpret_cast<intptr_t>(x.storage().unsafeGetStorageImpl()),
                             x.storage_offset(), x.is_inference() ? 0 : x._version()};
    bytes.append(reinterpret_cast<const char*>(words), sizeof words);
    if (x.is_cpu() && is_plain(x.key_set()) && x.numel() != 0) {
      const int64_t count = std::min<int64_t>(x.numel(), x.is_contiguous() ? 4 : 1);
      bytes.append(static_cast<const char*>(x.const_data_ptr()), count * x.element_size());
    }
  }
  return PyBytes_FromStringAndSize(bytes.data(), bytes.size());
  END_HANDLE_TH_ERRORS
}

// Takes a tuple in which each dictionary is followed by a key, and by the object that it must give.
// None stands for a missing key too.
PyObject* entries_hold(PyObject*, PyObject* entries) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyTuple_Check(entries) && PyTuple_GET_SIZE(entries) % 3 == 0,
                   "expected a tuple of dictionaries, keys and values");
  const c10::ArrayRef<PyObject*> items = items_of(entries);
  for (size_t i = 0; i < items.size(); i += 3) {
    PyObject* const found = PyDict_GetItemWithError(items[i], items[i + 1]);
    if (found == nullptr && PyErr_Occurred()) return nullptr;
    if ((found == nullptr ? Py_None : found) != items[i + 2]) Py_RETURN_FALSE;
  }
  Py_RETURN_TRUE;
  END_HANDLE_TH_ERRORS
}

}  // namespace

// A code makes an odd word, and an object its address. Flags, strings and dtypes count by value.
int64_t key_word(PyObject* x) {
  if (const int64_t code = tensor_code(x)) return code << 1 | 1;
  const bool is_own_key = PyBool_Check(x) || PyUnicode_CheckExact(x) || THPDtype_Check(x);
  return is_own_key ? reinterpret_cast<intptr_t>(x) : reinterpret_cast<intptr_t>(Py_TYPE(x));
}

bool is_same(PyObject* value, PyObject* expected) {
  if (value == expected || Py_TYPE(value) != Py_TYPE(expected)) return value == expected;
  if (PyLong_CheckExact(value) || PyUnicode_CheckExact(value) || THPDevice_Check(value))
    return PyObject_RichCompareBool(value, expected, Py_EQ) == 1;
  if (PyTuple_CheckExact(value) || THPSize_Check(value)) {
    const auto a = items_of(value), b = items_of(expected);
    return std::equal(a.begin(), a.end(), b.begin(), b.end(), is_same);
  }
  if (!PyFloat_CheckExact(value)) return false;
  const double a = PyFloat_AS_DOUBLE(value), b = PyFloat_AS_DOUBLE(expected);
  return a == b && std::signbit(a) == std::signbit(b);
}

const Guards& guards_in(PyObject* capsule) {
  TORCH_CHECK_TYPE(PyCapsule_IsValid(capsule, kGuardsCapsule), "expected guards");
  return *static_cast<Guards*>(PyCapsule_GetPointer(capsule, kGuardsCapsule));
}

bool Guards::hold_for(c10::ArrayRef<PyObject*> values, Sizes& sizes) const {
  bool is_read = true;
  const auto read = [&](const SizeStep& step) -> int64_t {
    PyObject* const value = size_t(step.a) < values.size() ? values[step.a] : Py_None;
    if (step.op == SizeOp::kNumber) {
      if (PyFloat_CheckExact(value)) return c10::bit_cast<int64_t>(PyFloat_AS_DOUBLE(value));
      int overflow = !PyLong_CheckExact(value);
      const int64_t number = overflow ? 0 : PyLong_AsLongLongAndOverflow(value, &overflow);
      return is_read &= overflow == 0, number;
    }
    if (!(is_read &= THPVariable_CheckExact(value))) return 0;
    const at::Tensor& x = THPVariable_Unpack(value);
    if (!(is_read &= step.b < x.dim())) return 0;
    return (step.op == SizeOp::kSize ? x.sizes() : x.strides())[step.b];
  };
  return evaluate(steps, read, sizes) && is_read;
}

Watch::Watch(PyObject* fields)
    : key_(PyTuple_GET_ITEM(fields, 1)),
      test_(PyLong_AsLong(PyTuple_GET_ITEM(fields, 2))),
      expected_(PyTuple_GET_ITEM(fields, 3)) {
  parent_ = test_ == kHolds || test_ == kConstant ? -1 : PyLong_AsLong(PyTuple_GET_ITEM(fields, 0));
}

// kHolds calls what it expects, and kConstant gives that as the value.
py::object Watch::read(PyObject* const* earlier_values) const {
  PyObject* const holder = parent_ >= 0         ? earlier_values[parent_]
                           : test_ == kConstant ? expected_
                                                : Py_None;
  py::object value = read_part(holder, key_);
  if (!passes(value.ptr(), test_, expected_)) return {};
  return value ? std::move(value) : py::none();
}

py::object watched_values(PyObject* watches, PyObject* given) {
  if (PyTuple_GET_SIZE(watches) == 0) return py::reinterpret_borrow<py::object>(given);
  py::tuple values(PyTuple_GET_SIZE(watches) + PyTuple_GET_SIZE(given));
  Py_ssize_t next = 0;
  for (PyObject* value : items_of(given)) PyTuple_SET_ITEM(values.ptr(), next++, Py_NewRef(value));
  for (PyObject* watch : items_of(watches)) {
    py::object value = Watch(watch).read(PySequence_Fast_ITEMS(values.ptr()));
    if (!value) return {};
    PyTuple_SET_ITEM(values.ptr(), next++, value.release().ptr());
  }
  return values;
}

py::object key_of_arguments(py::handle given) { return steal(key_of_call(nullptr, given.ptr())); }

void bind_watches(py::module_& module) {
  bind<fingerprint_of>(module, "fingerprint_of", METH_O);
  bind<entries_hold>(module, "entries_hold", METH_O);
  bind<ambient>(module, "ambient", METH_NOARGS);
  bind<describe_object>(module, "describe", METH_O);
  bind<key_of_call>(module, "key_of", METH_O);
  bind<read_watched>(module, "read_watched", METH_FASTCALL);
  bind<guarded_sizes>(module, "guarded_sizes", METH_FASTCALL);
  module.def("make_guards", [](py::handle steps, std::vector<int> results) {
    return py::capsule(
        new Guards{size_steps_of(steps), std::move(results)}, kGuardsCapsule,
        +[](void* owned) { delete static_cast<Guards*>(owned); });
  });
  module.attr("gradients_bit") = kGradientsBit;
  module.attr("tangents_bit") = kTangentsBit;
}

}  // namespace elemwise
