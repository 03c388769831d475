// Decides, for each op of a function with `fallback=True`, whether it is recorded or left to
// PyTorch; see _fusion/fallback.py. In Python the decision would cost more than a small op.
#include <ATen/Parallel.h>
#include <ATen/SavedTensorHooks.h>
#include <ATen/ThreadLocalState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/ScopeExit.h>
#include <c10/util/flat_hash_map.h>
#include <c10/util/llvmMathExtras.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>
#include <torch/library.h>

#include "python/plain_calls.h"
#include "python/plans.h"
#include "python/stand_ins.h"
#include "python/walk.h"

namespace elemwise {
namespace fallback {
namespace {

// _fusion/traits.py has the same, and says what they mean. An op's weight lies in the higher bits.
enum Trait {
  kFuses = 1 << 0,
  kStartsSegment = 1 << 1,
  kBroadcasts = 1 << 2,
  kKeepsShape = 1 << 3,
  kAliases = 1 << 4,
  kWrites = 1 << 5,
  kIsRewritten = 1 << 6,
  kIsOpaque = 1 << 7,
  kIsMetadata = 1 << 8,
  kIsStored = 1 << 9,
};
constexpr int kWeightShift = 10;

// PyTorch leaves this key unused, and dispatches on it before autograd and autocast. While it is
// on, we see the ops that compiled code calls past the mode.
constexpr c10::DispatchKey kHiddenOps = c10::DispatchKey::TESTING_ONLY_GenericWrapper;

constexpr Py_ssize_t kLongestSegment = 8192;

// How the recorded ops use the memory of some real tensors.
struct Use {
  PyObject* first;  // the first such tensor, which the trace keeps alive
  bool has_others = false, is_written = false;
};

// The ops that have been recorded and not yet run. No stand-in of theirs is a view of an input.
struct Segment {
  explicit Segment(py::object trace) : trace(std::move(trace)) {}

