// The state of one call of a function with `fallback=True`; see _fusion/fallback.py.
#pragma once

#include <ATen/ThreadLocalState.h>
#include <c10/core/DefaultDtype.h>
#include <c10/util/flat_hash_map.h>

#include "python/walk.h"

namespace elemwise::fallback {

// How the recorded ops use the memory of some real tensors.
struct Use {
  PyObject* first;  // the first such tensor, which the trace keeps alive
  const char *begin, *end;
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
  // The bytes of the largest input, and of those that are new since the last look at them all.
  size_t largest_input = 0, new_inputs = 0;
  int64_t saved_bytes = 0;  // what PyTorch would read and write, less what we will
};

struct Mode {
  PyObject ob_base;
  Segment* segment;
  PyObject *traits, *saved;
  long long least_elements, call_count, ambient;
};

inline thread_local Mode* current = nullptr;

inline py::object attribute(Mode& mode, const char* name) {
  return py::handle(&mode.ob_base).attr(name);
}

inline const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  return tensor.has_storage() ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

// Gives the bytes that one CPU thread moves in the time that its device takes for a tensor.
int64_t bytes_of(const at::Tensor& tensor);

// Runs the recorded ops, in the state that the thread had when they were called.
void run_segment(Mode& mode);

// Makes a stand-in run its segment when anything asks whether it needs a gradient.
void watch_history(const at::Tensor& stand_in);

// Whether nothing but autograd would see an op, and no autograd.Function has begun its forward.
bool is_usual_state(const Mode& mode);

// Looks into at most `width` items of each container. It gives up on one that holds itself.
bool find_tensors(PyObject* value, Objects& tensors, Py_ssize_t width = PY_SSIZE_T_MAX,
                  int depth = 0);

// Records a call that has reached the mode, or leaves it to PyTorch. `kwargs` may be None.
py::object record_or_run(Mode& mode, PyObject* function, PyObject* args, PyObject* kwargs);

// Runs a call on real tensors, after the recorded ops if the order could show.
py::object run_in_pytorch(Mode& mode, PyObject* function, PyObject* args, PyObject* kwargs);

}  // namespace elemwise::fallback
