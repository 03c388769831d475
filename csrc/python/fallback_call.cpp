// Decides, for each op of a function with `fallback=True`, whether it is recorded or left to
// PyTorch. In Python the decision would cost more than a small op.
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/plain_calls.h"
#include "python/plans.h"
#include "python/segment.h"
#include "python/stand_ins.h"

namespace elemwise::fallback {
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

// Whether a segment is long, or keeps too much memory alive that eager would have freed.
bool is_full(Segment& segment) {
  constexpr Py_ssize_t kMostEntries = 8192;
  const Walk& walk = walk_of(segment.trace.ptr());
  if (PyList_GET_SIZE(walk.tape) > kMostEntries) return true;
  const size_t allowed = std::max<size_t>(2 * segment.largest_input, 8 << 20);
  if (segment.new_inputs <= allowed) return false;
  segment.new_inputs = 0;
  size_t held = 0;
  PyObject* input;
  for (Py_ssize_t at = 0; PyDict_Next(walk.inputs, &at, nullptr, &input);)
    held += Py_REFCNT(input) == 1 ? THPVariable_Unpack(input).nbytes() : 0;
  return held > allowed;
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

  static Use first_use_of(PyObject* x) {
    const c10::Storage& storage = unpack(x).storage();
    const char* const begin = static_cast<const char*>(storage.data());
    return {x, begin, begin + storage.nbytes()};
  }

  // Whether a tensor has a storage of its own around memory that the segment uses, as DLPack makes.
  bool meets_foreign(PyObject* x) const {
    if (!is_foreign(x)) return false;
    const Use own = first_use_of(x);
    const auto& uses = mode_.segment->uses;
    return std::any_of(uses.begin(), uses.end(), [&](const auto& item) {
      return item.second.begin < own.end && own.begin < item.second.end;
    });
  }

  bool depends_on_segment() const {
    return (traits_ & kIsOpaque) || any([&](PyObject* x) {
             return has_own_behavior(x) || is_written(x) || meets_foreign(x);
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
    if (mode_.segment && (meets_alias(target) || is_full(*mode_.segment))) {
      run_segment(mode_);
      return take();
    }
    if (target != nullptr) protect_saved(targets_);
    for (PyObject* x : tensors_) {
      // An op renews the history of a view whose base was written, and a hook relies on that.
      if (c10::GradMode::is_enabled() && !is_stand_in(x) && unpack(x).is_view())
        unpack(x).grad_fn();
    }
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

  void note_inputs(PyObject* target) {
    Segment& segment = *mode_.segment;
    segment.needs_gradients = needs_gradients();
    for (PyObject* x : tensors_) {
      if (is_stand_in(x)) continue;
      const auto [found, is_new] = segment.uses.emplace(memory_of(unpack(x)), first_use_of(x));
      Use& use = found->second;
      const bool is_other = use.first != x;
      use.has_others |= is_other;
      segment.largest_input = std::max(segment.largest_input, unpack(x).nbytes());
      segment.new_inputs += (is_new || is_other) * unpack(x).nbytes();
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
      if (shape) result.unsafeGetTensorImpl()->set_sizes_contiguous(*shape);
      if (mode_.segment->needs_gradients) watch_history(result);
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

}  // namespace

bool find_tensors(PyObject* value, Objects& tensors, Py_ssize_t width, int depth) {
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

py::object record_or_run(Mode& mode, PyObject* function, PyObject* args, PyObject* kwargs) {
  return Call(mode, function, args, kwargs).take();
}

py::object run_in_pytorch(Mode& mode, PyObject* function, PyObject* args, PyObject* kwargs) {
  return Call(mode, function, args, kwargs).in_pytorch();
}

}  // namespace elemwise::fallback
