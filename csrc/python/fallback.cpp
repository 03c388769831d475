// The mode under which a function with `fallback=True` runs, and the ways in which it learns that
// the recorded ops are needed.
#include <ATen/Parallel.h>
#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/hash.h>
#include <c10/util/llvmMathExtras.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include "python/plain_calls.h"
#include "python/segment.h"

namespace elemwise {
namespace fallback {
namespace {

// PyTorch leaves this key unused, and dispatches on it before autograd and autocast. While it is
// on, we see the ops that compiled code calls past the mode.
constexpr c10::DispatchKey kHiddenOps = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

Mode& mode_of(PyObject* self) { return *reinterpret_cast<Mode*>(self); }

// Turns the key for hidden ops on or off until the end of a scope.
auto seeing_hidden_ops(bool is_on) {
  const bool was_on = c10::impl::tls_is_dispatch_key_included(kHiddenOps);
  c10::impl::tls_set_dispatch_key_included(kHiddenOps, is_on);
  return c10::make_scope_exit(
      [was_on] { c10::impl::tls_set_dispatch_key_included(kHiddenOps, was_on); });
}

void run_hidden_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto unseen = seeing_hidden_ops(false);
  const bool writes = op.schema().is_mutable();
  if (current != nullptr && (current->segment != nullptr || writes)) {
    const py::gil_scoped_acquire locked;
    run_segment(*current);
    const size_t count =
        writes && PyDict_GET_SIZE(current->saved) ? op.schema().arguments().size() : 0;
    for (const c10::IValue& argument : torch::jit::last(*stack, count)) {
      if (argument.isTensor() && argument.toTensor().defined())
        attribute(*current, "protect")(argument.toTensor());
    }
  }
  op.callBoxed(stack);
}

// An autograd.Function tells no mode of its call. But it asks each argument whether it needs a
// gradient before it reads that argument's history, and a stand-in then becomes real.
struct PendingHistory final : torch::autograd::AutogradMeta {
  explicit PendingHistory(c10::TensorImpl* owner) : owner(owner) {}

  bool requires_grad() const override {
    if (current == nullptr) return false;
    const c10::TensorImpl* const tensor = owner;  // running the segment destroys this object
    const py::gil_scoped_acquire locked;
    run_segment(*current);
    return !tensor->is_python_dispatch() && tensor->requires_grad();
  }

  c10::TensorImpl* owner;
};

// (function, types, args, kwargs), as a TorchFunctionMode's.
PyObject* take_call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 || count == 4, "expected a function, types, args and kwargs");
  const auto unseen = seeing_hidden_ops(false);
  // A function that PyTorch has written in Python takes twice as long to get here.
  mode_of(self).call_count += PyFunction_Check(args[0]) ? 2 : 1;
  // An interrupt inside PyTorch's own bookkeeping can leave a mode behind.
  const auto take = current == &mode_of(self) ? record_or_run : run_in_pytorch;
  return take(mode_of(self), args[0], args[2], count == 4 ? args[3] : Py_None).release().ptr();
  END_HANDLE_TH_ERRORS
}

// (function, args, kwargs)
PyObject* in_pytorch(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3, "expected a function, args and kwargs");
  return run_in_pytorch(mode_of(self), args[0], args[1], args[2]).release().ptr();
  END_HANDLE_TH_ERRORS
}

PyObject* run_recorded(PyObject* self, PyObject* const*, Py_ssize_t) {
  HANDLE_TH_ERRORS
  run_segment(mode_of(self));
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

// (function, args, kwargs) calls the user's function, with this mode on PyTorch's stack already.
PyObject* watch(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyTuple_Check(args[1]) && PyDict_Check(args[2]),
                   "expected a function, args and kwargs");
  [[maybe_unused]] static const torch::Library* const registration = [] {
    auto* const library = new torch::Library(torch::Library::IMPL, "_", kHiddenOps, __FILE__, 0);
    library->fallback(torch::CppFunction::makeFromBoxedFunction<&run_hidden_op>());
    return library;
  }();
  mode_of(self).ambient = ambient_state();
  const auto restore =
      c10::make_scope_exit([outer = std::exchange(current, &mode_of(self))] { current = outer; });
  const auto seen = seeing_hidden_ops(true);
  return PyObject_Call(args[0], args[1], args[2]);
  END_HANDLE_TH_ERRORS
}

// kind_of_call(args, kwargs) gives a hash of all that decides whether fusing is likely to pay: the
// thread's state, the arguments' types and flags, and the scale of the tensors. It gives None where
// no op could be recorded.
PyObject* kind_of_call(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyTuple_Check(args[0]) && PyDict_Check(args[1]),
                   "expected args and kwargs");
  if (!is_usual_state(Mode{})) Py_RETURN_NONE;
  constexpr Py_ssize_t kSampledItems = 16;
  size_t hash = ambient_state();
  uint64_t elements = 0;
  const auto add = [&](PyObject* value) {
    const size_t own = PyUnicode_CheckExact(value) || PyBool_Check(value)
                           ? PyObject_Hash(value)
                           : reinterpret_cast<size_t>(Py_TYPE(value));
    hash = c10::hash_combine(hash, own);
    Objects tensors;
    find_tensors(value, tensors, kSampledItems);
    for (PyObject* x : tensors) {
      const at::Tensor& tensor = THPVariable_Unpack(x);
      if (tensor.unsafeGetTensorImpl()->is_python_dispatch()) continue;
      const int64_t code = tensor_code(tensor);
      hash = c10::hash_combine(hash, code);
      if (code != 0) elements += tensor.numel();
    }
  };
  for (PyObject* value : items_of(args[0])) add(value);
  PyObject* value;
  for (Py_ssize_t at = 0; PyDict_Next(args[1], &at, nullptr, &value);) add(value);
  return PyLong_FromSize_t(c10::hash_combine(hash, c10::llvm::Log2_64_Ceil(elements + 1)));
  END_HANDLE_TH_ERRORS
}

