"""The graphs that quantized models had before te.optimize.

ONNX runtimes choose their int8 kernels by the Q/DQ nodes around each op, which fusion takes away.
"""

import contextlib
import copy
import weakref
from collections.abc import Iterator
from typing import Any

from torch import fx, nn

_graphs = weakref.WeakKeyDictionary[nn.Module, fx.Graph]()


def remember_graph(module: fx.GraphModule) -> None:
    """The module must keep every attribute that the graph reads."""
    _graphs[module] = copy.deepcopy(module.graph)


def inherit_graph(module: fx.GraphModule, source: object) -> bool:
    """Gives a copy of a module the graph that is remembered for it, and says if there is one."""
    is_known = isinstance(source, nn.Module) and source in _graphs
    if is_known:
        _graphs[module] = _graphs[source]  # type: ignore[index]
    return is_known


def _original(module: nn.Module) -> nn.Module:
    return fx.GraphModule(module, copy.deepcopy(_graphs[module]))


@contextlib.contextmanager
def with_original_graphs(model: Any) -> Iterator[Any]:
    """Gives the model to export. Its submodules are put back afterwards."""
    if not isinstance(model, nn.Module) or model in _graphs:
        yield _original(model) if isinstance(model, nn.Module) else model
        return
    optimized = {name: x for name, x in model.named_modules(remove_duplicate=False) if x in _graphs}
    try:
        for name, module in optimized.items():
            model.set_submodule(name, _original(module))
        yield model
    finally:
        for name, module in optimized.items():
            model.set_submodule(name, module)
