"""te.tensorrt_support."""

import dataclasses
from collections.abc import Iterator

from torch import fx
from torch.export import ExportedProgram

from torch_elemwise._export.retrace import exported_again
from torch_elemwise._export.tensorrt.gpus import notes_on
from torch_elemwise._export.tensorrt.rules import DIFFERENCES, Rules
from torch_elemwise._export.weights import weights_of
from torch_elemwise._runtime.torch_private import name_if_ours

_IN_CONTROL_FLOW = (
    "torch-tensorrt leaves control flow in PyTorch; compute both branches and select with te.where"
)


@dataclasses.dataclass(frozen=True)
class NodeSupport:
    name: str
    op: str
    reason: str | None  # why it does not convert, and what to change
    differences: tuple[str, ...] = ()  # how TensorRT's values may differ from ours

    @property
    def converted(self) -> bool:
        return self.reason is None

    def __str__(self) -> str:
        verdict = "converted" if self.converted else f"not converted: {self.reason}"
        return f"{self.name} (elemwise.{self.op}): {verdict}"


@dataclasses.dataclass(frozen=True)
class SupportReport:
    nodes: tuple[NodeSupport, ...]
    _on_gpus: tuple[str, ...] = ()  # which GPUs take the nodes that convert

    @property
    def supported(self) -> bool:
        """Whether every one of our nodes converts."""
        return all(node.converted for node in self.nodes)

    def __str__(self) -> str:
        count = sum(node.converted for node in self.nodes)
        lines = [f"{count} of {len(self.nodes)} elemwise nodes convert to TensorRT"]
        notes = list(dict.fromkeys(note for node in self.nodes for note in node.differences))
        for node in self.nodes:
            marks = "".join(f" [{notes.index(note) + 1}]" for note in node.differences)
            lines.append(f"  {node}{marks}")
        if notes:
            lines.append("Where values may differ from eager:")
            lines += [f"  [{number}] {note}" for number, note in enumerate(notes, 1)]
        if self._on_gpus:
            lines += ["GPUs:", *(f"  {note}" for note in self._on_gpus)]
        return "\n".join(lines)


def _our_nodes(module: fx.GraphModule) -> Iterator[tuple[fx.Node, str]]:
    for node in module.graph.nodes:
        if op := name_if_ours(node.target):
            yield node, op


def tensorrt_support(exported: ExportedProgram | fx.GraphModule) -> SupportReport:
    """Say which of our ops in a model convert to TensorRT, and where the values may differ.

    It needs neither a GPU nor TensorRT. If a GPU is visible, the current one is the target.

    :param exported: An exported program, or a module from its ``module()``, from ``convert_pt2e``
        or from ``te.optimize``.
    :returns: A report to print. Its ``supported`` says whether all our nodes convert, and each of
        its ``nodes`` has a ``name``, ``op``, ``converted``, ``reason`` and ``differences``.
    """
    if isinstance(exported, fx.GraphModule):
        exported = exported_again(exported) or exported
    if not isinstance(exported, ExportedProgram):
        raise TypeError(
            "te.tensorrt_support takes the result of torch.export.export, or a graph module that "
            f"was made from one, not {type(exported).__name__}"
        )
    return _report(exported)


def _report(exported: ExportedProgram) -> SupportReport:
    # As torch-tensorrt sees it: no mutation, and no subgraphs for no_grad or autocast.
    exported = exported.run_decompositions({})
    rules, nodes, formats = Rules(weights_of(exported)), [], set[str]()
    for node, op in _our_nodes(exported.graph_module):
        if rules.folded(node) is not None:
            nodes.append(NodeSupport(node.name, op, None))
        else:
            verdict = rules.verdict(node)
            differences = tuple(DIFFERENCES[key] for key in verdict.differences)
            nodes.append(NodeSupport(node.name, op, verdict.refusal, differences))
            formats.update(verdict.formats)
    for path, module in exported.graph_module.named_modules():
        if path and isinstance(module, fx.GraphModule):
            for node, op in _our_nodes(module):
                nodes.append(NodeSupport(f"{path}.{node.name}", op, _IN_CONTROL_FLOW))
    return SupportReport(tuple(nodes), notes_on(formats))
