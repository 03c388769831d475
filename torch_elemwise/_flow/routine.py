"""Runs a flow: in passes where the tensors are plain, and otherwise through PyTorch's views."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._flow import composite, gradient
from torch_elemwise._flow.nodes import Node, in_order
from torch_elemwise._flow.passes import Buffer, described, plan_passes
from torch_elemwise._ops.fake import Layout, View, dense_layout
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C

# The gradients that reach a backward pass may have other strides at each call.
_MOST_GEOMETRIES = 16
_plain_geometry_of, _run_passes = _C.plain_geometry_of, _C.run_passes


class _Ready(NamedTuple):
    passes: Any
    parts: Sequence["_Part"]
    text: str
    positions: tuple[Tensor, ...]  # further inputs, which are made once


class Routine:
    """Its inputs always have the same shapes and dtypes. One that writes needs no gradient."""

    def __init__(
        self, results: Sequence[tuple[Node, Layout]], writes: Mapping[int, Node] | None = None
    ) -> None:
        self.results, self._writes = results, writes or {}
        self._count = len(results)
        self._ready: dict[bytes, _Ready] = {}

    def __call__(self, inputs: tuple[Any, ...], geometry: bytes | None) -> Sequence[Tensor]:
        """`geometry` is what plain_geometry_of gives for the inputs."""
        if geometry is None:
            return composite.compute(inputs, self.results)
        passes, parts, _, positions = self._ready.get(geometry) or self._prepare(inputs, geometry)
        results = _run_passes(passes, inputs + positions, self._count)
        if not parts:
            return results
        recorded = list(results)
        for part in parts:
            found = _apply((part, inputs, results), *[inputs[i] for i in part.linked])
            for i, result in zip(part.outputs, found, strict=True):
                recorded[i] = result
        return recorded

    def texts(self) -> list[str]:
        return [ready.text for ready in self._ready.values()]

    def _prepare(self, inputs: Sequence[Any], geometry: bytes) -> _Ready:
        results = [(node, layout.strides) for node, layout in self.results]
        behind = in_order([*[node for node, _ in results], *self._writes.values()], Node.needed)
        counters = [x for x in behind if x.op == "positions"]
        positions = tuple(
            [torch.arange(x.shape[0], dtype=x.dtype, device=x.device) for x in counters]
        )
        given = [
            Buffer(tuple(x.shape), x.stride(), x.dtype, x.device) if isinstance(x, Tensor) else None
            for x in (*inputs, *positions)
        ]
        places = {node: i for i, node in enumerate(counters, len(inputs))}
        buffers, passes = plan_passes(given, results, self._writes, places)
        wanted = [i for i, x in enumerate(inputs) if isinstance(x, Tensor) and x.requires_grad]
        outputs = [node for node, _ in self.results]
        found = gradient.parts_of(outputs, wanted) if torch.is_grad_enabled() else []
        parts = [_Part(outputs, *part, given[: len(inputs)]) for part in found]
        if len(self._ready) >= _MOST_GEOMETRIES:
            self._ready = {}
        made = _C.make_passes(buffers, passes, list(self._writes))
        ready = self._ready[geometry] = _Ready(made, parts, described(passes), positions)
        return ready


class _Part:
    """The outputs that share a node of autograd's graph, with their backward pass."""

    def __init__(
        self, all_outputs: Sequence[Node], outputs: list[int], linked: list[int], inputs: Any
    ) -> None:
        self.outputs, self.linked = outputs, linked
        self._nodes = [all_outputs[i] for i in outputs]
        self._inputs: Sequence[Buffer] = inputs
        self._routines: dict[tuple[bool, ...], Routine] = {}
        results = self.backward((True,) * len(outputs)).results
        leaves = in_order([node for node, _ in results])
        self.saved = sorted(
            {x.detail for x in leaves if x.op == "input" and x.detail < len(inputs)}
        )

    def backward(self, are_given: tuple[bool, ...]) -> Routine:
        """It takes the inputs, with any number for one that is not saved, and then the seeds."""
        if are_given not in self._routines:
            outputs = [x for x, is_given in zip(self._nodes, are_given, strict=True) if is_given]
            seeds = [
                (x, Node("input", [], position, x.shape, x.dtype, x.device))
                for position, x in enumerate(outputs, len(self._inputs))
            ]
            found = gradient.gradients(seeds, self.linked)
            models = [self._inputs[i] for i in self.linked]
            layouts = [dense_layout(View(x.device, x.shape, x.strides), x.dtype) for x in models]
            results = list(zip([found[i] for i in self.linked], layouts, strict=True))
            self._routines[are_given] = Routine(results)
        return self._routines[are_given]


class Passes(torch_private.SingleLevelFunction):
    """Its arguments are (a part, the inputs, the results), and then the part's linked inputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[_Part, Sequence[Any], Sequence[Tensor]], *_: Tensor) -> Any:
        part, inputs, results = call
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*[inputs[i] for i in part.saved])
        ctx.call = part, [0 if isinstance(x, Tensor) else x for x in inputs]
        return tuple([results[i] for i in part.outputs])

    @staticmethod
    def backward(ctx: Any, *seeds: Tensor | None) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot follow this
            return torch.compiler.disable(Passes.backward)(ctx, *seeds)
        part, numbers = ctx.call
        given = [x for x in seeds if x is not None]
        if not given:
            return (None,) * (1 + len(part.linked))
        inputs = numbers + given
        for i, tensor in zip(part.saved, ctx.saved_tensors, strict=True):
            inputs[i] = tensor
        routine, inputs = part.backward(tuple([x is not None for x in seeds])), tuple(inputs)
        return None, *routine(inputs, _plain_geometry_of(inputs))


_apply = Passes.apply
