"""Keeps images channels-last from one packed convolution to the next.

A node that may depend on its operand's strides, as a view does, gets the original ones back. Those
are known only for inputs that are laid out as the example was. For any other, each layer gives its
result the strides that the original would, and there is nothing to restore.
"""

import itertools
import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx
from torch.compiler import is_dynamo_compiling
from torch.fx import Node

from torch_elemwise._optimize.freezing.layers import Layer, in_format
from torch_elemwise._optimize.freezing.substitutes import first_step
from torch_elemwise._optimize.memory import Writes
from torch_elemwise._optimize.nodes import CASTS, call_submodule, op_name, value_of
from torch_elemwise._optimize.region import MAX_GEOMETRIES, Submodule
from torch_elemwise._optimize.translate import is_pointwise
from torch_elemwise._runtime import torch_sizes
from torch_elemwise._runtime.extension import _C

_LAST, _FIRST = torch.channels_last, torch.contiguous_format
_TAKE_ANY_LAYOUT = {
    f"aten::{name}"
    for name in (
        "max_pool2d",
        "avg_pool2d",
        "adaptive_avg_pool2d",
        "mean",
        "cat",
        "batch_norm",
        "upsample_nearest2d",
        "upsample_bilinear2d",
        "pad",
    )
}


class _Layout(NamedTuple):
    """What decides the strides of the tensors that are computed from one."""

    order: list[int]  # of the dimensions that have a step, from the innermost
    memory_format: torch.memory_format
    is_dense: bool

    @staticmethod
    def of(x: Tensor) -> "_Layout":
        sizes, strides = torch_sizes.example_layout_of(x)
        order = sorted((i for i, n in enumerate(sizes) if n > 1), key=strides.__getitem__)
        packed = itertools.accumulate([sizes[i] for i in order], operator.mul, initial=1)
        is_dense = all(strides[i] == step for i, step in zip(order, packed, strict=False))
        return _Layout([i for i in order if strides[i]], torch_sizes.suggested_format(x), is_dense)


class LayoutCheck(Submodule):
    """Tells whether a call's inputs are plain tensors that are laid out as the examples were."""

    def __init__(self, examples: Sequence[Tensor], may_have_gaps: Sequence[bool]) -> None:
        super().__init__()
        self._expected = [*zip(map(_Layout.of, examples), may_have_gaps, strict=True)]
        self._answers: dict[bytes, bool] = {}

    def _matches(self, inputs: Sequence[Tensor]) -> bool:
        for x, (example, may_have_gaps) in zip(inputs, self._expected, strict=True):
            layout = _Layout.of(x)
            if (
                (x.requires_grad and torch.is_grad_enabled())
                or torch.is_autocast_enabled("cpu")
                or layout.memory_format != example.memory_format
                or layout.order != [i for i in example.order if i < x.dim() and x.shape[i] > 1]
                or not (may_have_gaps or layout.is_dense == example.is_dense)
            ):
                return False
        return True

    def forward(self, *inputs: Tensor) -> bool:
        if is_dynamo_compiling() or (geometry := _C.plain_geometry_of(inputs)) is None:
            return False
        if (answer := self._answers.get(geometry)) is None:
            if len(self._answers) >= MAX_GEOMETRIES:
                self._answers.clear()
            answer = self._answers[geometry] = self._matches(inputs)
        return answer


class RestoreLayout(Submodule):
    """Gives a tensor the memory format that it had in the example."""

    def __init__(self, memory_format: torch.memory_format) -> None:
        super().__init__()
        self.memory_format = memory_format

    def forward(self, x: Tensor, any_layout: bool) -> Tensor:
        return in_format(x, self.memory_format) if any_layout else x


def _format_of(node: Node) -> torch.memory_format | None:
    x = value_of(node)
    if not isinstance(x, Tensor):
        return None
    if x.dim() == 4 and x.is_contiguous(memory_format=_LAST):
        return torch_sizes.suggested_format(x) if x.is_contiguous() else _LAST
    return _FIRST if x.is_contiguous() else None


def has_usual_layout(node: Node) -> bool:
    return _format_of(node) is not None


def _is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def _takes_any_layout(node: Node, writes: Writes) -> bool:
    if not has_usual_layout(node) or any(map(writes.reach, (node, *node.all_input_nodes))):
        return False
    return not _is_random(node) and (is_pointwise(node) or op_name(node) in _TAKE_ANY_LAYOUT)


def _is_last_in_name_only(node: Node) -> bool:
    """Whether it is a contiguous image with channels-last strides in its dimensions of size 1."""
    return _format_of(node) == _LAST and value_of(node).is_contiguous()


