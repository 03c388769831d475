"""What goes into torch-tensorrt's entry points, and what they left unconverted."""

import operator
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import torch
import torch_tensorrt
from torch import fx
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind
from torch_tensorrt.dynamo.partitioning.common import get_input

from torch_elemwise._export.tensorrt.rules import Rules
from torch_elemwise._runtime.torch_private import map_leaves, name_if_ours


def leaves(arguments: Any) -> list[Any]:
    found: list[Any] = []
    map_leaves(found.append, arguments)
    return found


def _as_input_spec(leaf: Any) -> Any:
    return torch_tensorrt.Input.from_tensor(leaf) if isinstance(leaf, torch.Tensor) else leaf


def exported_program(
    model: torch.nn.Module | ExportedProgram,
    args: Sequence[Any],
    dynamic_shapes: Any,
    settings: Mapping[str, Any],
) -> ExportedProgram:
    if not isinstance(args, (tuple, list)):
        raise TypeError(f"args must be a tuple of the model's arguments, not {type(args).__name__}")
    kwargs = settings.get("kwarg_inputs")
    has_specs = any(isinstance(leaf, torch_tensorrt.Input) for leaf in leaves((args, kwargs)))
    if isinstance(model, ExportedProgram) or has_specs:
        if dynamic_shapes is not None:
            raise ValueError(
                "dynamic_shapes cannot go with an exported program or with torch_tensorrt.Input, "
                "which already say which sizes vary"
            )
        if isinstance(model, ExportedProgram):
            return model
        keywords = {**settings, "kwarg_inputs": map_leaves(_as_input_spec, kwargs)}
        return torch_tensorrt.dynamo.trace(model, args, **keywords)
    return torch.export.export(model, tuple(args), kwargs, dynamic_shapes=dynamic_shapes)


def with_ranges(exported: ExportedProgram, args: Sequence[Any], kwargs: Any) -> Any:
    """`args` and `kwargs`, with each example tensor replaced by its range of shapes.

    Given a tensor, torch-tensorrt would build a stand-alone engine for that one shape.
    """
    inputs = zip(exported.graph.nodes, exported.graph_signature.input_specs, strict=False)
    expected = [node for node, spec in inputs if spec.kind == InputKind.USER_INPUT]
    if (count := len(leaves((args, kwargs or {})))) != len(expected):
        raise ValueError(f"the exported program takes {len(expected)} inputs, but got {count}")
    nodes = iter(expected)

    def ranged(leaf: Any) -> Any:
        node = next(nodes)
        if not isinstance(leaf, torch.Tensor):
            return leaf
        spec = get_input(node.meta["val"].shape, leaf.dtype, name=node.name)
        # For a size with no bound, torch-tensorrt guesses one, which may be below the example's.
        if isinstance(spec.shape, dict) and any(
            map(operator.gt, spec.shape["opt_shape"], spec.shape["max_shape"])
        ):
            raise ValueError(
                f"an engine needs the greatest size of each dynamic dimension of {node.name}; "
                "export with torch.export.Dim(name, max=...)"
            )
        return spec

    names = exported.call_spec.in_spec.child(1).context
    return map_leaves(ranged, (tuple(args), {name: (kwargs or {})[name] for name in names}))


def _describe(node: fx.Node) -> str:
    op = name_if_ours(node.target)
    if op is None:
        return f"{node.name} ({getattr(node.target, '__name__', node.target)})"
    refusal = Rules().verdict(node).refusal
    return f"{node.name} (elemwise.{op}){f': {refusal}' if refusal else ''}"


def left_in_pytorch(compiled: fx.GraphModule) -> list[str]:
    """Engines are not graph modules, except in a dry run."""
    return [
        _describe(node)
        for path, module in compiled.named_modules()
        if isinstance(module, fx.GraphModule) and "_run_on_acc" not in path
        for node in module.graph.nodes
        if node.op == "call_function" and node.target is not operator.getitem
    ]


def indented(lines: Iterable[object]) -> str:
    return "".join(f"\n  {line}" for line in lines)
