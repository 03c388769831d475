"""The pass: replaces groups of pointwise nodes by our ops."""

import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_elemwise._ir.program import Graph, Step, parse
from torch_elemwise._ir.stages import Stage, split
from torch_elemwise._ir.table import OPS
from torch_elemwise._ops.calls import ProgramCall
from torch_elemwise._ops.fake import Layout, layouts_of
from torch_elemwise._optimize import prepare
from torch_elemwise._optimize.folding import fold
from torch_elemwise._optimize.partition import partition
from torch_elemwise._optimize.report import Report
from torch_elemwise._optimize.translate import (
    PER_CHANNEL,
    Skip,
    Translation,
    is_pointwise,
    op_name,
    per_channel_call,
    translate,
    value_of,
)
from torch_elemwise._runtime import torch_private

# PyTorch's loops are slow over a last dimension up to this size, if an operand is broadcast.
_NARROW = 8
# Up to this many elements the call is most of the time, and ours skips the dispatcher.
_SMALL = 1 << 12


def _bytes_of(node: Node) -> int:
    value = value_of(node)
    if not isinstance(value, Tensor):
        return 0
    # What is expanded is read once.
    sizes = zip(value.shape, value.stride(), strict=True)
    count = math.prod(
        torch_private.example_of(n) for n, step in sizes if torch_private.example_of(step)
    )
    return count * value.element_size()


def _is_faster_alone(node: Node, translation: Translation) -> bool:
    (step, *others), result = translation.program.steps.values(), value_of(node)
    if OPS[step.op].is_quantized or op_name(node).startswith("elemwise::"):
        return True
    if result.device.type != "cpu" or prepare.mutates(node):
        return False
    if torch_private.example_of(result.numel()) <= _SMALL:
        return True
    ops = [step.op, *[other.op for other in others]]
    if any("cpu" not in OPS[op].rule.inlined_on and op != "pow" for op in ops):
        return True
    tensors = [x for x in map(value_of, translation.inputs) if isinstance(x, Tensor) and x.dim()]
    if len(tensors) < 2 or step.op == "where":
        return False
    width = torch_private.example_of(result.shape[-1])
    is_broadcast = any(x.dim() < result.dim() for x in tensors)
    return len({x.dtype for x in tensors}) > 1 or (is_broadcast and 1 < width <= _NARROW)


def _has_layout(value: Tensor, layout: Layout) -> bool:
    if value.dim() != len(layout.shape) or value.device != layout.device:
        return False
    return layout.has_strides_of(value)


