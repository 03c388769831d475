"""Spells a region's nodes anew for each case of dtypes and autocast that its calls bring.

PyTorch runs the nodes on fake tensors first. So it is PyTorch that says what autocast does, and
a case in which our results would have other dtypes or strides gets no subgraph.
"""

import contextlib
import threading
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import Node

from torch_elemwise._ir.layouts import dense_layout
from torch_elemwise._ir.table import DTYPES
from torch_elemwise._optimize.memory import IS_BUFFER, is_buffer, mutates
from torch_elemwise._optimize.moves import moves_elements, reduces, why_not_fast
from torch_elemwise._optimize.nodes import is_idle_cast, op_name, value_of
from torch_elemwise._optimize.region import Case, case_of
from torch_elemwise._optimize.subgraph import Subgraph
from torch_elemwise._optimize.translate import (
    Skip,
    Translation,
    check_tensors,
    is_pointwise,
    is_program,
    is_result_of_a_program,
    translate,
    translate_copy,
)
from torch_elemwise._runtime import torch_private, torch_sizes
from torch_elemwise._spellings.tensors import input_value

Translations = Mapping[Node, Translation | None]

_fake_mode_lock = threading.RLock()  # the regions of a graph share its mode


def _has_example(value: Any) -> bool:
    """Says whether we take a value's type, and its sizes do not depend on data."""
    if isinstance(value, (list, tuple)):
        return all(map(_has_example, value))
    if isinstance(value, Tensor):
        return value.dtype in DTYPES and _has_example((*value.shape, *value.stride()))
    return torch_sizes.has_example(value)


def _example(node: Node) -> Any:
    """Gives a node's value at the example's sizes, so that reading it adds no guard."""
    value = value_of(node)
    if not isinstance(value, Tensor):
        return torch_sizes.example_number(value) if torch_sizes.has_example(value) else None
    if all(isinstance(x, int) for x in (*value.shape, *value.stride())):
        return value
    shape, strides = torch_sizes.example_layout_of(value)
    with torch_private.computing_examples(torch_private.fake_mode_of([value])):
        return value.new_empty_strided(shape, strides)


def translate_member(node: Node) -> Translation | None:
    """Gives a node's program, or None for a view, a cat, a reduction or a call of a program.

    Raises Skip for a node that cannot be in a region.
    """
    if not all(_has_example(value_of(x)) for x in (node, *node.all_input_nodes)):
        raise Skip
    if reduces(node) and why_not_fast(node):
        raise Skip
    if moves_elements(node) or is_idle_cast(node) or is_program(node):
        check_tensors(node)
        return None
    if op_name(node) in ("aten::copy", "aten::copy_"):
        return translate_copy(node)
    is_filled = op_name(node) in ("aten::zeros_like", "aten::ones_like", "aten::full_like")
    is_known = is_pointwise(node) or is_result_of_a_program(node) or is_filled
    if not is_known or op_name(node).startswith("quantized_decomposed"):
        raise Skip
    return translate(node, has_fixed_dtypes=True)


def copy_nodes(
    inputs: Sequence[Node], nodes: Translations, results: Sequence[Node]
) -> tuple[fx.Graph, dict[Node, Node]]:
    """Gives a graph of only these nodes, and its copy of each."""
    graph, copies = fx.Graph(), dict[Node, Node]()
    for node in inputs:
        copies[node] = graph.placeholder(f"x{len(copies)}")
        copies[node].meta |= {"val": value_of(node), IS_BUFFER: is_buffer(node)}
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    graph.output(tuple([copies[x] for x in results]))
    return graph, copies


@contextlib.contextmanager
def _autocast(is_on_for_cpu: bool, is_on_for_cuda: bool) -> Iterator[None]:
    """Switches autocast, also for fake CUDA tensors, which `torch.autocast` would refuse."""
    before = {x: torch.is_autocast_enabled(x) for x in ("cpu", "cuda")}
    torch.set_autocast_enabled("cpu", is_on_for_cpu)
    torch.set_autocast_enabled("cuda", is_on_for_cuda)
    try:
        yield
    finally:
        for device, is_on in before.items():
            torch.set_autocast_enabled(device, is_on)