def _real_result(node: Any) -> Tensor:
    """Runs a node's op on ones that have the sizes and strides of its operands' examples."""

    def ones_for(operand: Node) -> Tensor:
        x = value_of(operand)
        shape, strides = torch_sizes.example_layout_of(x)
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).fill_(1)

    args, kwargs = fx.node.map_arg((node.args, node.kwargs), ones_for)
    return node.target(*args, **kwargs)


def correct_examples(graph: fx.Graph) -> None:
    """Gives the examples the memory formats that the graph's values have when it runs.

    They may differ for an image of one channel or one pixel, which is in both formats. Its strides
    still decide the format of what a convolution or an interpolation makes of it.
    """
    changed = set[Node]()
    for node in (x for x in graph.nodes if has_usual_layout(x) and not _is_random(x)):
        name, operands, before = op_name(node), node.all_input_nodes, _format_of(node)
        is_plain = is_pointwise(node) or name == "aten::batch_norm"
        follows = is_plain or name in _TAKE_ANY_LAYOUT or name == "aten::conv2d"
        if follows and not changed.isdisjoint(operands):
            node.meta["val"] = _example_from_operands(node)
        example = value_of(node)
        is_in_both = example.is_contiguous() and example.is_contiguous(memory_format=_LAST)
        if (
            is_plain
            and is_in_both
            and any(map(_is_last_in_name_only, operands))
            and all(isinstance(value_of(x), Tensor) for x in operands)
        ):
            node.meta["val"] = in_format(example, torch_sizes.suggested_format(_real_result(node)))
        if _format_of(node) != before:
            changed.add(node)


def _example_from_operands(node: Any) -> Tensor:
    args, kwargs = fx.node.map_arg((node.args, node.kwargs), value_of)
    return node.target(*args, **kwargs)


def _check_of_inputs(graph: fx.Graph, reads: set[Node], layers: Mapping[Node, Layer]) -> Node:
    """A call of `LayoutCheck` on the inputs from which these nodes are computed."""
    for node in reversed(graph.nodes):
        if node in reads:
            reads.update(node.all_input_nodes)
    placeholders = graph.find_nodes(op="placeholder")
    inputs = [x for x in placeholders if x in reads and isinstance(value_of(x), Tensor)]
    # Gaps between elements decide whether a reshape copies, but these nodes close them.
    may_have_gaps = [
        all(
            user in layers or (is_pointwise(user) and op_name(user) not in CASTS)
            for user in x.users
            if isinstance(value_of(user), (Tensor, list, tuple))
        )
        for x in inputs
    ]
    check = LayoutCheck([value_of(x) for x in inputs], may_have_gaps)
    return call_submodule(first_step(graph), "layout_check", check, inputs, None)


def _allow_views_of_any_image(graph: fx.Graph, after: set[Node], writes: Writes) -> None:
    """Lets a model that flattens its images with `view` take a channels-last input too."""
    for node in (x for x in graph.nodes if not after.isdisjoint(x.all_input_nodes)):
        after.add(node)
        is_view = node.target is torch.ops.aten.view.default and not writes.reach(node)
        if is_view and value_of(node.args[0]).dim() == 4:
            node.target = torch.ops.aten.reshape.default


def follow_layouts(graph: fx.Graph, layers: Mapping[Node, Layer], writes: Writes) -> None:
    """Nothing writes to the results of the layers, so a copy is as good as one."""
    formats: dict[Node, torch.memory_format] = {}  # the original ones, of nodes that may differ now
    restored: dict[Node, Node] = {}
    for node in list(graph.nodes):
        turned, original = [x for x in node.all_input_nodes if x in formats], value_of(node)
        if node in layers:
            if layers[node].window is not None:
                formats[node] = _format_of(node) or _FIRST
                node.meta["val"] = original.contiguous(memory_format=_LAST)
            continue
        # What reads a returned value must be linked to it in autograd, and so is not fused with it.
        if turned and _takes_any_layout(node, writes) and not any(map(writes.is_returned, turned)):
            formats[node] = _format_of(node) or _FIRST
            node.meta["val"] = _example_from_operands(node)
            continue
        for x in turned:
            if x not in restored:
                example = value_of(x).contiguous(memory_format=formats[x])
                restore = RestoreLayout(formats[x])
                restored[x] = call_submodule(node, f"restored_{x.name}", restore, [x], example)
            node.replace_input_with(x, restored[x])
    _allow_views_of_any_image(graph, set(restored.values()), writes)
    if formats:
        check = _check_of_inputs(graph, set(formats), layers)
        for node in (*restored.values(), *(x for x in formats if x in layers)):
            node.update_kwarg("any_layout", check)