class _Pass:
    def __init__(self, module: GraphModule, report: Report) -> None:
        self.graph, self.report = module.graph, report
        self.translations: dict[Node, Translation] = {}
        self.barriers: set[Node] = set()
        self.repeats: set[Node] = set()  # copies that this pass has made
        self.moved: dict[Node, Node] = {}  # what has taken the place of each node that has gone

    def run(self) -> None:
        self.report.replaced += prepare.remove_identities(self.graph)
        since_barrier: set[Node] = set()
        for node in list(self.graph.nodes):
            if is_pointwise(node):
                self._consider(node, since_barrier)
            if node not in self.translations and prepare.mutates(node):
                self.barriers.add(node)
                since_barrier = set()
            since_barrier.add(node)
        for node in [
            x for x in self.translations if not x.users and prepare.is_cheaper_to_repeat(x)
        ]:
            self.report.replaced += 1
            self.graph.erase_node(node)
        for group in partition(list(self.graph.nodes), self.translations, self.barriers):
            try:
                self._replace(group)
            except Skip as reason:
                for node in group:
                    self._skip(node, reason)
        for node in list(self.graph.nodes):
            if op_name(node) == "aten::scalar_tensor" and not node.users:
                self.graph.erase_node(node)

    def _skip(self, node: Node, reason: Skip) -> None:
        if op_name(node).startswith("elemwise::"):
            self.report.replaced += 1
        elif node not in self.repeats:
            self.report.skipped[op_name(node).replace("::", "."), str(reason)] += 1

    def _consider(self, node: Node, since_barrier: set[Node]) -> None:
        try:
            if op_name(node) in PER_CHANNEL:
                self._replace_per_channel(node)
                return
            if prepare.mutates(node) and not prepare.owns_its_operand(node, self.translations):
                raise Skip("it changes a tensor that others may see")
            translation = translate(node)
        except Skip as reason:
            self._skip(node, reason)
            return
        inputs = translation.inputs
        for source in dict.fromkeys(inputs):
            is_near = source in since_barrier and source in self.translations
            if is_near and prepare.is_cheaper_to_repeat(source) and not prepare.mutates(node):
                with self.graph.inserting_before(node):
                    repeat = self.graph.node_copy(source)
                node.replace_input_with(source, repeat)
                self.translations[repeat] = self.translations[source]
                self.repeats.add(repeat)
                inputs = [repeat if x is source else x for x in inputs]
        self.translations[node] = Translation(translation.program, inputs)

    def _replace_per_channel(self, node: Node) -> None:
        name, args, kwargs = per_channel_call(node)
        if not value_of(args[0]).is_contiguous():
            raise Skip("our result would have other strides")
        node.target, node.args, node.kwargs = getattr(torch.ops.elemwise, name), args, kwargs
        self.report.replaced += 1

    def _replace(self, group: Sequence[Node]) -> None:
        if len(group) == 1 and not _is_faster_alone(group[0], self.translations[group[0]]):
            raise Skip("alone, it is as fast in PyTorch")
        graph, names, sources = Graph(), {}, {}
        traffic = 0
        for node in group:
            program, inputs = self.translations[node]
            inputs = [self.moved.get(x, x) for x in inputs]
            for source in inputs:
                if source not in names:
                    names[source] = graph.input()
                    sources[names[source]] = source
            names[node] = str(graph.inline(program, [names[x] for x in inputs])[0])
            traffic += 0 if node in self.repeats else sum(map(_bytes_of, {node, *inputs}))
        members = set(group)
        results = [node for node in group if not node.users.keys() <= members]
        outputs = list(dict.fromkeys(names[node] for node in results))
        if not outputs:
            raise Skip("its result is not used")
        readers = (user for node in results for user in node.users if user not in members)
        if len(outputs) < len(results) and not all(map(prepare.gives_new_memory, readers)):
            # Equal results may be changed apart later, so each needs memory of its own.
            for i, node in enumerate(results):
                graph.steps[f"copy{i}"] = Step(
                    "cast", (names[node],), {"dtype": value_of(node).dtype}
                )
                names[node] = f"copy{i}"
            outputs = [names[node] for node in results]
        values = {name: value_of(node) for node, name in names.items()}
        fold(graph, outputs, {k: x.dtype for k, x in values.items() if isinstance(x, Tensor)})

        stages = split(graph, outputs)
        layouts = self._layouts(stages, values)
        if not all(_has_layout(value_of(node), layouts[names[node]]) for node in results):
            raise Skip("our result would have other strides")
        with self.graph.inserting_before(group[-1]):
            for stage in stages:
                made = self._call(stage, [sources[name] for name in stage.inputs], values)
                sources.update(zip(stage.outputs, made, strict=True))
                traffic -= sum(_bytes_of(sources[name]) for name in (*stage.inputs, *stage.outputs))
        for node in results:
            self.moved[node] = sources[names[node]]
            node.replace_all_uses_with(self.moved[node])
        for node in reversed(group):
            self.graph.erase_node(node)
        self.report.groups += len(group) > 1
        self.report.replaced += len(members - self.repeats)
        self.report.bytes_saved += traffic

    @staticmethod
    def _layouts(stages: Sequence[Stage], values: dict[str, Any]) -> dict[str, Layout]:
        """Also adds to `values` what passes between stages."""
        layouts: dict[str, Layout] = {}
        for text, inputs, outputs in stages:
            found = layouts_of(ProgramCall(text, tuple(values[name] for name in inputs)))
            model = next(x for x in values.values() if isinstance(x, Tensor))
            for name, x in zip(outputs, found, strict=True):
                layouts[name] = x
                if name not in values:
                    values[name] = model.new_empty_strided(
                        x.shape, x.strides, dtype=x.dtype, device=x.device
                    )
        return layouts

    def _call(self, stage: Stage, inputs: list[Node], values: Mapping[str, Any]) -> list[Node]:
        # The packets take numbers as they are, and plain calls of them skip the dispatcher.
        program = parse(stage.text)
        if len(program.steps) == 1:
            op, atoms, options = program.steps["t0"]
            operands = [inputs[program.inputs.index(x)] if isinstance(x, str) else x for x in atoms]
            results = [
                self.graph.call_function(
                    getattr(torch.ops.elemwise, op), tuple(operands), dict(options)
                )
            ]
        else:
            call = self.graph.call_function(torch.ops.elemwise.fused, (inputs, stage.text))
            call.meta["val"] = [values[name] for name in stage.outputs]
            results = [
                self.graph.call_function(operator.getitem, (call, i))
                for i in range(len(stage.outputs))
            ]
        for node, name in zip(results, stage.outputs, strict=True):
            node.meta["val"] = values[name]
        return results


def rewrite(module: GraphModule, report: Report) -> None:
    """Changes `module`. Its subgraphs, which another module may share, are replaced by copies."""
    for node in module.graph.find_nodes(op="get_attr"):
        child = getattr(module, str(node.target), None)
        if isinstance(child, GraphModule):
            copy = prepare.private_copy(child)
            rewrite(copy, report)
            setattr(module, str(node.target), copy)
    _Pass(module, report).run()
    module.recompile()
