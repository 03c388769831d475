"""Finds runs of neighbouring nodes in which views, cat or writes stand between pointwise ops.

A run is replaced where it stands, so nothing moves past another node. Its views are made again for
the nodes after it, so aliases stay aliases.
"""

import operator
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from torch_elemwise._ir.layouts import dense_layout
from torch_elemwise._ir.table import DTYPES
from torch_elemwise._optimize.memory import IS_BUFFER, Writes, is_buffer, mutates, owns_its_operand
from torch_elemwise._optimize.nodes import (
    bytes_of,
    is_idle_cast,
    named_arguments,
    op_name,
    value_of,
)
from torch_elemwise._optimize.region import Region
from torch_elemwise._optimize.report import Report
from torch_elemwise._optimize.subgraph import Subgraph, is_a_part, shaped_name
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
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings import norms, reductions
from torch_elemwise._spellings.calls import ALIASING
from torch_elemwise._spellings.tensors import input_value
from torch_elemwise._spellings.views import RESHAPES

_SHORTEST_ROW = 32
# PyTorch's own backward kernels for these are faster than our derived ones.
_FASTER_BACKWARD = ("layer_norm", "softmax")


def reduces(node: Node) -> bool:
    return shaped_name(node) in reductions.SPELLINGS or shaped_name(node) in norms.SPELLINGS


def why_not_fast(node: Node) -> str | None:
    """None for a reduction of the kind that has been measured to be faster than PyTorch's."""
    named, x = named_arguments(node), value_of(node.args[0])
    if not (_is_static(x) and x.is_cpu and x.is_floating_point()):
        return "only floats of static shapes on the CPU are reduced"
    if shaped_name(node) == "batch_norm":
        return "it is in training" if mutates(node) else None
    dims = named.get("dim", -1 if "normalized_shape" in named else None)
    dims = {dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims or ())}
    is_last = bool(dims) and dims == set(range(x.dim() - len(dims), x.dim()))
    is_long = is_last and x.stride(-1) == 1 and x.shape[-1] >= _SHORTEST_ROW
    return None if is_long else f"it does not reduce last dimensions of {_SHORTEST_ROW} or more"


def moves_elements(node: Node) -> bool:
    """Whether it is a view, a cat or one of their kin."""
    return bool(shaped_name(node)) or is_a_part(node)


def _is_alias(node: Node) -> bool:
    """Whether its result may be, or be a view of, its first operand."""
    name = shaped_name(node)
    is_view = name == "detach" or name in ALIASING
    is_view |= is_a_part(node) and not reduces(node.args[0])  # type: ignore[arg-type]
    return is_view or mutates(node) or is_idle_cast(node)


def _is_static(value: Any) -> bool:
    if isinstance(value, (list, tuple)):
        return all(map(_is_static, value))
    is_known = isinstance(value, Tensor) and value.dtype in DTYPES
    return is_known and all(isinstance(size, int) for size in (*value.shape, *value.stride()))


def _translation(node: Node, is_final: bool) -> Translation | None:
    """None for a view, a cat, or a program, whose results have one each.

    Raises Skip for a node that cannot be in a run."""
    # Each new shape would be planned anew, which takes longer than it saves.
    if not all(_is_static(value_of(x)) for x in (node, *node.all_input_nodes)):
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
    return translate(node, is_final)


class _Run:
    def __init__(self) -> None:
        self.nodes: dict[Node, Translation | None] = {}
        self.inputs: dict[Node, None] = {}

    def add(self, node: Node, translation: Translation | None) -> None:
        self.inputs.update(dict.fromkeys(x for x in node.all_input_nodes if x not in self.nodes))
        self.nodes[node] = translation

    def memory_of(self, node: Any) -> Node:
        while node in self.nodes and _is_alias(node) and isinstance(node.args[0], Node):
            node = node.args[0]
        return node

    def hides(self, write: Any) -> bool:
        """Whether it writes to a tensor that the run has made and that nothing else reads."""
        target = write.args[0]
        while target in self.nodes and len(target.users) == 1:
            if not _is_alias(target):
                return True
            if shaped_name(target) not in ("view", "reshape"):
                break
            target = target.args[0]
        return False

    def is_read_later(self, node: Node) -> bool:
        return not node.users.keys() <= self.nodes.keys()

    def work(self) -> list[Node]:
        """The nodes that make a pass over memory."""
        return [x for x, own in self.nodes.items() if own or not (_is_alias(x) or is_program(x))]

    def gains(self) -> bool:
        """Whether it saves a pass that fusing only its pointwise nodes would not."""
        work = self.work()
        if len(work) < 2 or not any(self.nodes.values()):
            return False
        for node in work:
            own = self.nodes[node]
            reads = own.inputs if own else node.all_input_nodes
            sources = [x for x in reads if self.memory_of(x) in self.nodes]
            crosses = any(map(moves_elements, sources)) or (not own and bool(sources))
            if crosses or (mutates(node) and not owns_its_operand(node, self.nodes)):
                return True
        return False

    def as_module(self, results: Sequence[Node]) -> tuple[GraphModule, dict[Node, Node]]:
        """Also gives the module's copy of each node."""
        graph, copies = fx.Graph(), dict[Node, Node]()
        for node in self.inputs:
            copies[node] = graph.placeholder(f"x{len(copies)}")
            copies[node].meta |= {"val": value_of(node), IS_BUFFER: is_buffer(node)}
        for node in self.nodes:
            copies[node] = graph.node_copy(node, copies.__getitem__)
        graph.output(tuple([copies[x] for x in results]))
        return GraphModule(torch.nn.Module(), graph), copies


