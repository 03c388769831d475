"""Lets an optimized module spend less Python on a call than export's code does.

That code looks up each weight and submodule by its path, and each submodule checks the dtypes and
modes again. Here one check at the start of a call finds functions that were chosen for its kind.
Export also checks the inputs' structure and sizes, which takes some 60 us. A call skips that if it
has only tensors, and their geometry has passed before.
"""

import copy
import functools
import operator
import types
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.compiler import is_compiling
from torch.fx import GraphModule

from torch_elemwise._optimize.lower import call_ops_directly
from torch_elemwise._optimize.nodes import value_of
from torch_elemwise._optimize.paths import watch_paths
from torch_elemwise._optimize.region import MAX_GEOMETRIES, Submodule
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C

_MAX_KINDS = 16
_REQUIRES_GRAD = operator.attrgetter("requires_grad")
# Besides the hooks, these attributes decide what a call of an exported module does.
_OF_A_CALL = ("forward", "validate_inputs", torch_tracing.OWN_CALL, torch_private.INPUT_CHECK)
_geometry_of, _thread_count = _C.plain_geometry_of, torch.get_num_threads
_is_under_fx, _dynamo_callback = torch_tracing.is_under_fx, torch_tracing.dynamo_callback


def _keep_from_dynamo(function: Callable[..., Any]) -> None:
    """Dynamo then starts at the graph's own code, as it does for any other GraphModule."""
    torch_tracing.never_compile_alone(function, with_callees=False)


def _hooks_of(modules: Iterable[nn.Module]) -> list[dict[int, Any]]:
    return [getattr(x, name) for x in modules for name in torch_tracing.MODULE_HOOKS]


def _chosen_at_first_call(parts: Any, name: str, module: Submodule) -> Callable[..., Any]:
    def first_call(*inputs: Any, **options: Any) -> Any:
        setattr(parts, name, function := module.function_for(inputs))
        return function(*inputs, **options)

    return first_call


class _Parts:
    """Holds the tensors and submodules that a graph reads, by names without dots."""

    def __init__(self, module: nn.Module, names: dict[str, str]) -> None:
        """`names` has the new name for each path."""
        self.are_current = watch_paths(module, [*names, *_OF_A_CALL, *torch_tracing.MODULE_HOOKS])
        held = {name: operator.attrgetter(path)(module) for path, name in names.items()}
        self._as_they_are = types.SimpleNamespace(**held)
        self.tensors = tuple([x for x in held.values() if isinstance(x, Tensor)])
        self.hooks = _hooks_of(x for x in held.values() if isinstance(x, nn.Module))
        self.hooks += [getattr(nn.modules.module, name) for name in torch_tracing.GLOBAL_HOOKS]
        self.own_hooks = _hooks_of([module])
        self.exports_hooks = [
            {key: x for key, x in hooks.items() if torch_private.is_exports(x)}
            for hooks in self.own_hooks
        ]
        self._by_kind: dict[Any, Any] = {}
        self.threads = _thread_count()  # what was packed for another number must be freed
        # What `for_call` gave for each geometry of the inputs and `tensors` that export has passed.
        self.checked: dict[bytes | None, Any] = {}

    def for_call(self, inputs: tuple[Any, ...]) -> Any:
        """The kind of a call decides each value's dtype and device, and if it needs a gradient."""
        given = inputs + self.tensors
        if any(self.hooks) or not _C.are_plain(given):
            return self._as_they_are
        needs = [getattr(x, "requires_grad", None) for x in inputs]
        kind = _C.key_of((*given, None)), *needs, *map(_REQUIRES_GRAD, self.tensors)
        if (parts := self._by_kind.get(kind)) is None:
            parts = copy.copy(self._as_they_are)
            for name, x in vars(self._as_they_are).items():
                if isinstance(x, Submodule):
                    setattr(parts, name, _chosen_at_first_call(parts, name, x))
            if len(self._by_kind) >= _MAX_KINDS:
                self._by_kind = {}
            self._by_kind[kind] = parts
        return parts


def _body_of(source: fx.Graph) -> tuple[Callable[..., Any], dict[str, str]]:
    """Gives a function of some parts and the graph's inputs, and the part's name for each path."""
    graph = fx.Graph()
    parts = graph.placeholder("parts")
    inputs: dict[fx.Node, fx.Node] = {}
    for i, node in enumerate(source.find_nodes(op="placeholder")):
        inputs[node] = graph.placeholder(f"x{i}")
        inputs[node].meta["val"] = value_of(node)
    graph.output(graph.graph_copy(source, inputs))
    names: dict[str, str] = {}
    for node in [x for x in graph.nodes if x.op in ("get_attr", "call_module")]:
        if torch_private.checks_inputs(node):
            graph.erase_node(node)
            continue
        name = names.setdefault(node.target, f"part_{len(names)}")
        if node.op == "get_attr":
            node.op, node.target, node.args = "call_function", getattr, (parts, name)
        else:
            node.op, node.target, node.args = "call_method", name, (parts, *node.args)
    call_ops_directly(graph)
    return GraphModule(nn.Module(), graph).forward, names


