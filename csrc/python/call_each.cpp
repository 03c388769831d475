// Calls a fused function with each of many rows of arguments, and runs their passes together.
//
// The passes of a row wait in a queue if it has a replay, and a plan that only writes. Any other
// row is an ordinary call, before which the queue runs.
#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include <list>

#include "python/plain_calls.h"
#include "python/plans.h"
#include "python/profile.h"
#include "python/replays.h"
#include "python/walk.h"

namespace elemwise {
namespace call_each {
namespace {

// A replay, with what it has found out from earlier rows.
class Candidate {
 public:
  explicit Candidate(PyObject* fields)
      : replay_(fields), reader_(InputReader::of(replay_.inputs)) {}

  py::handle plans() const { return replay_.plans; }

  bool read(c10::ArrayRef<PyObject*> given, Objects& inputs) {
    return reader_.read(given, values_, inputs);
  }

  // Says whether PyTorch takes the numbers among the inputs. It is asked only about new ones.
  bool accepts(const Objects& inputs) {
    if (replay_.check == Py_None) return true;
    const auto is_known = [&](PyObject* item) {
      const Py_ssize_t index = PyLong_AsLong(item);
      return is_same(inputs[index], PyTuple_GET_ITEM(accepted_.ptr(), index));
    };
    const auto checked = items_of(replay_.checked);
    if (accepted_ && std::all_of(checked.begin(), checked.end(), is_known)) return true;
    const py::tuple objects = tuple_of(inputs);
    PyObject* const outcome = PyObject_CallOneArg(replay_.check, objects.ptr());
    if (outcome == nullptr && PyErr_ExceptionMatches(PyExc_Exception)) return PyErr_Clear(), false;
    steal(outcome);
    accepted_ = objects;
    return true;
  }

 private:
  const Replay replay_;
  const InputReader& reader_;
  InputReader::Values values_;
  py::object accepted_;
};

// The replays for the rows that have one key.
struct Group {
  CallKey words;
  py::object key, replays;  // they keep the objects of the words and of the candidates
  std::list<Candidate> candidates;
};

class Caller {
 public:
  Caller(py::handle owner, PyObject* label, PyObject* function)
      : owner_(owner), label_(label), function_(function) {}

  void call(py::handle row) {
    try {
      if (is_unobserved_ && PyTuple_Check(row.ptr()) && enqueue(items_of(row.ptr()))) return;
    } catch (const std::exception&) {
      run_queue();
      throw;
    }
    run_queue();
    groups_.clear();  // the function's Python may change anything
    steal(PyObject_Call(owner_.ptr(), steal(PySequence_Tuple(row.ptr())).ptr(), nullptr));
  }

  void run_queue() {
    const auto release = c10::make_scope_exit([this] { tensors_.clear(); });
    const int64_t calls = std::exchange(waiting_calls_, 0);
    if (calls == 0) return queue_.run();  // it may hold the claim of a row that did not join it
    const CallScope scope(label_, calls);
    count_runs(calls);
    std::optional<py::gil_scoped_release> unlocked;
    if (queue_.takes_longer_than(kFewElements)) unlocked.emplace();
    queue_.run();
  }

 private:
  Group& group_of(const Objects& given) {
    constexpr size_t kMostGroups = 64;
    CallKey words;
    for (size_t i = 0; i + 1 < given.size(); ++i) words.push_back(key_word(given[i]));
    for (Group& group : groups_) {
      if (group.words == words) return group;
    }
    if (groups_.size() == kMostGroups) groups_.pop_back();
    const py::object key = key_of_arguments(tuple_of(given));
    Group group{words, key, replays_for(owner_.attr("_calls"), key), {}};
    for (PyObject* fields : items_of(group.replays.ptr())) group.candidates.emplace_back(fields);
    return groups_.emplace_front(std::move(group));
  }

  // False if the row has to be an ordinary call.
  bool enqueue(c10::ArrayRef<PyObject*> row) {
    const Objects given = all_given(nullptr, row, function_);
    Objects inputs;
    for (Candidate& candidate : group_of(given).candidates) {
      if (!candidate.read(given, inputs)) continue;
      return !candidate.plans().is_none() && candidate.accepts(inputs) &&
             enqueue(candidate.plans(), inputs);
    }
    return false;
  }

  bool enqueue(py::handle plans, const Objects& objects) {
    GivenList inputs;
    Sizes sizes;
    const Found found = find_plan(plans, objects, inputs, sizes);
    if (!found || found->finish || !found->results.empty() || !found->backwards.empty())
      return false;
    Plan::Queued queued;
    try {
      queued = found->plan.enqueue(inputs, sizes, queue_);
    } catch (const c10::Error&) {
      return false;  // the ordinary call reports it, or finds another way
    }
    // While the queue runs, another thread may change a tensor. So the plan is found anew.
    if (queued == Plan::Queued::kNotYet) return run_queue(), enqueue(plans, objects);
    if (queued == Plan::Queued::kNever) return false;
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (inputs[i].tensor) tensors_.push_back(py::reinterpret_borrow<py::object>(objects[i]));
    }
    ++waiting_calls_;
    return true;
  }

  const py::handle owner_;
  PyObject *const label_, *const function_;
  std::list<Group> groups_;
  std::vector<py::object> tensors_;  // of the waiting calls; a row need not hold all of them
  PassQueue queue_;
  int64_t waiting_calls_ = 0;
  // A mode or a checkpoint must see each call.
  const bool is_unobserved_ = has_no_mode() && !at::SavedTensorDefaultHooks::get_hooks();
};

// call_each(owner, label, function, rows) does what `owner(*row)` does for each row.
PyObject* call_each(PyObject*, PyObject* const* parts, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 4 && PyTuple_Check(parts[3]),
                   "expected an owner, a label, a function and rows");
  Caller caller(parts[0], parts[1], parts[2]);
  for (PyObject* row : items_of(parts[3])) caller.call(row);
  caller.run_queue();
  Py_RETURN_NONE;
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace call_each

void bind_call_each(py::module_& module) {
  bind<call_each::call_each>(module, "call_each", METH_FASTCALL);
}

}  // namespace elemwise
