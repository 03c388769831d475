// Makes stand-ins, and turns them into real tensors; see _fusion/stand_ins.py.
#include "python/stand_ins.h"

#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

namespace elemwise {
namespace {

// Never released: the interpreter is gone when statics are destroyed.
PyObject* stand_in_class;

void set_class(py::handle object, PyObject* kind) {
  static PyObject* const kClass = PyUnicode_InternFromString("__class__");
  if (PyObject_SetAttr(object.ptr(), kClass, kind) != 0) throw py::error_already_set();
}

// Gives a stand-in the memory, the version counter and the history of a plain tensor. It keeps its
// TensorImpl, since C++ code that is running may hold that.
void become(py::handle object, const at::Tensor& real) {
  namespace autograd = torch::autograd;
  TORCH_CHECK_TYPE(is_stand_in(object.ptr()), "expected a stand-in");
  const at::Tensor& tensor = THPVariable_Unpack(object.ptr());
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  impl->set_autograd_meta(nullptr);
  impl->set_python_dispatch(false);
  impl->shallow_copy_from(real.getIntrusivePtr());
  impl->set_version_counter(real.unsafeGetTensorImpl()->version_counter());
  const auto* const view = autograd::impl::get_view_autograd_meta(real);
  if (view != nullptr && view->has_bw_view()) {
    impl->set_autograd_meta(std::make_unique<autograd::DifferentiableViewMeta>(
        impl, view->get_backward_view().chain(real, tensor), std::nullopt, view->shared_view_info(),
        view->get_creation_meta()));
  }
  if (real.grad_fn())
    autograd::impl::set_gradient_edge(tensor, autograd::impl::gradient_edge(real));
  set_class(object, THPVariableClass);
}

}  // namespace

py::object new_stand_in(c10::ScalarType dtype, c10::Device device) {
  const c10::DispatchKeySet keys(c10::computeDispatchKey(dtype, c10::kStrided, device));
  at::TensorBase tensor =
      at::detail::make_tensor_base<c10::TensorImpl>(keys, c10::scalarTypeToTypeMeta(dtype), device);
  c10::TensorImpl* const impl = tensor.unsafeGetTensorImpl();
  impl->set_sizes_contiguous({});
  py::object object = wrap(std::move(tensor));
  impl->set_python_dispatch(true);
  set_class(object, stand_in_class);
  return object;
}

bool is_stand_in(PyObject* object) {
  return reinterpret_cast<PyObject*>(Py_TYPE(object)) == stand_in_class;
}

void bind_stand_ins(py::module_& module) {
  module.def("set_stand_in_class", [](py::object kind) { stand_in_class = kind.release().ptr(); });
  module.def("new_stand_in", [] { return new_stand_in(c10::kFloat, c10::kCPU); });
  module.def("become", torch::wrap_pybind_function(become));
  module.def("set_shape", [](py::handle object, const std::vector<int64_t>& shape) {
    TORCH_CHECK_TYPE(is_stand_in(object.ptr()), "expected a stand-in");
    THPVariable_Unpack(object.ptr()).unsafeGetTensorImpl()->set_sizes_contiguous(shape);
  });
}

}  // namespace elemwise