def _packer_of(graph: fx.Graph) -> Callable[[Any], Any]:
    """Gives what makes the module's result of the graph's outputs."""
    marker: Any = object()
    markers = fx.node.map_arg(graph.output_node().args[0], lambda _: marker)
    is_one_tensor = markers is not marker and graph.process_outputs(markers) is marker
    return operator.itemgetter(0) if is_one_tensor else graph.process_outputs


class _Direct:
    """Runs a module's graph as it was when this was made."""

    def __init__(self, module: GraphModule, own_forward: object) -> None:
        """`own_forward` is the module's attribute that calls this one's `forward`."""
        self._module, self.replaced = module, type(module).forward
        self._body, self._names = _body_of(module.graph)
        self._parts = _Parts(module, self._names)
        self.forward = self._checking_forward()
        if torch_private.takes_flat_inputs(module):
            kind: Any = type(module)  # each GraphModule has its own, and `recompile` resets this
            kind.__call__ = self._call_for(kind.__call__, own_forward)

    def _checking_forward(self) -> Callable[..., Any]:
        """Gives a function that flattens and checks the inputs as the graph's code does."""
        source = self._module.graph
        graph = torch_private.graph_with_signature_of(source)
        inputs = tuple(map(graph.node_copy, source.find_nodes(op="placeholder")))
        if any(map(torch_private.checks_inputs, source.nodes)):
            graph.call_function(self._check, inputs)
        graph.output(graph.call_function(self._run, inputs))
        return GraphModule(nn.Module(), graph).forward

    def _check(self, *inputs: Any) -> None:
        getattr(self._module, torch_private.INPUT_CHECK)(*inputs)

    def _run(self, *inputs: Any) -> Any:
        return self._body(self._current_parts().for_call(inputs), *inputs)

    def _current_parts(self) -> _Parts:
        if not self._parts.are_current() or self._parts.threads != _thread_count():
            self._parts = _Parts(self._module, self._names)
        return self._parts

    def _call_for(self, stock: Callable[..., Any], own_forward: object) -> Callable[..., Any]:
        """Gives a `__call__` that leaves to `stock` each call whose geometry is new."""
        module, body, pack = self._module, self._body, _packer_of(self._module.graph)

        def call(given: GraphModule, /, *args: Any, **kwargs: Any) -> Any:
            if kwargs or given is not module or _dynamo_callback() is not None or _is_under_fx():
                return stock(given, *args, **kwargs)
            parts = self._current_parts()
            geometry = _geometry_of(args + parts.tensors)  # None under any mode, as in export
            if geometry is None or parts.own_hooks != parts.exports_hooks or any(parts.hooks):
                return stock(given, *args)
            if (found := parts.checked.get(geometry)) is not None:
                return pack(body(found, *args))
            found, result = parts.for_call(args), stock(given, *args)
            is_stock = module.forward is own_forward and not getattr(module, torch_tracing.OWN_CALL)
            if is_stock and all(isinstance(x, Tensor) for x in args):
                if len(parts.checked) >= MAX_GEOMETRIES:
                    parts.checked.clear()
                parts.checked[geometry] = found
            return result

        _keep_from_dynamo(call)
        return call


def _give_forward(module: GraphModule) -> None:
    direct: _Direct | None = None

    @functools.wraps(type(module).forward)  # for its signature
    def forward(self: GraphModule, *args: Any, **kwargs: Any) -> Any:
        nonlocal direct
        is_traced = is_compiling() or _dynamo_callback() is not None or _is_under_fx()
        if is_traced or self is not module or not _C.are_plain(()):
            return type(self).forward(self, *args, **kwargs)
        if direct is None or direct.replaced is not type(self).forward:  # the graph has changed
            direct = _Direct(self, own)
        return direct.forward(*args, **kwargs)

    _keep_from_dynamo(forward)
    own = vars(module)["forward"] = types.MethodType(forward, module)


def call_directly(module: GraphModule) -> None:
    """Gives a module and its copies such calls. Tracers and modes see the graph's code."""
    _give_forward(module)
    torch_private.after_deepcopy(module, _give_forward)