def _runs(nodes: Sequence[Node], returned: Container[Node], is_final: bool) -> Iterator[_Run]:
    run = _Run()
    for node in (x for x in nodes if x.op not in ("placeholder", "get_attr")):
        is_check = node.target is torch_private.check_metadata and node.args[0] not in run.nodes
        if is_check or (op_name(node).startswith("aten::") and not node.all_input_nodes):
            continue  # it may stay where it is, before the run's call
        try:
            translation = _translation(node, is_final)
        except Skip:
            yield run
            run = _Run()
            continue
        own = [x for x in node.all_input_nodes if x in run.nodes]
        is_long = len(run.inputs) >= _C.max_inputs and not own
        # What reads a returned value must be linked to it in autograd.
        if is_long or len(run.nodes) >= _C.max_ops or any(x in returned for x in own):
            yield run
            run = _Run()
        run.add(node, translation)
    yield run


def _replace(module: GraphModule, run: _Run, results: Sequence[Node], region: Region) -> None:
    graph, last = module.graph, next(reversed(run.nodes))
    name = f"region_{last.name}"
    module.add_submodule(name, region)
    with graph.inserting_before(last):
        call = graph.call_module(name, tuple(run.inputs))
        call.meta["val"] = [value_of(x) for x in results]
        moved = {x: graph.call_function(operator.getitem, (call, i)) for i, x in enumerate(results)}
        for old, new in moved.items():
            new.meta["val"] = value_of(old)

        def again(node: Any) -> Node:
            if node in run.nodes and node not in moved:
                moved[node] = again(node.args[0]) if mutates(node) else graph.node_copy(node, again)
            return moved.get(node, node)

        for node in [x for x in run.nodes if run.is_read_later(x)]:
            node.replace_all_uses_with(again(node), lambda user: user not in run.nodes)
    for node in reversed(run.nodes):
        graph.erase_node(node)


def replace_runs(
    module: GraphModule,
    report: Report,
    is_final: bool,
    returned: Container[Node],
    rewrite: Callable[[GraphModule, Sequence[Node]], None],
) -> None:
    """`rewrite` fuses the pointwise nodes of a module, given those that are written later."""
    nodes = list(module.graph.nodes)
    writes, chosen = Writes(nodes, ()), []
    for run in (x for x in _runs(nodes, returned, is_final) if x.gains()):
        last = next(reversed(run.nodes))
        has_writes = any(map(mutates, run.nodes))
        results = _results_of(run)
        if results is not None and (subgraph := _checked_subgraph(run, results)):
            # Our backward pass computes from the inputs again, where PyTorch's may not read them.
            later = [x for x in (*run.inputs, *run.nodes) if writes.come_after(last, x)]
            meets_a_write = has_writes or any(x in run.inputs for x in later)
            trains_slowly = any(shaped_name(x).endswith(_FASTER_BACKWARD) for x in run.nodes)
            chosen.append((run, results, subgraph, later, not (meets_a_write or trains_slowly)))
    # From the last, so that the inputs of each are still in the graph.
    for run, results, subgraph, later, allows_gradients in reversed(chosen):
        apart, copies = run.as_module(results)
        rewrite(apart, [copies[x] for x in later])
        report.groups += 1
        report.replaced += sum(is_pointwise(x) or reduces(x) for x in run.nodes)
        before = sum(bytes_of(x) for node in run.work() for x in {node, *node.all_input_nodes})
        report.bytes_saved += max(before - sum(map(bytes_of, (*run.inputs, *results))), 0)
        dtypes = [value_of(x).dtype for x in run.inputs]
        _replace(module, run, results, Region(subgraph, apart, dtypes, allows_gradients))


def _checked_subgraph(run: _Run, results: Sequence[Node]) -> Subgraph | None:
    """Gives None unless the run has the examples' dtypes and strides, on which later views rely."""
    examples = list(map(value_of, run.inputs))
    if not all(isinstance(x, Tensor) for x in (*examples, *map(value_of, results))):
        return None
    subgraph = Subgraph(list(run.inputs), run.nodes, results)
    try:
        with torch.no_grad():
            values = subgraph.build([input_value(i, x) for i, x in enumerate(examples)])
    except RuntimeError:
        return None
    for value, example in zip(values, map(value_of, results), strict=True):
        layout = dense_layout(value.view, value.dtype)
        if (layout.shape, layout.dtype) != (
            example.shape,
            example.dtype,
        ) or not layout.has_strides_of(example):
            return None
    return subgraph


def _results_of(run: _Run) -> list[Node] | None:
    """The new tensors that later nodes read, or None if a view of one cannot be made again."""
    results: dict[Node, None] = {}
    pending = [x for x in run.nodes if run.is_read_later(x)]
    has_writes = any(mutates(x) and not run.hides(x) for x in run.nodes)
    for node in pending:
        if not _is_alias(node) or (mutates(node) and run.hides(node)):
            results[node] = None
        elif has_writes and (shaped_name(node) in RESHAPES or is_idle_cast(node)):
            return None  # for other strides or dtypes it is a copy, of the values at its own time
        else:
            sources = node.all_input_nodes[:1] if mutates(node) else node.all_input_nodes
            pending += [x for x in sources if x in run.nodes]
    return list(results)