  const py::object trace;
  const at::ThreadLocalState state;
  const int64_t ambient = ambient_state();
  const caffe2::TypeMeta default_dtype = c10::get_default_dtype();
  ska::flat_hash_map<const c10::StorageImpl*, Use> uses;
  bool needs_gradients = false;
  int64_t saved_bytes = 0;  // what PyTorch would read and write, less what we will
};

struct Mode {
  PyObject ob_base;
  Segment* segment;
  PyObject *traits, *saved;
  long long least_elements, call_count, ambient;
};

thread_local Mode* current = nullptr;

Mode& mode_of(PyObject* self) { return *reinterpret_cast<Mode*>(self); }

py::object attribute(Mode& mode, const char* name) { return py::handle(&mode.ob_base).attr(name); }

const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Gives the bytes that one CPU thread moves in the time that its device takes for a tensor.
int64_t bytes_of(const at::Tensor& tensor) {
  constexpr int kMostThreads = 8, kThreadsOfAGpu = 64;  // more would wait for memory
  constexpr int64_t kShareOfALaunch = 1 << 16;
  const int64_t bytes = tensor.numel() * tensor.element_size();
  if (tensor.is_cpu()) return bytes / std::min(at::get_num_threads(), kMostThreads);
  return std::max(bytes / kThreadsOfAGpu, kShareOfALaunch);
}

// Turns the key for hidden ops on or off until the end of a scope.
auto seeing_hidden_ops(bool is_on) {
  const bool was_on = c10::impl::tls_is_dispatch_key_included(kHiddenOps);
  c10::impl::tls_set_dispatch_key_included(kHiddenOps, is_on);
  return c10::make_scope_exit(
      [was_on] { c10::impl::tls_set_dispatch_key_included(kHiddenOps, was_on); });
}

// Runs the recorded ops, in the state that the thread had when they were called.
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
  const py::list escaped = escaped_stand_ins(walk_of(segment->trace.ptr()));
  for (const py::handle x : escaped) segment->saved_bytes -= bytes_of(THPVariable_Unpack(x.ptr()));
  attribute(mode, "run")(segment->trace, escaped, segment->saved_bytes, segment->needs_gradients);
}

void run_hidden_op(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const auto unseen = seeing_hidden_ops(false);
  if (current != nullptr && current->segment != nullptr) {
    const py::gil_scoped_acquire locked;
    run_segment(*current);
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

// Whether nothing but autograd would see an op, and no autograd.Function has begun its forward.
bool is_usual_state(const Mode& mode) {
  const c10::AutogradState& state = c10::AutogradState::get_tls_state();
  const bool is_in_function =
      (mode.ambient & kTangentsBit) && !state.get_fw_grad_mode() && !state.get_inference_mode();
  return !is_in_function && has_no_mode() &&
         at::SavedTensorDefaultHooks::get_tls_state().stack.empty();
}

bool is_supported(c10::ScalarType dtype) {
  for (int i = 0; i < kAllDTypeCount; ++i) {
    if (to_torch(DType(i)) == dtype) return true;
  }
  return false;
}

PyObject* keyword(PyObject* kwargs, const char* name) {
  if (kwargs == nullptr) return nullptr;
  PyObject* const value = PyDict_GetItemString(kwargs, name);
  return value == Py_None || value == Py_False ? nullptr : value;
}

using Objects = c10::SmallVector<PyObject*, 8>;

// Looks into at most `width` items of each container. It gives up on one that holds itself.
bool find_tensors(PyObject* value, Objects& tensors, Py_ssize_t width = PY_SSIZE_T_MAX,
                  int depth = 0) {
  constexpr int kDeepest = 64;
  if (PyFloat_CheckExact(value) || PyLong_CheckExact(value)) return true;
  bool goes_on = depth < kDeepest;
  const auto visit = [&](PyObject* item) {
    goes_on = goes_on && find_tensors(item, tensors, width, depth + 1);
  };
  if (PyTuple_Check(value) || PyList_Check(value)) {
    for (Py_ssize_t i = 0; i < std::min(PySequence_Fast_GET_SIZE(value), width); ++i)
      visit(PySequence_Fast_GET_ITEM(value, i));
  } else if (PyDict_Check(value)) {
    PyObject* item;
    for (Py_ssize_t at = 0; at < width && PyDict_Next(value, &at, nullptr, &item);) visit(item);
  } else if (PySlice_Check(value)) {
    const auto* const slice = reinterpret_cast<PySliceObject*>(value);
    for (PyObject* bound : {slice->start, slice->stop, slice->step}) visit(bound);
  } else if (PyObject_TypeCheck(value, reinterpret_cast<PyTypeObject*>(THPVariableClass))) {
    tensors.push_back(value);
  }
  return goes_on;
}

// One call that has reached the mode.
class Call {
 public:
  Call(Mode& mode, PyObject* function, PyObject* args, PyObject* kwargs)
      : mode_(mode),
        function_(function),
        args_(steal(PySequence_Tuple(args))),
        kwargs_(PyDict_Check(kwargs) && PyDict_GET_SIZE(kwargs) != 0 ? kwargs : nullptr),
        out_(keyword(kwargs_, "out")) {
    PyObject* const known = PyDict_GetItem(mode.traits, function);
    traits_ = known ? PyLong_AsLong(known) : attribute(mode, "traits_of")(function_).cast<long>();
    if (keyword(kwargs_, "memory_format") && (traits_ & kKeepsShape)) traits_ |= kAliases;
    find_tensors(args_.ptr(), tensors_);
    if (kwargs_) find_tensors(kwargs_, tensors_);
    if (out_) {
      find_tensors(out_, targets_);
    } else if (((traits_ & kWrites) || keyword(kwargs_, "inplace")) && !tensors_.empty()) {
      const bool is_positional = PyTuple_GET_SIZE(args_.ptr()) != 0;
      find_tensors(is_positional ? PyTuple_GET_ITEM(args_.ptr(), 0) : kwargs_, targets_);
    }
  }

  py::object take() {
    if (traits_ & kIsMetadata) return metadata();
    if (mode_.segment && mode_.segment->ambient != ambient_state()) run_segment(mode_);
    if (!is_worth_recording()) return in_pytorch();
    if (out_ || (traits_ & kIsRewritten)) {
      if (out_ && needs_gradients()) return in_pytorch();
      if (py::object result = in_python("rewrite")) return result;
    }
    const py::object result = record();
    return result ? result : in_pytorch();
  }

  // Runs the call on real tensors, after the recorded ops if the order could show.
  py::object in_pytorch() {
    if (mode_.segment && depends_on_segment()) run_segment(mode_);
    protect_saved(traits_ & kIsOpaque ? tensors_ : targets_);
    return call();
  }

 private:
  static const at::Tensor& unpack(PyObject* x) { return THPVariable_Unpack(x); }
  static bool has_own_behavior(PyObject* x) { return !THPVariable_CheckExact(x); }

  template <class Test>
  bool any(Test test) const {
    return std::any_of(tensors_.begin(), tensors_.end(), test);
  }

  py::object call() const { return steal(PyObject_Call(function_.ptr(), args_.ptr(), kwargs_)); }

  // Gives null where the method gives NotImplemented.
  py::object in_python(const char* method) const {
    const py::object named = kwargs_ ? py::reinterpret_borrow<py::object>(kwargs_) : py::dict();
    py::object result = attribute(mode_, method)(function_, args_, named);
    return result.ptr() == Py_NotImplemented ? py::object() : result;
  }

  const Use* use_of(PyObject* x) const {
    if (!mode_.segment) return nullptr;
    const auto found = mode_.segment->uses.find(memory_of(unpack(x)));
    return found == mode_.segment->uses.end() ? nullptr : &found->second;
  }

  bool is_written(PyObject* x) const {
    const Use* const use = use_of(x);
    return use && use->is_written;
  }

  bool depends_on_segment() const {
    return (traits_ & kIsOpaque) || any([&](PyObject* x) {
             return has_own_behavior(x) || is_written(x) || is_foreign(x);
           }) ||
           std::any_of(targets_.begin(), targets_.end(), [&](PyObject* x) { return use_of(x); });
  }

  bool needs_gradients() const {
    return c10::GradMode::is_enabled() &&
           ((mode_.segment && mode_.segment->needs_gradients) ||
            any([](PyObject* x) { return !is_stand_in(x) && unpack(x).requires_grad(); }));
  }

  py::object metadata() {
    if (!any(is_stand_in)) return call();
    if (!(traits_ & kIsStored)) {
      const py::object result = mode_.segment ? in_python("record") : py::object();
      return result ? result : in_pytorch();
    }
    using State = at::impl::PythonTorchFunctionTLS;
    const auto restore = c10::make_scope_exit(
        [state = State::get_disabled_state()] { State::set_disabled_state(state); });
    State::set_disabled_state(at::impl::TorchFunctionDisabledState::ALL_DISABLED);
    return call();
  }

  bool is_worth_recording() const {
    if (!(traits_ & kFuses)) return false;
    const bool is_wanted = any([&](PyObject* x) {
      if (has_own_behavior(x)) return is_stand_in(x) || (traits_ & kStartsSegment);
      const at::Tensor& tensor = unpack(x);
      const bool is_large =
          tensor_code(tensor) != 0 && (!tensor.is_cpu() || tensor.numel() >= mode_.least_elements);
      return (traits_ & kStartsSegment) && (is_large || is_written(x));
    });
    if (!is_wanted) return false;
    const char* const cause = !is_usual_state(mode_)  ? "state"
                              : has_unusual_operand() ? "operand"
                                                      : nullptr;
    if (cause != nullptr) attribute(mode_, "note_unusual")(function_, cause);
    return cause == nullptr;
  }

  bool has_unusual_operand() const {
    std::optional<c10::Device> device;
    return any([&](PyObject* x) {
      const at::Tensor& tensor = unpack(x);
      if (!is_stand_in(x) && (tensor_code(x) == 0 || !is_plain_tensor(tensor) || is_foreign(x) ||
                              !is_supported(tensor.scalar_type())))
        return true;
      if (tensor.is_cpu() && tensor.dim() == 0) return false;
      return std::exchange(device, tensor.device()).value_or(tensor.device()) != tensor.device();
    });
  }

  // Gives the shape of an elementwise op's result, or nothing where PyTorch would raise.
  std::optional<at::DimVector> result_shape() const {
    at::DimVector shape(unpack(tensors_[0]).sizes());
    for (size_t i = 1; i < tensors_.size() && !(traits_ & kKeepsShape); ++i) {
      const at::IntArrayRef sizes = unpack(tensors_[i]).sizes();
      if (sizes.size() > shape.size()) shape.insert(shape.begin(), sizes.size() - shape.size(), 1);
      auto own = shape.end() - sizes.size();
      for (const int64_t size : sizes) {
        if (*own == 1) *own = size;
        if (*own++ != size && size != 1) return {};
      }
    }
    if (!targets_.empty() && unpack(targets_[0]).sizes() != at::IntArrayRef(shape)) return {};
    return shape;
  }

  // Whether a write would meet another tensor with the same memory, which a plan does not allow.
  bool meets_alias(PyObject* target) const {
    return any([&](PyObject* x) {
      const Use* const use = use_of(x);
      return use && (use->has_others || use->first != x) && (use->is_written || x == target);
    });
  }

  // Gives null if the call cannot be recorded.
  py::object record() {
    if ((traits_ & kAliases) && !is_stand_in(tensors_[0])) return {};
    std::optional<at::DimVector> shape;
    if ((traits_ & kBroadcasts) && !(shape = result_shape())) return {};
    PyObject* const target = targets_.empty() || is_stand_in(targets_[0]) ? nullptr : targets_[0];
    if (target != nullptr) {
      // The tensor's history must change at once, since anything may read that unseen.
      if (needs_gradients()) return {};
      const auto is_alias = [&](PyObject* x) {
        return x != target && memory_of(unpack(x)) == memory_of(unpack(target));
      };
      if (any(is_alias)) return {};
    }
    if (mode_.segment && (meets_alias(target) || tape_length() > kLongestSegment)) {
      run_segment(mode_);
      return take();
    }
    if (target != nullptr) protect_saved(targets_);
    if (!mode_.segment) mode_.segment = new Segment(attribute(mode_, "new_trace")());
    Walk& walk = walk_of(mode_.segment->trace.ptr());
    const Py_ssize_t earlier = PyList_GET_SIZE(walk.stand_ins);
    py::object result;
    if (shape) result = known_step(walk, function_.ptr(), args_.ptr(), kwargs_ ? kwargs_ : Py_None);
    if (!result) result = in_python("record");
    note_inputs(result ? target : nullptr);
    if (result) note_results(walk, earlier, shape);
    return result;
  }

  Py_ssize_t tape_length() const {
    return PyList_GET_SIZE(walk_of(mode_.segment->trace.ptr()).tape);
  }

  void note_inputs(PyObject* target) {
    Segment& segment = *mode_.segment;
    segment.needs_gradients = needs_gradients();
    for (PyObject* x : tensors_) {
      if (is_stand_in(x)) continue;
      const auto [found, is_new] = segment.uses.emplace(memory_of(unpack(x)), Use{x});
      Use& use = found->second;
      const bool is_other = use.first != x;
      use.has_others |= is_other;
      const bool is_first_write = x == target && !std::exchange(use.is_written, true);
      segment.saved_bytes -= ((is_new || is_other) + is_first_write) * bytes_of(unpack(x));
    }
  }

  // The walk has made the stand-ins from `first` on for this call.
  void note_results(const Walk& walk, Py_ssize_t first, const std::optional<at::DimVector>& shape) {
    if (targets_.empty() && first == PyList_GET_SIZE(walk.stand_ins)) return;  // it was idle
    int64_t bytes = targets_.empty() ? 0 : bytes_of(unpack(targets_[0]));
    for (Py_ssize_t i = first; i < PyList_GET_SIZE(walk.stand_ins); ++i) {
      const at::Tensor& result = unpack(PyList_GET_ITEM(walk.stand_ins, i));
      c10::TensorImpl* const impl = result.unsafeGetTensorImpl();
      if (shape) impl->set_sizes_contiguous(*shape);
      if (mode_.segment->needs_gradients)
        impl->set_autograd_meta(std::make_unique<PendingHistory>(impl));
      bytes += bytes_of(result);
    }
    for (PyObject* x : tensors_) bytes += bytes_of(unpack(x));
    mode_.segment->saved_bytes += bytes * (traits_ >> kWeightShift);
  }

  void protect_saved(const Objects& tensors) const {
    if (PyDict_GET_SIZE(mode_.saved) == 0) return;
    for (PyObject* x : tensors) attribute(mode_, "protect")(py::handle(x));
  }

  Mode& mode_;
  const py::handle function_;
  const py::object args_;
  PyObject *const kwargs_, *const out_;  // or null
  long traits_;
  Objects tensors_, targets_;
};

// (function, types, args, kwargs), as a TorchFunctionMode's.
PyObject* take_call(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 || count == 4, "expected a function, types, args and kwargs");
  const auto unseen = seeing_hidden_ops(false);
  // A function that PyTorch has written in Python takes twice as long to get here.
  mode_of(self).call_count += PyFunction_Check(args[0]) ? 2 : 1;
  Call call(mode_of(self), args[0], args[2], count == 4 ? args[3] : Py_None);
  // An interrupt inside PyTorch's own bookkeeping can leave a mode behind.
  return (current == &mode_of(self) ? call.take() : call.in_pytorch()).release().ptr();
  END_HANDLE_TH_ERRORS
}

// (function, args, kwargs)
PyObject* in_pytorch(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3, "expected a function, args and kwargs");
  return Call(mode_of(self), args[0], args[1], args[2]).in_pytorch().release().ptr();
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

// Gives the number of bits in the count of the elements of some tensors. It gives -1 where no op
// could be recorded.
PyObject* scale_of(PyObject*, PyObject* values) {
  HANDLE_TH_ERRORS
  if (!is_usual_state(Mode{})) return PyLong_FromLong(-1);
  Objects tensors;
  constexpr Py_ssize_t kSampledItems = 16;
  find_tensors(values, tensors, kSampledItems);
  uint64_t count = 0;
  for (PyObject* x : tensors) {
    const at::Tensor& tensor = THPVariable_Unpack(x);
    if (tensor_code(tensor) != 0 && !tensor.unsafeGetTensorImpl()->is_python_dispatch())
      count += tensor.numel();
  }
  return PyLong_FromLong(c10::llvm::Log2_64_Ceil(count + 1));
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
  bind<scale_of>(module, "scale_of", METH_O);
  module.def("memory_of",
             [](const at::Tensor& x) { return reinterpret_cast<intptr_t>(memory_of(x)); });
}

}  // namespace
}  // namespace fallback

void bind_fallback(py::module_& module) { fallback::bind_mode(module); }

}  // namespace elemwise
