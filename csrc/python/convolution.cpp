// Lets frozen layers call their kernels. The dispatcher would take longer than a small layer does.
#include "torch/convolution.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>

#include "python/bindings.h"

namespace elemwise {
namespace {

// Takes a Window of _runtime/packed_kernels.py.
Window window_of(py::handle row) {
  using Pair = std::array<int64_t, 2>;
  const auto [size, stride, padding, dilation, groups] =
      row.cast<std::tuple<Pair, Pair, Pair, Pair, int64_t>>();
  return {size, stride, padding, dilation, groups};
}

}  // namespace

void bind_convolution(py::module_& module) {
  using Unlocked = py::call_guard<py::gil_scoped_release>;
  py::class_<PackedConvolution>(module, "PackedConvolution")
      .def(py::init([](const at::Tensor& weight, const std::optional<at::Tensor>& bias,
                       py::handle window, float least, float most, bool is_hardswish) {
        return PackedConvolution(weight, bias, window_of(window), {least, most, is_hardswish});
      }))
      .def_static("takes",
                  [](const at::Tensor& weight, py::handle window) {
                    return PackedConvolution::takes(weight, window_of(window));
                  })
      .def("run", &PackedConvolution::run, py::arg("images"), py::arg("residual") = py::none(),
           Unlocked())
      .def("run_on_rows", &PackedConvolution::run_on_rows, Unlocked());
}

}  // namespace elemwise
