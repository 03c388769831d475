// The Python module, and the table of ops as Python data.
#include <pybind11/stl.h>
#include <torch/csrc/DynamicTypes.h>

#include "cpu/jit/kernel_cache.h"
#include "cpu/jit/policy.h"
#include "python/bindings.h"
#include "torch/backend.h"
#include "torch/cpu_runner.h"

namespace elemwise {
namespace {

py::dict describe(const Signature& signature) {
  py::list parameters;
  for (const Parameter& p : signature.parameters) {
    parameters.append(py::make_tuple(p.name, p.schema_type(), p.keyword_only, p.default_value));
  }
  constexpr const char* kDomains[] = {"any", "numeric", "float", "integral", "integer"};
  // fmod has no kernel of its own, and fails in the remainder that it is made of.
  const bool fails = may_fail(signature.op, DType::kInt64) || signature.op == Op::fmod;
  return py::dict(py::arg("name") = signature.name, py::arg("family") = signature.family,
                  py::arg("domain") = kDomains[int(info(signature.op).domain)],
                  py::arg("is_cheap") = info(signature.op).cost == Cost::Cheap,
                  py::arg("may_fail") = fails && !signature.is_quantized(),
                  py::arg("version") = signature.version(), py::arg("parameters") = parameters);
}

}  // namespace

py::handle to_python(c10::ScalarType dtype) {
  return reinterpret_cast<PyObject*>(torch::getTHPDtype(dtype));
}

PYBIND11_MODULE(TORCH_EXTENSION_NAME, module) {
  py::list table;
  for (const Signature& signature : signatures()) table.append(describe(signature));
  module.attr("table") = table;
  py::list statements;
  for (const Signature& signature : statement_signatures()) statements.append(describe(signature));
  module.attr("statement_table") = statements;
  py::dict compute_types;
  for (int i = 0; i < kDTypeCount; ++i)
    compute_types[to_python(to_torch(DType(i)))] = to_python(to_torch(compute_type(DType(i))));
  py::list coded;
  for (int i = kDTypeCount; i < kAllDTypeCount; ++i) coded.append(to_python(to_torch(DType(i))));
  module.attr("coded_dtypes") = coded;
  module.attr("compute_types") = compute_types;
  module.def("keep_plans", keep_plans);
  bind_accelerate(module);
  bind_call_each(module);
  bind_convolution(module);
  bind_counters(module);
  bind_input_reader(module);
  bind_short_cuts(module);
  bind_recorder(module);
  bind_plans(module);
  bind_profile(module);
  bind_replays(module);
  bind_saving(module);
  bind_scripts(module);
  bind_fallback(module);
  bind_stand_ins(module);
  bind_walk(module);
  bind_watches(module);
  module.def("instruction_set", cpu_instruction_set);
  module.def("use_llvm", [](const std::string& library) {
    cpu::jit::set_compiler(cpu::jit::llvm_at(library));
  });
  module.def("jit_statistics", [] {
    const cpu::jit::Statistics statistics = cpu::jit::statistics();
    return py::make_tuple(statistics.compiled, statistics.seconds, statistics.failure);
  });
  module.def("exchange_jit_mode",
             [](int mode) { return int(cpu::jit::exchange_mode(cpu::jit::Mode(mode))); });
  // These two are for tests.
  module.def("assume_cuda_elements", [](int64_t count) {
    TORCH_CHECK(cuda_library(), "this build has no CUDA library");
    cuda_library()->assume_elements(count);
  });
  module.def("compile_for_cuda", [](const std::string& source, int architecture) {
    std::string code;
    {
      const py::gil_scoped_release unlocked;
      TORCH_CHECK(cuda_library(), "this build has no CUDA library");
      code = cuda_library()->compile(source, architecture);
    }
    return py::bytes(code);
  });
}

}  // namespace elemwise