def _converted(example: Any, kind: tuple[torch.dtype, bool] | None) -> Any:
    if isinstance(example, Tensor) != (kind is not None):
        raise Skip
    if kind is None:
        return example
    dtype, is_cuda = kind
    device = example.device if example.is_cuda == is_cuda else "cuda" if is_cuda else "cpu"
    return torch.empty_strided(example.shape, example.stride(), dtype=dtype, device=device)


class Variants:
    """Holds a copy of a region's nodes, and the subgraph for each case that has been seen."""

    def __init__(
        self, inputs: Sequence[Node], nodes: Translations, results: Sequence[Node]
    ) -> None:
        _, copies = copy_nodes(inputs, nodes, results)
        self._inputs, self._results = [copies[x] for x in inputs], [copies[x] for x in results]
        self._nodes = {
            copies[node]: own and own._replace(inputs=[copies[x] for x in own.inputs])
            for node, own in nodes.items()
        }
        self._examples = list(map(value_of, inputs))
        self._idle_casts = list(map(is_idle_cast, nodes))
        self._subgraphs: dict[Case, Subgraph | None] = {}
        self.has_writes = any(map(mutates, nodes))

    def first_case(self, is_final: bool) -> Case | None:
        """Gives a case with the examples' dtypes that has a subgraph, if there is one.

        A graph does not say whether it was exported under autocast, so both are tried.
        `is_final` is as for `rewrite`.
        """
        if is_final:
            with _autocast(False, False):
                case = case_of(self._examples)
                self._subgraphs[case] = self._checked(self._nodes)
            return case if self._subgraphs[case] else None
        for is_on in (False, True):
            with _autocast(is_on, is_on):
                if self.subgraph_for(case := case_of(self._examples)):
                    return case
        return None

    def subgraph_for(self, case: Case) -> Subgraph | None:
        """Gives the subgraph for the case of the call at hand, or None if it cannot be fused."""
        with _fake_mode_lock:
            if case not in self._subgraphs:
                try:
                    with torch_private.unobserved():
                        self._run_on_examples(case)
                        self._subgraphs[case] = self._checked(self._translations())
                except (Skip, AssertionError, IndexError, RuntimeError, TypeError, ValueError):
                    self._subgraphs[case] = None
            return self._subgraphs[case]

    def _run_on_examples(self, case: Case) -> None:
        mode = torch_private.fake_mode_of(self._examples)
        with torch_private.computing_examples(mode), torch.no_grad():
            for node, example, kind in zip(self._inputs, self._examples, case[-1], strict=True):
                node.meta["val"] = _converted(example, kind)
            for call in self._nodes:
                args, kwargs = fx.node.map_arg((call.args, call.kwargs), value_of)
                call.meta["val"] = call.target(*args, **kwargs)  # type: ignore[operator]

    def _translations(self) -> Translations:
        if self.has_writes and list(map(is_idle_cast, self._nodes)) != self._idle_casts:
            raise Skip  # a write would reach other tensors than the graph around it expects

        def is_ours(node: Node) -> bool:  # whose programs serve all dtypes
            return op_name(node).startswith("elemwise::") or is_result_of_a_program(node)

        return {x: own if is_ours(x) else translate_member(x) for x, own in self._nodes.items()}

    def _checked(self, nodes: Translations) -> Subgraph | None:
        """Gives the subgraph if its results have the examples' layouts, on which views rely."""
        subgraph = Subgraph(self._inputs, nodes, self._results)
        examples = list(map(_example, self._inputs))
        try:
            with torch.no_grad():
                values = subgraph.build([input_value(i, x) for i, x in enumerate(examples)])
        except RuntimeError:
            return None
        for value, example in zip(values, map(_example, self._results), strict=True):
            layout = dense_layout(value.view, value.dtype)
            is_alike = (layout.shape, layout.dtype) == (example.shape, example.dtype)
            if not (is_alike and layout.has_strides_of(example)):
                return None
        return subgraph
