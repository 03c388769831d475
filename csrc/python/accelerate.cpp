// Takes the calls of an accelerated model, and sends each along the route that Python has chosen
// for it; see _accelerate/router.py. A call that is not fused must cost no more than it did.
#include <ATen/SavedTensorHooks.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/Exceptions.h>
#include <torch/csrc/autograd/python_variable.h>

#include "python/plain_calls.h"
#include "python/profile.h"
#include "python/replays.h"
#include "python/walk.h"

namespace elemwise::accelerate {
namespace {

// The fields of a Case and of a Route.
enum CaseField { kWatches, kRoutes };
enum RouteField { kInputs, kLabel, kReason, kCode, kReplay };

// What a call of a module consists of in PyTorch. Never released.
struct Modules {
  PyObject *type, *call, *call_impl, *getattr;
  PyObject *hooks, *global_hooks;  // tuples of names
  PyObject* dynamo_callback;       // a function that gives None unless Dynamo watches the thread
  PyObject* builtins;              // a tuple of those functions in C that may gain
  PyObject* routed_call;           // the class of an accelerated module's own call
} modules;

struct Names {
  PyObject *cases, *forward, *call, *call_impl, *compiled_call_impl, *getattr, *getattribute;
  PyObject *parameters, *buffers, *submodules;
} names;

// That of the innermost module which this thread is calling.
thread_local PyObject* current_router = nullptr;

// The calls of a twin take room on the C stack, where those between Python functions take none.
constexpr int kDeepestTwin = 200;
thread_local int depth = 0;

py::object call_as_it_is(py::handle callee, const Arguments& arguments) {
  return steal(PyObject_Vectorcall(callee.ptr(), arguments.values, arguments.positional,
                                   arguments.keywords));
}

py::object attribute(py::handle object, PyObject* name) {
  return steal(PyObject_GetAttr(object.ptr(), name));
}

bool is_module(PyObject* object) {
  return PyObject_TypeCheck(object, reinterpret_cast<PyTypeObject*>(modules.type));
}

// Compilers, tracers, transforms and modes all get the model's own code.
bool may_fuse() {
  return has_no_mode() && !fusion_is_disabled() &&
         steal(PyObject_CallNoArgs(modules.dynamo_callback)).is_none();
}

// Gives a function that differs from this one only in its code.
py::object with_code(PyObject* function, PyObject* code) {
  py::object twin = steal(PyFunction_New(code, PyFunction_GET_GLOBALS(function)));
  const auto or_none = [](PyObject* part) { return part ? part : Py_None; };
  if (PyFunction_SetDefaults(twin.ptr(), or_none(PyFunction_GET_DEFAULTS(function))) ||
      PyFunction_SetKwDefaults(twin.ptr(), or_none(PyFunction_GET_KW_DEFAULTS(function))) ||
      PyFunction_SetClosure(twin.ptr(), or_none(PyFunction_GET_CLOSURE(function))))
    throw py::error_already_set();
  return twin;
}

// Gives null if the replay raises an error that the function's own run should report, or may not
// meet. Nothing has been written then. Others, as of a checkpoint's hook, are meant for the caller.
py::object replay(PyObject* const* route, py::handle inputs) {
  const CallScope scope(route[kLabel]);
  if (py::object result = Replay(route[kReplay]).run_on(inputs)) return result;
  for (PyObject* kind : {PyExc_RuntimeError, PyExc_IndexError, PyExc_TypeError, PyExc_ValueError}) {
    if (PyErr_ExceptionMatches(kind)) return PyErr_Clear(), py::object();
  }
  throw py::error_already_set();
}

struct Found {
  py::object of_case, route, inputs;
};

// Other threads may lengthen the lists meanwhile.
Found find_route(py::handle router, py::handle key, py::handle given) {
  const auto item = [](py::handle list, Py_ssize_t at) {
    return py::reinterpret_borrow<py::object>(PyList_GET_ITEM(list.ptr(), at));
  };
  PyObject* const cases = PyDict_GetItem(attribute(router, names.cases).ptr(), key.ptr());
  for (Py_ssize_t i = 0; cases != nullptr && i < PyList_GET_SIZE(cases); ++i) {
    const py::object next = item(cases, i);
    const py::object watched = watched_values(PyTuple_GET_ITEM(next.ptr(), kWatches), given.ptr());
    if (!watched) continue;
    PyObject* const routes = PyTuple_GET_ITEM(next.ptr(), kRoutes);
    for (Py_ssize_t j = 0; j < PyList_GET_SIZE(routes); ++j) {
      const py::object route = item(routes, j);
      PyObject* const test = PyTuple_GET_ITEM(route.ptr(), kInputs);
      if (test == Py_None) return {next, route, {}};
      if (py::object inputs = steal(PyObject_CallOneArg(test, watched.ptr())); !inputs.is_none())
        return {next, route, std::move(inputs)};
    }
    break;
  }
  return {};
}

// A checkpoint decides the routes of its second run.
Found under_hooks(py::handle router, py::handle key, py::handle given, const Found& found) {
  py::object own = py::none();
  if (found.route)
    own = py::make_tuple(found.of_case, found.route, found.inputs ? found.inputs : own);
  const py::object chosen = router.attr("route_under_hooks")(key, given, own);
  if (chosen.is_none()) return {};
  const py::tuple fields = chosen;
  return {fields[0], fields[1], fields[2]};
}

// `instance` goes before the arguments, unless it is null.
py::object call_function(PyObject* function, PyObject* instance, const Arguments& arguments) {
  const py::handle router = current_router;
  const py::tuple given = tuple_of(all_given(instance, arguments.all(), function));
  const Arguments all{PySequence_Fast_ITEMS(given.ptr()), arguments.positional + (instance ? 1 : 0),
                      arguments.keywords};

  PyObject* const code = PyFunction_Check(function) ? PyFunction_GET_CODE(function) : function;
  const py::object key =
      steal(PyTuple_Pack(3, steal(PyLong_FromVoidPtr(code)).ptr(), key_of_arguments(given).ptr(),
                         all.keywords ? all.keywords : Py_None));
  Found found = find_route(router, key, given);
  if (!found.route) {
    router.attr("add_route")(key, given);
    found = find_route(router, key, given);
  }
  if (at::SavedTensorDefaultHooks::get_hooks()) found = under_hooks(router, key, given, found);
  if (!found.route) return call_as_it_is(function, all);

  PyObject* const* const route = PySequence_Fast_ITEMS(found.route.ptr());
  if (route[kReplay] != Py_None) {
    if (py::object result = replay(route, found.inputs)) return result;
    py::object result = call_as_it_is(function, all);
    router.attr("stop_replaying")(found.of_case, found.route, given);  // the call was not at fault
    return result;
  }
  if (route[kLabel] != Py_None) note_plain_call(route[kLabel], route[kReason]);
  if (route[kCode] == Py_None || depth >= kDeepestTwin) return call_as_it_is(function, all);
  ++depth;
  const auto restore = c10::make_scope_exit([] { --depth; });
  return call_as_it_is(with_code(function, route[kCode]), all);
}

// Says whether a dict lacks one of some dicts, or has one that is not empty.
bool has_any(PyObject* scope, PyObject* keys) {
  return std::any_of(items_of(keys).begin(), items_of(keys).end(), [&](PyObject* key) {
    PyObject* const found = PyDict_GetItem(scope, key);
    return found == nullptr || !PyDict_Check(found) || PyDict_GET_SIZE(found) != 0;
  });
}

bool has_hooks(PyObject* module) {
  return has_any(steal(PyObject_GenericGetDict(module, nullptr)).ptr(), modules.hooks) ||
         has_any(PyFunction_GET_GLOBALS(modules.call_impl), modules.global_hooks);
}

// torch.fx replaces `__call__` while it traces.
bool has_stock_call(PyObject* module) {
  return attribute(py::type::handle_of(module), names.call).ptr() == modules.call;
}

py::object call_any(PyObject* callee, const Arguments& arguments);

// Does what a module's `_call_impl` does.
py::object call_module(PyObject* module, const Arguments& arguments) {
  py::object method = attribute(module, names.call_impl);
  const bool is_stock = PyMethod_Check(method.ptr()) &&
                        PyMethod_GET_FUNCTION(method.ptr()) == modules.call_impl &&
                        PyMethod_GET_SELF(method.ptr()) == module;
  if (is_stock && !has_hooks(module)) method = attribute(module, names.forward);
  return call_any(method.ptr(), arguments);
}

py::object call_any(PyObject* callee, const Arguments& arguments) {
  const bool is_method = PyMethod_Check(callee);
  PyObject* const function = is_method ? PyMethod_GET_FUNCTION(callee) : callee;
  PyObject* const instance = is_method ? PyMethod_GET_SELF(callee) : nullptr;
  const auto all = arguments.all(), builtins = items_of(modules.builtins);
  if (PyFunction_Check(function)) {
    // Any other method is that of an object with state, such as a cache or a logger.
    const auto matters = [](PyObject* x) { return THPVariable_Check(x) || is_module(x); };
    if (is_method ? is_module(instance) : std::any_of(all.begin(), all.end(), matters))
      return call_function(function, instance, arguments);
  } else if (std::find(builtins.begin(), builtins.end(), callee) != builtins.end()) {
    return call_function(callee, nullptr, arguments);
  } else if (is_module(callee) && has_stock_call(callee)) {
    // One with no router has been added since, or made for this call, as a loss often is.
    const py::object own = attribute(callee, names.compiled_call_impl);
    if (own.is_none() || py::type::handle_of(own).ptr() == modules.routed_call)
      return call_module(callee, arguments);
  }
  return call_as_it_is(callee, arguments);
}

// call_from_site(callee, ...) stands for callee(...) in the code of _accelerate/call_sites.py.
PyObject* call_from_site(PyObject*, PyObject* const* values, Py_ssize_t count, PyObject* keywords) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count > 0, "expected a callee");
  const Arguments arguments{values + 1, count - 1, keywords};
  const bool is_routed = current_router != nullptr && may_fuse();
  return (is_routed ? call_any(values[0], arguments) : call_as_it_is(values[0], arguments))
      .release()
      .ptr();
  END_HANDLE_TH_ERRORS
}

