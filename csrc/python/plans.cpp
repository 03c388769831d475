// Takes the plans that Python makes, and finds one again for each call.
#include "python/plans.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "passes/rounds.h"
#include "python/plain_calls.h"
#include "python/profile.h"
#include "torch/gradients.h"
#include "torch/overlap.h"

namespace elemwise {
namespace {

// Past this, a function forgets its oldest plan.
constexpr size_t kMaxPlans = 256;

constexpr const char* kPlansCapsule = "torch_elemwise plans";

// Tells apart the calls that differ in more than sizes, strides and values.
CallKey key_of(c10::ArrayRef<Given> inputs) {
  CallKey key{ambient_state()};
  for (const Given& x : inputs) {
    key.push_back(x.tensor                ? tensor_code(*x.tensor) << 1 | x.tensor->requires_grad()
                  : x.number.is_present() ? -1 - int(x.number.dtype)
                                          : 0);
  }
  return key;
}

bool read_plain_inputs(c10::ArrayRef<PyObject*> objects, GivenList& inputs) {
  for (PyObject* object : objects) {
    // It is filled where it stays, since copying one that was just written stalls the processor.
    Given& given = inputs.emplace_back();
    if (THPVariable_CheckExact(object)) {
      if (!is_plain_tensor(*(given.tensor = &THPVariable_Unpack(object)))) return false;
    } else if (object != Py_None && !read_number("a number", object, given.number)) {
      return false;
    }
  }
  return has_no_mode();
}

const std::shared_ptr<PlanCache>& cache_in(py::handle capsule) {
  TORCH_CHECK_TYPE(PyCapsule_IsValid(capsule.ptr(), kPlansCapsule), "expected plans");
  return *static_cast<std::shared_ptr<PlanCache>*>(
      PyCapsule_GetPointer(capsule.ptr(), kPlansCapsule));
}

SharedObject shared(py::object object) {
  if (object.is_none()) return nullptr;
  return {object.release().ptr(), [](PyObject* owned) {
            if (!Py_IsInitialized()) return;
            const py::gil_scoped_acquire locked;
            Py_DECREF(owned);
          }};
}

// The rows below have the fields of the named tuples in torch_elemwise/_plan/plan.py.
std::vector<Access> accesses_of(const Call& call, py::handle rows) {
  std::vector<Access> found;
  for (const auto& [kind, buffer, dtype, offset, strides] :
       rows.cast<std::vector<std::tuple<int, int, at::ScalarType, int, Slots>>>())
    found.push_back(
        {Access::Kind(kind), buffer, call.checked_dtype(dtype, "a view"), offset, strides});
  return found;
}

Backward backward_of(py::handle row) {
  using Positions = std::vector<int>;
  const auto [outputs, linked, saved, numbers, sizes, plans, function, giver] = row.cast<
      std::tuple<Positions, Positions, std::vector<std::tuple<int, int, Slots, Slots, int>>,
                 Positions, Slots, py::object, py::object, int>>();
  Backward backward{outputs, linked, {}, numbers, sizes, cache_in(plans), shared(function), giver};
  for (const auto& [kind, buffer, shape, strides, offset] : saved)
    backward.saved.push_back({Saved::Kind(kind), buffer, shape, strides, offset});
  return backward;
}

Found specialisation_of(py::handle plan, c10::ArrayRef<Given> inputs) {
  const Call call(fused_signature());
  std::vector<NewBuffer> buffers;
  for (const auto& [shape, strides, dtype, device, is_temporary] :
       plan.attr("buffers")
           .cast<std::vector<std::tuple<Slots, Slots, at::ScalarType, c10::Device, bool>>>())
    buffers.push_back(
        {shape, strides, call.checked_dtype(dtype, "a result"), device, is_temporary});
  std::vector<Pass> passes;
  for (const auto& [script, op, integers, shape, outputs, reads, row_rank, device] :
       plan.attr("passes")
           .cast<std::vector<std::tuple<std::shared_ptr<Script>, int, Slots, Slots, py::object,
                                        py::object, int, c10::Device>>>())
    passes.push_back({script, Standalone(op), integers, shape, accesses_of(call, outputs),
                      accesses_of(call, reads), row_rank, device});
  std::vector<Write> writes;
  for (const auto& [input, is_counted] :
       plan.attr("writes").cast<std::vector<std::pair<int, bool>>>())
    writes.push_back({input, is_counted});
  std::vector<Backward> backwards;
  for (const py::handle row : plan.attr("backwards")) backwards.push_back(backward_of(row));
  return std::make_shared<Specialisation>(
      Specialisation{key_of(inputs),
                     Plan(inputs.size(), size_steps_of(plan.attr("steps")), std::move(buffers),
                          std::move(passes), std::move(writes)),
                     plan.attr("results").cast<std::vector<int>>(), std::move(backwards),
                     shared(plan.attr("finish")), plan.attr("finish_sizes").cast<Slots>()});
}

// `computed` has the new buffers of a plan that has no passes, and only records a call.
py::object run_found(const Found& found, py::handle objects, c10::ArrayRef<Given> inputs,
                     const Sizes& sizes, Plan::Tensors* computed = nullptr) {
  const LabelScope scope(computed ? nullptr : label_for_run("fused"));
  Plan::Tensors made;
  if (computed != nullptr) {
    made = std::move(*computed);
  } else {
    std::optional<py::gil_scoped_release> unlocked;
    if (found->plan.takes_longer_than(kFewElements, sizes)) unlocked.emplace();
    made = found->plan.run(inputs, sizes);
  }
  record_backward(found, inputs, sizes, made);
  py::tuple results(found->results.size());
  for (size_t i = 0; i < results.size(); ++i)
    results[i] = wrap(at::Tensor(buffer_at(found->results[i], inputs, made)));
  if (!found->finish) return results;
  const at::DimVector values = values_at(found->finish_sizes, sizes);
  return py::handle(found->finish.get())(objects, results,
                                         std::vector(values.begin(), values.end()));
}

// run_plans(plans, otherwise, inputs, ...) runs a plan that fits, or else gives otherwise(inputs).
PyObject* run_plans(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count >= 3 && PyTuple_Check(args[2]), "expected plans, a function and inputs");
  {
    GivenList inputs;
    Sizes sizes;
    if (const Found found = find_plan(args[0], items_of(args[2]), inputs, sizes))
      return run_found(found, args[2], inputs, sizes).release().ptr();
  }
  return PyObject_CallOneArg(args[1], args[2]);
  END_HANDLE_TH_ERRORS
}

py::object add_and_run(py::handle capsule, py::handle plan, const py::tuple& objects,
                       const std::optional<std::vector<at::Tensor>>& computed) {
  GivenList inputs;
  Sizes sizes;
  TORCH_INTERNAL_ASSERT(read_plain_inputs(items_of(objects.ptr()), inputs));
  const Found found = specialisation_of(plan, inputs);
  TORCH_INTERNAL_ASSERT(found->plan.bind(inputs, sizes), "a plan's guards fail for its own call");
  cache_in(capsule)->add(found);
  if (!computed) return run_found(found, objects, inputs, sizes);
  Plan::Tensors made(computed->begin(), computed->end());
  return run_found(found, objects, inputs, sizes, &made);
}

// Gives bytes that tell apart all calls which differ in more than values, or None if the inputs are
// not plain.
py::object plain_geometry_of(const py::tuple& objects) {
  GivenList inputs;
  if (!read_plain_inputs(items_of(objects.ptr()), inputs)) return py::none();
  CallKey words = key_of(inputs);
  for (const Given& x : inputs) {
    if (x.tensor == nullptr) continue;
    words.append(x.tensor->sizes().begin(), x.tensor->sizes().end());
    words.append(x.tensor->strides().begin(), x.tensor->strides().end());
  }
  return py::bytes(reinterpret_cast<char*>(words.data()), words.size_in_bytes());
}

}  // namespace

