"""Gives te.optimize a module of its own to change, with an example for each node."""

import copy
import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.export import ExportedProgram
from torch.fx import GraphModule

from torch_elemwise._optimize.nodes import value_of
from torch_elemwise._runtime import torch_private, torch_sizes


def _copy_sharing_tensors(module: GraphModule) -> GraphModule:
    """Copies a module with its hooks and unread attributes, which `deepcopy` would drop."""
    plain = [x for part in module.modules() for x in vars(part).values() if isinstance(x, Tensor)]
    tensors = [*module.parameters(), *module.buffers(), *plain]
    twin = type(module).__new__(type(module))
    memo: dict[int, Any] = {id(x): x for x in tensors} | {id(module): twin}
    vars(twin).update(copy.deepcopy(vars(module), memo))
    twin.graph = twin.graph  # this makes it the graph's owner, and compiles it
    torch_private.run_deepcopy_hooks(twin)
    return twin


def _is_alike(a: Any, b: Any) -> bool:
    """Says whether one example can stand for another."""
    if isinstance(a, (list, tuple)) and isinstance(b, (list, tuple)):
        return len(a) == len(b) and all(map(_is_alike, a, b))
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        return type(a) is type(b)
    if (a.dtype, a.device, a.layout, a.dim()) != (b.dtype, b.device, b.layout, b.dim()):
        return False
    sizes = [(*x.shape, *(x.stride() if x.layout == torch.strided else ())) for x in (a, b)]
    return all(map(torch_sizes.known_equal, *sizes))


def _update_examples(module: GraphModule) -> None:
    """Makes the examples that are missing, as after `convert_pt2e`, or stale, as after `to`."""
    inputs = module.graph.find_nodes(op="placeholder")
    mode = torch_private.fake_mode_of([value_of(x) for x in inputs])
    if mode is None or any(x.users and "val" not in x.meta for x in inputs):
        raise TypeError("te.optimize takes only a GraphModule that comes from torch.export.export")
    interpreter, changed = fx.Interpreter(module), set[fx.Node]()
    for node in module.graph.nodes:
        if node.op == "get_attr":
            value = operator.attrgetter(str(node.target))(module)
            if not isinstance(value, Tensor):
                interpreter.env[node] = value
                continue
            value = mode.from_tensor(value, static_shapes=True)
        elif node.op.startswith("call") and not _gives_nothing(node):
            if "val" in node.meta and changed.isdisjoint(node.all_input_nodes):
                value = value_of(node)
            else:
                with torch_private.computing_examples(mode), torch.no_grad():
                    value = interpreter.run_node(node)
        else:
            value = value_of(node)
        if not _is_alike(value, value_of(node)):
            changed.add(node)
            node.meta["val"] = value
        interpreter.env[node] = value_of(node)


def _gives_nothing(node: fx.Node) -> bool:
    return not node.users and value_of(node) is None


def own_module(exported: ExportedProgram | GraphModule) -> GraphModule:
    """Gives a module that computes the same, and shares only its tensors with the argument."""
    if isinstance(exported, ExportedProgram):
        return exported.module()
    if not isinstance(exported, GraphModule):
        raise TypeError(
            "te.optimize takes a GraphModule or the result of torch.export.export, not "
            f"{type(exported).__name__}"
        )
    module = _copy_sharing_tensors(exported)
    _update_examples(module)
    return module