// Gives the parameter, buffer or submodule that `Module.__getattr__` would find, or null.
PyObject* member_of(PyObject* owner, PyObject* name) {
  PyTypeObject* const type = Py_TYPE(owner);
  const auto of_class = [&](PyObject* key) { return _PyType_Lookup(type, key); };
  if (of_class(names.getattr) != modules.getattr || of_class(name) != nullptr ||
      of_class(names.getattribute) != _PyType_Lookup(&PyBaseObject_Type, names.getattribute))
    return nullptr;
  const py::object state = steal(PyObject_GenericGetDict(owner, nullptr));
  if (PyDict_GetItem(state.ptr(), name) != nullptr) return nullptr;
  for (PyObject* key : {names.parameters, names.buffers, names.submodules}) {
    PyObject* const store = PyDict_GetItem(state.ptr(), key);
    if (store == nullptr || !PyDict_CheckExact(store)) return nullptr;
    if (PyObject* const found = PyDict_GetItem(store, name)) return found;
  }
  return nullptr;
}

// attribute_of(owner, name) is `getattr`. For a member of a module, Python would first make an
// AttributeError and then call a method, which takes longer than routing the call does.
PyObject* attribute_of(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(count == 2 && PyUnicode_CheckExact(given[1]), "expected an owner and a name");
  PyObject* const found = member_of(given[0], given[1]);
  return found ? Py_NewRef(found) : PyObject_GetAttr(given[0], given[1]);
  END_HANDLE_TH_ERRORS
}