bool is_plain_tensor(const at::Tensor& tensor) {
  GradientNeeds needs;
  needs.note(tensor);
  return is_plain(tensor.key_set()) && !tensor.is_meta() && !needs.forward;
}

std::shared_ptr<const PlanCache::List> PlanCache::list() const {
  const std::lock_guard locked(lock_);
  return list_;
}

Found PlanCache::find(c10::ArrayRef<Given> inputs, Sizes& sizes) const {
  const CallKey key = key_of(inputs);
  const std::shared_ptr<const List> plans = list();
  for (const Found& next : *plans) {
    if (next->key == key && next->plan.bind(inputs, sizes)) return next;
  }
  return nullptr;
}

void PlanCache::add(Found plan) {
  std::shared_ptr<const List> plans = list();
  auto longer = std::make_shared<List>(List{std::move(plan)});
  longer->insert(longer->end(), plans->begin(),
                 plans->begin() + std::min(plans->size(), kMaxPlans - 1));
  const std::lock_guard locked(lock_);
  list_ = std::move(longer);  // `plans` outlives the lock, so nothing is destroyed under it
}

Found find_plan(py::handle capsule, c10::ArrayRef<PyObject*> objects, GivenList& inputs,
                Sizes& sizes) {
  return read_plain_inputs(objects, inputs) ? cache_in(capsule)->find(inputs, sizes) : nullptr;
}

py::object record_by_plan(py::handle capsule, c10::ArrayRef<PyObject*> objects,
                          c10::ArrayRef<at::Tensor> results) {
  GivenList inputs;
  Sizes sizes;
  const Found found = find_plan(capsule, objects, inputs, sizes);
  if (!found) return py::none();
  Plan::Tensors made(results.begin(), results.end());
  return run_found(found, py::none(), inputs, sizes, &made);
}

void bind_plans(py::module_& module) {
  module.def("new_plans", [] {
    using Owner = std::shared_ptr<PlanCache>;
    return py::capsule(
        new Owner(std::make_shared<PlanCache>()), kPlansCapsule,
        +[](void* owner) { delete static_cast<Owner*>(owner); });
  });
  module.def("are_plain", [](const py::tuple& objects) {
    GivenList inputs;
    return read_plain_inputs(items_of(objects.ptr()), inputs);
  });
  module.def("plain_geometry_of", plain_geometry_of);
  bind<run_plans>(module, "run_plans", METH_FASTCALL);
  module.def("add_and_run", torch::wrap_pybind_function(add_and_run));
  module.def("record_by_plan",
             torch::wrap_pybind_function([](py::handle plans, const py::tuple& inputs,
                                            const std::vector<at::Tensor>& results) {
               return record_by_plan(plans, items_of(inputs.ptr()), results);
             }));
  module.attr("max_plans") = kMaxPlans;
  module.attr("longest_span") = kLongestSpan;
  module.attr("longest_spanned_row") = kLongestSpannedRow;
  module.attr("shares_memory") = kSharesMemory;
  // Each is (the address, the shape, the strides, the size of an element).
  using Row = std::tuple<int64_t, std::vector<int64_t>, std::vector<int64_t>, int64_t>;
  module.def("may_overlap", [](const Row& a, const Row& b) {
    const auto extent = [](const auto&... fields) { return Extent{fields...}; };
    return may_overlap(std::apply(extent, a), std::apply(extent, b));
  });
}

}  // namespace elemwise
