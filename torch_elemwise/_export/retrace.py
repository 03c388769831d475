"""Exports a graph module again, for the inputs that its graph records."""

from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.export import Dim, ExportedProgram

from torch_elemwise._runtime.torch_sizes import example_layout_of, example_number


class _Flattened(nn.Module):
    """Calls a graph module with one argument for each of its placeholders."""

    def __init__(self, module: fx.GraphModule) -> None:
        super().__init__()
        self.module = module

    def forward(self, *inputs: Any) -> Any:
        return fx.Interpreter(self.module).run(*inputs, enable_io_processing=False)


def _example(value: Any) -> Any:
    if isinstance(value, Tensor):
        shape, strides = example_layout_of(value)
        return torch.empty_strided(shape, strides, dtype=value.dtype, device=value.device)
    return example_number(value) if isinstance(value, torch.SymInt) else value


def _dynamic_sizes(value: Any) -> Any:
    if isinstance(value, Tensor):
        return {dim: Dim.AUTO for dim, size in enumerate(value.shape) if not isinstance(size, int)}
    return Dim.AUTO if isinstance(value, torch.SymInt) else None


def exported_again(module: fx.GraphModule) -> ExportedProgram | None:
    """Keeps dynamic sizes dynamic. Gives None for a graph that has no examples of its inputs."""
    placeholders = module.graph.find_nodes(op="placeholder")
    if not all("val" in node.meta for node in placeholders):
        return None
    values = [node.meta["val"] for node in placeholders]
    shapes = (tuple(map(_dynamic_sizes, values)),) if values else None
    examples = tuple(map(_example, values))
    return torch.export.export(_Flattened(module), examples, dynamic_shapes=shapes, strict=False)
