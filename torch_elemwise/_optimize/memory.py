"""What is known of the memory that a graph's nodes share, and of the writes to it."""

import operator
from collections.abc import Container, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule, Node

from torch_elemwise._ops.calls import OVERLOADS
from torch_elemwise._optimize.nodes import SIZE_QUERIES, named_arguments, op_name, value_of
from torch_elemwise._optimize.region import Submodule
from torch_elemwise._runtime import torch_private

_ALWAYS_NEW = ("conv", "linear", "matmul", "batch_norm", "layer_norm", "group_norm")
IS_BUFFER = "elemwise_is_buffer"  # in the metadata of a placeholder that stands for one


def subgraphs_of(node: Node) -> dict[str, GraphModule]:
    owner = node.graph.owning_module
    names = [str(x.target) for x in node.all_input_nodes if x.op == "get_attr"]
    return {x: child for x in names if isinstance(child := getattr(owner, x, None), GraphModule)}


def _submodule_of(node: Node) -> Submodule | None:
    owner = node.graph.owning_module
    found = owner.get_submodule(str(node.target)) if owner and node.op == "call_module" else None
    return found if isinstance(found, Submodule) else None


def _only_reads(node: Node) -> bool:
    """Says whether a node without a schema checks the inputs, or is a call that we have made."""
    is_ours = not op_name(node) and torch_private.name_if_ours(node.target) in OVERLOADS
    return is_ours or torch_private.checks_inputs(node)


def mutates(node: Node) -> bool:
    schema = torch_private.schema_of(node.target)
    if schema is not None:
        is_norm = "batch_norm" in schema.name or "instance_norm" in schema.name
        return schema.is_mutable or (is_norm and named_arguments(node).get("training", True))
    if (submodule := _submodule_of(node)) is not None:
        return submodule.has_writes
    if _only_reads(node):
        return False
    # Nothing is known of other modules, subgraphs and functions, unless they deal only in sizes.
    is_call = node.op.startswith("call") and getattr(node.target, "__name__", "") != "getitem"
    return is_call and any(isinstance(value_of(x), Tensor) for x in node.all_input_nodes)


def ignores_memory(node: Node) -> bool:
    """Says whether a node is sure to neither read nor write the elements of any tensor."""
    if node.op in ("placeholder", "get_attr") or node.target is torch_private.check_metadata:
        return True
    is_number = isinstance(value_of(node), (torch.SymInt, torch.SymFloat, torch.SymBool))
    reads_tensors = any(
        isinstance(value_of(x), (Tensor, list, tuple)) for x in node.all_input_nodes
    )
    name = op_name(node)
    return name in SIZE_QUERIES or (not reads_tensors and (is_number or name.startswith("aten::")))


def gives_new_memory(node: Node) -> bool:
    """Whether a node only reads its operands, and returns no view of them."""
    if (submodule := _submodule_of(node)) is not None:
        return not submodule.has_writes
    if _only_reads(node):
        return True
    schema = torch_private.schema_of(node.target)
    if schema is None or schema.is_mutable or any(result.alias_info for result in schema.returns):
        return False
    # These and the composite ops may return their input, or a view of it, without saying so.
    name = schema.name.removeprefix("aten::")
    if "unsafe" in name or name.startswith("lift"):
        return False
    return name.startswith(_ALWAYS_NEW) or not torch_private.is_composite(node.target)


def owns_its_operand(node: Node, functional: Container[Node]) -> bool:
    """Whether nothing else can see what an in-place node overwrites."""
    target = node.args[0]
    if not isinstance(target, Node) or len(target.users) != 1:
        return False
    return target in functional or gives_new_memory(target)


def is_buffer(node: Node) -> bool:
    """Says whether a node is a buffer of the graph's module, or a view of one."""
    while is_view(node):
        node = node.all_input_nodes[0]
    owner: Any = node.graph.owning_module
    if node.op != "get_attr":
        return node.meta.get(IS_BUFFER, False)
    value = operator.attrgetter(str(node.target))(owner)
    return isinstance(value, Tensor) and not isinstance(value, nn.Parameter)


