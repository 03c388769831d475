"""The pass: replaces groups of pointwise nodes by our ops."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import fx
from torch.fx import GraphModule, Node

from torch_elemwise._optimize.accumulation import partial_sums
from torch_elemwise._optimize.autocast import MAY_BE_HALF, mark_possible_halves, may_read_a_half
from torch_elemwise._optimize.inline import inline_quantization
from torch_elemwise._optimize.memory import Writes, mutates, owns_its_operand, subgraphs_of
from torch_elemwise._optimize.moves import reduces, why_not_fast
from torch_elemwise._optimize.nodes import (
    has_same_shape,
    is_cheaper_to_repeat,
    is_idle_cast,
    is_quantization,
    named_arguments,
    op_name,
    value_of,
)
from torch_elemwise._optimize.outline import outline_regions
from torch_elemwise._optimize.partition import partition
from torch_elemwise._optimize.replace import Replacement, is_faster_alone
from torch_elemwise._optimize.report import Report, skip
from torch_elemwise._optimize.simplify import simplify
from torch_elemwise._optimize.translate import (
    PER_CHANNEL,
    Skip,
    Translation,
    is_pointwise,
    per_channel_call,
    translate,
)
from torch_elemwise._runtime import torch_private

_WRITTEN_LATER = "a later write would change a tensor that our backward pass reads"


def _may_give_its_operand(node: Node) -> bool:
    if op_name(node) in ("aten::flatten", "aten::contiguous", "aten::dropout"):
        return has_same_shape(value_of(node), value_of(node.args[0]))
    return is_idle_cast(node)


def _returned(graph: fx.Graph) -> set[Node]:
    """The float values that the caller gets, and so may differentiate by."""
    found = set()
    node: Any
    for node in graph.output_node().all_input_nodes:
        while getattr(value_of(node), "dtype", torch.bool).is_floating_point and node not in found:
            found.add(node)
            node = node.args[0] if _may_give_its_operand(node) else node
    return found


def _stored(graph: fx.Graph, is_final: bool) -> set[Node]:
    """Gives the nodes that their readers must read from memory."""
    return partial_sums(graph) if is_final else _returned(graph)


class _PointwiseFusion:
    def __init__(self, module: GraphModule, report: Report, is_final: bool) -> None:
        self.module, self.graph, self.report, self.is_final = module, module.graph, report, is_final
        self.translations: dict[Node, Translation] = {}
        # Each may be an alias of its operand, so only copies of it are fused.
        self.idle_casts: dict[Node, Translation] = {}
        self.barriers: set[Node] = set()
        self.repeats: set[Node] = set()  # copies that this pass has made
        self.moved: dict[Node, Node] = {}  # what takes the place of each result
        self.replaced: set[Node] = set()

    def run(self, written_later: Sequence[Node] = ()) -> None:
        self.stored = _stored(self.graph, self.is_final)
        since_barrier: set[Node] = set()
        for node in list(self.graph.nodes):
            if is_pointwise(node):
                self._consider(node, since_barrier)
            if node not in self.translations and mutates(node):
                self.barriers.add(node)
                since_barrier = set()
            since_barrier.add(node)
        self._drop_what_was_repeated()
        nodes = list(self.graph.nodes)
        self.writes = Writes(nodes, self.translations, written_later)
        for node in nodes:
            self._rewrite_subgraphs(node)
        for group in partition(nodes, self.translations, self.barriers, self.stored):
            try:
                self._replace(group)
            except Skip as reason:
                for node in group:
                    self._skip(node, reason)
        self._switch_over()
        self.module.recompile()

    def _skip(self, node: Node, reason: Skip) -> None:
        if op_name(node).startswith("elemwise::"):
            self.report.replaced += 1
        elif node not in self.repeats:
            skip(self.report, node, reason)

    def _consider(self, node: Node, since_barrier: set[Node]) -> None:
        try:
            if op_name(node) in PER_CHANNEL:
                self._replace_per_channel(node)
                return
            if mutates(node) and not owns_its_operand(node, self.translations):
                raise Skip("it changes a tensor that others may see")
            translation = translate(node, self.is_final)
        except Skip as reason:
            self._skip(node, reason)
            return
        if is_idle_cast(node):
            self.idle_casts[node] = translation
        else:
            self.translations[node] = self._with_repeats(node, translation, since_barrier)

    def _with_repeats(self, node: Node, translation: Translation, near: set[Node]) -> Translation:
        """Gives a node its own copy of each operand that is cheaper to compute again."""
        inputs = translation.inputs
        for source in dict.fromkeys(inputs):
            known = self.translations.get(source) or self.idle_casts.get(source)
            is_target = mutates(node) and source is node.args[0]
            if not known or source not in near or source in self.stored or is_target:
                continue
            if is_cheaper_to_repeat(source):
                with self.graph.inserting_before(node):
                    repeat = self.graph.node_copy(source)
                node.replace_input_with(source, repeat)
                self.repeats.add(repeat)
                is_idle = source in self.idle_casts
                self.translations[repeat] = (
                    self._with_repeats(repeat, known, near) if is_idle else known
                )
                inputs = [repeat if x is source else x for x in inputs]
        return Translation(translation.program, inputs)

    def _drop_what_was_repeated(self) -> None:
        for node in reversed(self.graph.nodes):
            is_known = node in self.idle_casts or node in self.translations
            if is_known and not node.users and is_cheaper_to_repeat(node):
                self.report.replaced += node not in self.repeats
                self.graph.erase_node(node)
            elif node in self.idle_casts:
                self._skip(node, Skip("it returns its operand, and does no work"))

    def _rewrite_subgraphs(self, node: Node) -> None:
        """Another module may share them, so they are replaced by copies."""
        for name, child in subgraphs_of(node).items():
            if self._may_meet_a_write(node, [node, *node.all_input_nodes]):
                for inner in filter(is_pointwise, child.graph.nodes):
                    self._skip(inner, Skip(_WRITTEN_LATER))
                continue
            graph = fx.Graph()
            graph.output(graph.graph_copy(child.graph, {}))
            for operand in graph.find_nodes(op="placeholder"):
                operand.meta[MAY_BE_HALF] = may_read_a_half(node)
            copy = GraphModule(child, graph)
            rewrite(copy, self.report, self.is_final)
            setattr(self.module, name, copy)

    def _may_meet_a_write(self, node: Node, operands: Sequence[Node]) -> bool:
        """Our backward pass computes from the inputs again, where PyTorch's may not read them."""
        return not self.is_final and any(self.writes.come_after(node, x) for x in operands)

    def _replace_per_channel(self, node: Node) -> None:
        name, args, kwargs = per_channel_call(node)
        if not value_of(args[0]).is_contiguous():
            raise Skip("our result would have other strides")
        node.target, node.args, node.kwargs = getattr(torch.ops.elemwise, name), args, kwargs
        self.report.replaced += 1

    def _replace(self, group: Sequence[Node]) -> None:
        work = [node for node in group if not is_idle_cast(node)]
        if len(work) == 1 and not is_faster_alone(work[0], self.translations[work[0]]):
            raise Skip("alone, it is as fast in PyTorch")
        members = set(group)
        inputs = [x for node in group for x in self.translations[node].inputs if x not in members]
        gives_floats = any(value_of(node).is_floating_point() for node in group)
        if gives_floats and self._may_meet_a_write(group[-1], inputs):
            raise Skip(_WRITTEN_LATER)
        replacement = Replacement(group, self.translations, self.is_final)
        self.moved |= replacement.insert()
        for node in (x for x in group if op_name(x) == "aten::type_as"):
            other = named_arguments(node)["other"]
            if other.op == "placeholder":  # its dtype is in our program now, so it must not change
                with self.graph.inserting_before(node):
                    expected = {"dtype": value_of(other).dtype}
                    self.graph.call_function(torch_private.check_metadata, (other,), expected)
        self.replaced |= members
        self.report.groups += len(work) > 1
        self.report.replaced += len(members - self.repeats)
        self.report.bytes_saved += replacement.bytes_saved(self.repeats)

    def _switch_over(self) -> None:
        """Each node's arguments are rewritten once, since one may read thousands of results."""
        for node in self.graph.nodes:
            if node not in self.replaced and not self.moved.keys().isdisjoint(node.all_input_nodes):
                arguments = fx.node.map_arg(
                    (node.args, node.kwargs), lambda x: self.moved.get(x, x)
                )
                node.args, node.kwargs = arguments
        for node in reversed(self.graph.nodes):
            if node in self.replaced or (op_name(node) == "aten::scalar_tensor" and not node.users):
                self.graph.erase_node(node)


def rewrite(module: GraphModule, report: Report, is_final: bool = False) -> None:
    """Fuses the nodes of `module` in place: first into regions, and then the pointwise rest.

    A final graph, as torch.compile makes, runs only with the dtypes that it was traced with, and
    autograd does not record it.
    """
    reported = inline_quantization(module.graph, report, is_final)
    simplify(module.graph, is_final)
    mark_possible_halves(module.graph)
    outline_regions(
        module,
        report,
        is_final,
        _stored(module.graph, is_final),
        lambda apart, later: _PointwiseFusion(apart, Report(), is_final).run(later),
    )
    _PointwiseFusion(module, report, is_final).run()
    for node in (x for x in module.graph.nodes if x not in reported and not is_pointwise(x)):
        if reduces(node):
            skip(report, node, why_not_fast(node) or "alone, it is as fast in PyTorch")
        elif is_quantization(node):
            skip(report, node, "we have no such op")
