// Counts a step for each parameter of an optimizer. Through the dispatcher that would take as long
// as the step of a small parameter.
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/plain_calls.h"
#include "python/plans.h"
#include "python/walk.h"

namespace elemwise {
namespace counters {
namespace {

bool is_plain_float(const at::Tensor& x) {
  return is_plain_tensor(x) && x.is_cpu() && x.scalar_type() == c10::kFloat && x.numel() == 1 &&
         !x.requires_grad() && !x.is_inference() && x.storage().data() != nullptr;
}

py::object increment_one(PyObject* counter, bool may_bypass) {
  if (!may_bypass || !THPVariable_CheckExact(counter) ||
      !is_plain_float(THPVariable_Unpack(counter)))
    return py::handle(counter).attr("add_")(1).attr("item")();
  const at::Tensor& x = THPVariable_Unpack(counter);
  x.unsafeGetTensorImpl()->bump_version();
  return py::float_(*static_cast<float*>(x.mutable_data_ptr()) += 1);
}

// Gives `[x.add_(1).item() for x in counters]`.
PyObject* increment(PyObject*, PyObject* given) {
  HANDLE_TH_ERRORS
  const py::object counters = steal(PySequence_Tuple(given));
  const bool may_bypass = has_no_mode();
  py::list values;
  for (PyObject* counter : items_of(counters.ptr()))
    values.append(increment_one(counter, may_bypass));
  return values.release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace counters

void bind_counters(py::module_& module) { bind<counters::increment>(module, "increment", METH_O); }

}  // namespace elemwise