def is_view(node: Node) -> bool:
    """Says whether a node's schema lets it return its first operand's memory, unchanged."""
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    schema = torch_private.schema_of(node.target)
    return bool(schema and not schema.is_mutable and any(x.alias_info for x in schema.returns))


def _annotated(node: Node, are_written: bool) -> list[Node]:
    """The operands that a node's schema marks as sharing memory with a result, or as written."""
    given = named_arguments(node)
    found = [
        given.get("input" if x.name == "self" else x.name)
        for x in torch_private.schema_of(node.target).arguments
        if x.alias_info and (x.alias_info.is_write or not are_written)
    ]
    return [x for item in found for x in (item if isinstance(item, list) else [item]) if x]


def _written_by(node: Node) -> Sequence[Node]:
    if not mutates(node):
        return ()
    if op_name(node):
        statistics = [x for name, x in named_arguments(node).items() if x and "running" in name]
        return [*_annotated(node, are_written=True), *statistics]
    inner = [x for child in subgraphs_of(node).values() for x in child.graph.nodes]
    return node.all_input_nodes if not inner or any(map(_written_by, inner)) else ()


def _overlapping_attributes(nodes: Sequence[Node]) -> Iterator[tuple[Node, Node]]:
    """Pairs that link the module's tensors which share memory, as a buffer and its slice do."""
    spans = []
    for node in (x for x in nodes if x.op == "get_attr"):
        x = operator.attrgetter(str(node.target))(node.graph.owning_module)
        if type(x) in (Tensor, torch.nn.Parameter) and x.layout == torch.strided and x.numel():
            last = sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
            spans.append((x.data_ptr(), x.data_ptr() + (last + 1) * x.element_size(), node))
    reached, previous = 0, None
    for start, end, node in sorted(spans, key=operator.itemgetter(0)):
        if previous is not None and start < reached:
            yield previous, node
        reached, previous = max(reached, end), node


class Writes:
    """Where the memory of each node is last written, by any node but the `functional` ones."""

    def __init__(
        self, nodes: Sequence[Node], functional: Container[Node], later: Sequence[Node] = ()
    ) -> None:
        """The memory of the `later` nodes is written after the graph has run."""
        self._parents: dict[Node, Node] = {}
        self._positions = {node: i for i, node in enumerate(nodes)}
        others = [node for node in nodes if node not in functional and node.op != "output"]
        for node in (x for x in others if not gives_new_memory(x)):
            shared = _annotated(node, are_written=False) if op_name(node) else []
            for operand in shared or node.all_input_nodes:
                if isinstance(value_of(operand), (Tensor, list, tuple)):
                    self._parents[self.memory_of(node)] = self.memory_of(operand)
        for one, other in _overlapping_attributes(nodes):
            self._parents[self.memory_of(one)] = self.memory_of(other)
        self._last = {
            self.memory_of(x): self._positions[node] for node in others for x in _written_by(node)
        }
        # The module's next call may come before this one's backward pass.
        state = {self.memory_of(node) for node in nodes if node.op == "get_attr"}
        self._last |= dict.fromkeys(state & self._last.keys(), len(nodes))
        self._last |= dict.fromkeys(map(self.memory_of, later), len(nodes))
        results = [x for node in nodes if node.op == "output" for x in node.all_input_nodes]
        self._returned = set(map(self.memory_of, results))

    def memory_of(self, node: Node) -> Node:
        """Gives the one node that stands for all which may share memory with this."""
        while (parent := self._parents.get(node, node)) is not node:
            self._parents[node] = self._parents.get(parent, parent)
            node = parent
        return node

    def reach(self, node: Node) -> bool:
        return self.memory_of(node) in self._last

    def is_returned(self, node: Node) -> bool:
        """Whether the caller may get its memory."""
        return self.memory_of(node) in self._returned

    def come_after(self, node: Node, operand: Node) -> bool:
        return self._last.get(self.memory_of(operand), -1) > self._positions[node]