// call_routed(router, module, args, kwargs) makes a call of the module.
PyObject* call_routed(PyObject*, PyObject* const* given, Py_ssize_t count) {
  HANDLE_TH_ERRORS
  TORCH_CHECK_TYPE(
      count == 4 && is_module(given[1]) && PyTuple_Check(given[2]) && PyDict_Check(given[3]),
      "expected a router, a module, args and kwargs");
  PyObject *const module = given[1], *const args = given[2], *const kwargs = given[3];
  if (!may_fuse() || !has_stock_call(module))
    return PyObject_Call(attribute(module, names.call_impl).ptr(), args, kwargs);
  PyObject* const outer = std::exchange(current_router, given[0]);
  const auto restore = c10::make_scope_exit([outer] { current_router = outer; });
  return call_module(module, UnpackedArguments(args, kwargs)).release().ptr();
  END_HANDLE_TH_ERRORS
}

}  // namespace
}  // namespace elemwise::accelerate

namespace elemwise {

void bind_accelerate(py::module_& module) {
  const auto name = PyUnicode_InternFromString;
  accelerate::names = {name("cases"),
                       name("forward"),
                       name("__call__"),
                       name("_call_impl"),
                       name("_compiled_call_impl"),
                       name("__getattr__"),
                       name("__getattribute__"),
                       name("_parameters"),
                       name("_buffers"),
                       name("_modules")};
  bind<accelerate::attribute_of>(module, "attribute_of", METH_FASTCALL);
  bind<accelerate::call_routed>(module, "call_routed", METH_FASTCALL);
  bind<accelerate::call_from_site>(module, "call_from_site", METH_FASTCALL | METH_KEYWORDS);
  module.def("describe_modules",
             [](py::type type, py::function call, py::function call_impl, py::function getattr,
                py::tuple hooks, py::tuple global_hooks, py::function dynamo_callback,
                py::tuple builtins, py::type routed_call) {
               TORCH_CHECK_TYPE(PyFunction_Check(call_impl.ptr()), "expected a Python function");
               const auto kept = [](py::object& object) { return object.release().ptr(); };
               accelerate::modules = {
                   kept(type),       kept(call),         kept(call_impl),       kept(getattr),
                   kept(hooks),      kept(global_hooks), kept(dynamo_callback), kept(builtins),
                   kept(routed_call)};
             });
}

}  // namespace elemwise