PyObject* new_mode(PyTypeObject* type, PyObject*, PyObject*) {
  PyObject* const self = type->tp_alloc(type, 0);
  if (self == nullptr) return nullptr;
  for (PyObject** dict : {&mode_of(self).traits, &mode_of(self).saved}) *dict = PyDict_New();
  return self;
}

void delete_mode(PyObject* self) {
  delete mode_of(self).segment;
  for (PyObject* dict : {mode_of(self).traits, mode_of(self).saved}) Py_XDECREF(dict);
  PyTypeObject* const type = Py_TYPE(self);
  type->tp_free(self);
  Py_DECREF(type);
}

void bind_mode(py::module_& module) {
  static PyMethodDef methods[] = {fast_call<take_call>("__torch_function__"),
                                  fast_call<in_pytorch>("in_pytorch"),
                                  fast_call<run_recorded>("run_recorded"),
                                  fast_call<watch>("watch"),
                                  {}};
  static PyMemberDef members[] = {
      {"traits", T_OBJECT_EX, offsetof(Mode, traits), 0, nullptr},
      {"saved", T_OBJECT_EX, offsetof(Mode, saved), READONLY, nullptr},
      {"least_elements", T_LONGLONG, offsetof(Mode, least_elements), 0, nullptr},
      {"call_count", T_LONGLONG, offsetof(Mode, call_count), READONLY, nullptr},
      {}};
  static PyType_Slot slots[] = {{Py_tp_new, reinterpret_cast<void*>(new_mode)},
                                {Py_tp_dealloc, reinterpret_cast<void*>(delete_mode)},
                                {Py_tp_methods, methods},
                                {Py_tp_members, members},
                                {}};
  static PyType_Spec spec{"torch_elemwise._C.FallbackMode", sizeof(Mode), 0,
                          Py_TPFLAGS_DEFAULT | Py_TPFLAGS_BASETYPE, slots};
  module.attr("FallbackMode") = steal(PyType_FromSpec(&spec));
  bind<kind_of_call>(module, "kind_of_call", METH_FASTCALL);
  module.def("stop_seeing_hidden_ops",
             [] { c10::impl::tls_set_dispatch_key_included(kHiddenOps, false); });
  module.def("memory_of",
             [](const at::Tensor& x) { return reinterpret_cast<intptr_t>(memory_of(x)); });
}

}  // namespace

int64_t bytes_of(const at::Tensor& tensor) {
  constexpr int kMostThreads = 8, kThreadsOfAGpu = 64;  // more would wait for memory
  constexpr int64_t kShareOfALaunch = 1 << 16;
  const int64_t bytes = tensor.numel() * tensor.element_size();
  if (tensor.is_cpu()) return bytes / std::min(at::get_num_threads(), kMostThreads);
  return std::max(bytes / kThreadsOfAGpu, kShareOfALaunch);
}

void run_segment(Mode& mode) {
  const std::unique_ptr<Segment> segment(std::exchange(mode.segment, nullptr));
  if (!segment) return;
  const at::ThreadLocalStateGuard state(segment->state);
  const caffe2::TypeMeta default_dtype = c10::get_default_dtype();
  const auto use = [&](caffe2::TypeMeta dtype) {
    if (default_dtype != segment->default_dtype) c10::set_default_dtype(dtype);
  };
  use(segment->default_dtype);
  const auto restore = c10::make_scope_exit([&] { use(default_dtype); });
  const Walk& walk = walk_of(segment->trace.ptr());
  PyObject* input;
  for (Py_ssize_t at = 0; PyDict_Next(walk.inputs, &at, nullptr, &input);) {
    const at::Tensor& x = THPVariable_Unpack(input);
    TORCH_CHECK(x.numel() == 0 || x.storage().nbytes() != 0,
                "te.fuse: the function has freed the storage of a tensor before an op on it ran");
  }
  const py::list escaped = escaped_stand_ins(walk);
  for (const py::handle x : escaped) segment->saved_bytes -= bytes_of(THPVariable_Unpack(x.ptr()));
  attribute(mode, "run")(segment->trace, escaped, segment->saved_bytes, segment->needs_gradients);
}

void watch_history(const at::Tensor& stand_in) {
  c10::TensorImpl* const impl = stand_in.unsafeGetTensorImpl();
  impl->set_autograd_meta(std::make_unique<PendingHistory>(impl));
}

bool is_usual_state(const Mode& mode) {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const bool is_in_function =
      (mode.ambient & kTangentsBit) && !state.get_fw_grad_mode() && !state.get_inference_mode();
  return !is_in_function && has_no_mode() &&
         at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

}  // namespace fallback

void bind_fallback(py::module_& module) { fallback::bind_mode(module); }

}  // namespace elemwise
