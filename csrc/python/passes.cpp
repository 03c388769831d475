// Lets torch_elemwise/_flow hand over its passes, and find them again for a call.
#include "torch/passes.h"

#include <pybind11/stl.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "passes/rounds.h"
#include "python/bindings.h"
#include "python/plain_calls.h"
#include "torch/gradients.h"
#include "torch/overlap.h"

namespace elemwise {
namespace {

using Sizes = std::vector<int64_t>;
using BufferRow = std::tuple<Sizes, Sizes, at::ScalarType, c10::Device>;
using AccessRow = std::tuple<int, at::ScalarType, int64_t, Sizes, bool>;
using PassRow =
    std::tuple<std::string, Sizes, std::vector<AccessRow>, std::vector<AccessRow>, int, bool>;

constexpr const char* kCapsule = "torch_elemwise passes";

// Whether passes may read a value as it lies in memory, with nobody to be told of that.
bool is_plain_value(PyObject* object) {
  if (!THPVariable_CheckExact(object)) return number_operand("", object).has_value();
  const at::Tensor& tensor = THPVariable_Unpack(object);
  GradientNeeds needs;
  needs.note(tensor);
  return is_plain(tensor.key_set()) && !tensor.is_meta() && !needs.forward;
}

// Bytes that differ for values that differ in anything but their contents and addresses, or None
// for an unusual tensor. With `kOnlyPlain`, also None unless passes can run on them here.
template <bool kOnlyPlain>
PyObject* geometry_of(PyObject*, PyObject* values) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(PyTuple_Check(values), "expected a tuple");
  if (kOnlyPlain && !has_no_mode()) Py_RETURN_NONE;
  c10::SmallVector<int64_t, 64> words{ambient_state()};
  for (PyObject* value : items_of(values)) {
    const int64_t code = tensor_code(value);
    if (kOnlyPlain && !is_plain_value(value)) Py_RETURN_NONE;
    if (code == 0) {
      if (THPVariable_Check(value)) Py_RETURN_NONE;
      words.push_back(PyBool_Check(value) ? -1 : PyLong_Check(value) ? -2 : -3);
      continue;
    }
    const at::Tensor& tensor = THPVariable_Unpack(value);
    words.push_back(code << 1 | tensor.requires_grad());
    words.append(tensor.sizes().begin(), tensor.sizes().end());
    words.append(tensor.strides().begin(), tensor.strides().end());
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<char*>(words.data()), words.size_in_bytes());
  END_HANDLE_TH_ERRORS
}

py::capsule make_passes(const std::vector<BufferRow>& buffer_rows,
                        const std::vector<PassRow>& pass_rows, std::vector<int> written) {
  const Call call(fused_signature());
  const auto accesses = [&](const std::vector<AccessRow>& rows) {
    std::vector<Access> found;
    for (const auto& [buffer, dtype, offset, strides, is_by_value] : rows)
      found.push_back({buffer, call.checked_dtype(dtype, "a view"), offset, strides, is_by_value});
    return found;
  };
  std::vector<NewBuffer> buffers;
  for (const auto& [shape, strides, dtype, device] : buffer_rows)
    buffers.push_back({shape, strides, call.checked_dtype(dtype, "a result"), device});
  std::vector<Pass> passes;
  for (const auto& [text, shape, outputs, inputs, row_rank, is_summed] : pass_rows)
    passes.push_back(
        {parsed(text), shape, accesses(outputs), accesses(inputs), row_rank, is_summed});
  return {new Passes(std::move(buffers), std::move(passes), std::move(written)), kCapsule,
          +[](void* owned) { delete static_cast<Passes*>(owned); }};
}

// run_passes(passes, inputs, count) gives the first `count` new buffers.
PyObject* run_passes(PyObject*, PyObject* const* args, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 3 && PyCapsule_IsValid(args[0], kCapsule) && PyTuple_Check(args[1]),
                   "expected passes, inputs and a count");
  RECORD_FUNCTION("elemwise::fused", c10::ArrayRef<const c10::IValue>());
  const Passes& passes = *static_cast<Passes*>(PyCapsule_GetPointer(args[0], kCapsule));
  c10::SmallVector<Given, Script::kMaxInputs> inputs;
  bool may_take_long = passes.element_count() > kFewElements;
  for (PyObject* object : items_of(args[1])) {
    const std::optional<Operand> number = number_operand("a number", object);
    inputs.push_back({number ? nullptr : &THPVariable_Unpack(object), number.value_or(Operand())});
    may_take_long |= !number && inputs.back().tensor->is_cuda();
  }
  std::optional<py::gil_scoped_release> unlocked;
  if (may_take_long) unlocked.emplace();
  auto made = passes.run(inputs);
  unlocked.reset();
  py::tuple results(PyLong_AsSize_t(args[2]));
  for (size_t i = 0; i < results.size(); ++i) results[i] = wrap(std::move(made[i]));
  return results.release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace

void bind_passes(py::module_& module) {
  bind<geometry_of<false>>(module, "geometry_of", METH_O);
  bind<geometry_of<true>>(module, "plain_geometry_of", METH_O);
  bind<run_passes>(module, "run_passes", METH_FASTCALL);
  module.def("make_passes", torch::wrap_pybind_function(make_passes));
  module.attr("longest_span") = kLongestSpan;
  module.attr("longest_spanned_row") = kLongestSpannedRow;
  module.attr("shares_memory") = kSharesMemory;
  // Each is (the address, the shape, the strides, the size of an element).
  using Row = std::tuple<int64_t, Sizes, Sizes, int64_t>;
  module.def("may_overlap", [](const Row& a, const Row& b) {
    const auto extent = [](const auto&... fields) { return Extent{fields...}; };
    return may_overlap(std::apply(extent, a), std::apply(extent, b));
  });
}

}  // namespace elemwise
