#include "python/profile.h"

#include <ATen/ThreadLocalPythonObjects.h>
#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/PyInterpreter.h>

namespace elemwise {
namespace profiling {
namespace {

struct LabelObject {
  PyObject ob_base;
  const Label* label;
};

// Never released: the interpreter is gone when statics are destroyed.
py::handle label_class, node_labeller;

const Label& unpack(PyObject* object) {
  TORCH_CHECK_TYPE(PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(label_class.ptr())),
                   "expected a label");
  return *reinterpret_cast<LabelObject*>(object)->label;
}

// Label(name, place, is_backward)
PyObject* new_label(PyTypeObject* type, PyObject* args, PyObject*) {
  HANDLE_TH_ERRORS
  const char *name, *place;
  int is_backward;
  if (!PyArg_ParseTuple(args, "ssp", &name, &place, &is_backward)) return nullptr;
  const Label& label = label_of(name, place);
  auto* const object = reinterpret_cast<LabelObject*>(type->tp_alloc(type, 0));
  if (object != nullptr) object->label = is_backward ? label.backward : &label;
  return reinterpret_cast<PyObject*>(object);
  END_HANDLE_TH_ERRORS
}

py::object fields_of(const Label* label) {
  if (label == nullptr) return py::none();
  return py::make_tuple(label->name, label->place, label->is_backward());
}

std::string_view text_of(PyObject* object) {
  Py_ssize_t size;
  const char* const text = PyUnicode_AsUTF8AndSize(object, &size);
  if (text == nullptr) throw py::error_already_set();
  return {text, size_t(size)};
}

// call_labelled(label, function, *args)
PyObject* call_labelled(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 2, "expected a label and a function");
  const CallScope scope(args[0]);
  return PyObject_Vectorcall(args[1], args + 2, count - 2, nullptr);
  END_HANDLE_TH_ERRORS
}

// note(label, topic, text)
PyObject* add_note(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3, "expected a label, a topic and a text");
  if (is_profiled()) note(unpack(args[0]), text_of(args[1]), text_of(args[2]));
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

PyObject* get_is_profiled(PyObject*, PyObject*) { return PyBool_FromLong(is_profiled()); }

// The fields are those of _profile/totals.py.
py::tuple totals_of(Profile& profile) {
  constexpr const char* kActivities[] = {"",          "pass",        "product pass", "product",
                                         "attention", "convolution", "other op"};
  Profile::Totals totals;
  {
    const py::gil_scoped_release unlocked;
    totals = profile.totals();
  }
  py::list times, counts, notes;
  for (const auto& [at, seconds] : totals.seconds)
    times.append(py::make_tuple(fields_of(at.label), kActivities[int(at.activity)],
                                at.op ? at.op : "", seconds));
  for (const auto& [label, x] : totals.counts)
    counts.append(py::make_tuple(fields_of(label), x.calls, x.runs, x.passes, x.bytes));
  for (const auto& [key, count] : totals.notes)
    notes.append(
        py::make_tuple(fields_of(std::get<0>(key)), std::get<1>(key), std::get<2>(key), count));
  return py::make_tuple(times, counts, notes);
}

// The Python function that answers for the te.disabled blocks of a thread. PyTorch hands it to the
// threads that run a backward pass.
struct Blocks : c10::SafePyObject {
  explicit Blocks(py::object function)
      : SafePyObject(function.release().ptr(), getPyInterpreter()) {
    ++count;
  }
  ~Blocks() { --count; }

  static inline std::atomic<int> count = 0;  // in all threads
};

const std::string kBlocksKey = "te.disabled";

py::object blocks() {
  using Objects = at::impl::ThreadLocalPythonObjects;
  if (!Objects::contains(kBlocksKey) || !Objects::get(kBlocksKey)) return py::none();
  return py::reinterpret_borrow<py::object>(Objects::get(kBlocksKey)->ptr(getPyInterpreter()));
}

void set_blocks(const py::object& function) {
  at::impl::ThreadLocalPythonObjects::set(
      kBlocksKey, function.is_none() ? nullptr : std::make_shared<Blocks>(function));
}

PyObject* get_is_disabled(PyObject*, void*) {
  HANDLE_TH_ERRORS
  return PyBool_FromLong(fusion_is_disabled());
  END_HANDLE_TH_ERRORS
}

py::object new_class(const char* name, int size, PyType_Slot* slots) {
  PyType_Spec spec{name, size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  PyObject* const made = PyType_FromSpec(&spec);
  if (made == nullptr) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(made);
}

}  // namespace
}  // namespace profiling

bool fusion_is_disabled() {
  if (profiling::Blocks::count.load(std::memory_order_relaxed) == 0) return false;
  const py::object covers_call = profiling::blocks();
  return !covers_call.is_none() && covers_call().ptr() == Py_True;
}

CallScope::CallScope(PyObject* label, int64_t calls) : scope_(&profiling::unpack(label), calls) {}

void note_plain_call(PyObject* label, PyObject* reason) {
  if (is_profiled()) note(profiling::unpack(label), "plain", profiling::text_of(reason));
}

const Label* label_for_run(std::string_view op) {
  if (current_label() != nullptr || !(is_profiled() || has_observer())) return nullptr;
  const py::object found = profiling::node_labeller ? profiling::node_labeller() : py::none();
  return found.is_none() ? &label_of(std::string("elemwise::").append(op))
                         : &profiling::unpack(found.ptr());
}

void bind_profile(py::module_& module) {
  using namespace profiling;
  PyType_Slot label_slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_label)}, {}};
  label_class = new_class("torch_elemwise._C.Label", sizeof(LabelObject), label_slots).release();
  module.attr("Label") = label_class;
  module.def("fields_of_label", [](py::handle label) { return fields_of(&unpack(label.ptr())); });
  module.def("set_node_labeller", [](py::object function) { node_labeller = function.release(); });
  bind<call_labelled>(module, "call_labelled", METH_FASTCALL);
  bind<add_note>(module, "note", METH_FASTCALL);
  bind<get_is_profiled>(module, "is_profiled", METH_NOARGS);
  py::class_<Profile, std::shared_ptr<Profile>>(module, "Profile")
      .def_static("start", torch::wrap_pybind_function(&Profile::start))
      .def("stop", &Profile::stop)
      .def("totals", totals_of)
      .def_property_readonly("is_on_gpu", &Profile::is_on_gpu);

  // Dynamo can guard an attribute, but not a call.
  static PyGetSetDef attributes[] = {{"is_disabled", get_is_disabled, nullptr, nullptr, nullptr},
                                     {}};
  PyType_Slot fusion_slots[] = {{Py_tp_getset, attributes}, {}};
  module.attr("fusion") = new_class("torch_elemwise._C.Fusion", sizeof(PyObject), fusion_slots)();
  module.def("disabled_blocks", blocks);
  module.def("set_disabled_blocks", set_blocks);
}

}  // namespace elemwise
