// What the autograd functions in Python need of autograd's insides, or share with those in C++.
#include <ATen/EmptyTensor.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/graph_task.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/bindings.h"
#include "python/plain_calls.h"

namespace elemwise {

at::Tensor snapshot(const at::Tensor& tensor) {
  // For a small table, the dispatcher would take longer than the copy.
  constexpr size_t kFewBytes = 1 << 17;
  GradientNeeds needs;
  needs.note(tensor);
  if (tensor.is_cpu() && !needs && has_no_mode() && is_plain(tensor.key_set()) &&
      tensor.is_non_overlapping_and_dense() && tensor.numel() != 0 &&
      tensor.nbytes() <= kFewBytes) {
    at::Tensor copy =
        at::detail::empty_strided_cpu(tensor.sizes(), tensor.strides(), tensor.scalar_type());
    std::memcpy(copy.mutable_data_ptr(), tensor.const_data_ptr(), tensor.nbytes());
    return copy;
  }
  at::Tensor distinct = tensor;
  // The gradient of an expanded tensor has a value for each element, so that one is copied whole.
  for (int64_t dim = 0; dim < tensor.dim() && !needs.reverse; ++dim) {
    if (tensor.stride(dim) == 0 && tensor.size(dim) > 1) distinct = distinct.narrow(dim, 0, 1);
  }
  return distinct.is_same(tensor) ? tensor.clone() : distinct.clone().expand(tensor.sizes());
}

namespace {

// Compilers and transforms choose for themselves what to save.
const at::Tensor* real_tensor(py::handle value) {
  if (!THPVariable_CheckExact(value.ptr())) return nullptr;
  const at::Tensor& tensor = THPVariable_Unpack(value.ptr());
  return is_plain(tensor.key_set()) ? &tensor : nullptr;
}

py::object snapshot_object(py::object value) {
  const at::Tensor* const tensor = real_tensor(value);
  return tensor ? wrap(snapshot(*tensor)) : value;
}

// Whether a hook, retain_grad or torch.autograd.grad awaits a gradient that the running node of the
// backward pass sends along one of these edges. With no such node, it cannot be ruled out.
bool is_gradient_awaited(size_t first, size_t count) {
  const auto node = torch::autograd::get_current_node();
  if (!node || node->num_outputs() < first + count) return true;
  const auto* const tasks = torch::autograd::get_current_graph_task_exec_info();
  for (size_t i = first; i < first + count; ++i) {
    auto* const next = node->next_edge(i).function.get();
    if (next == nullptr) continue;
    if (!next->tensor_pre_hooks().empty() || !next->retains_grad_hooks().empty() ||
        !next->pre_hooks().empty() || !next->post_hooks().empty())
      return true;
    if (tasks == nullptr) continue;
    if (const auto task = tasks->find(next); task != tasks->end() && task->second.captures_)
      return true;
  }
  return false;
}

}  // namespace

void bind_saving(py::module_& module) {
  module.def("snapshot", torch::wrap_pybind_function(snapshot_object));
  module.def("is_gradient_awaited", is_gradient_awaited);
}

}  // namespace elemwise
