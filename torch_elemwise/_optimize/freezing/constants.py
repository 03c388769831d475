"""The values that a graph computes from its weights alone."""

import operator
from typing import Any

import torch
from torch import Tensor, fx
from torch.fx import GraphModule, Node

from torch_elemwise._optimize.memory import Writes, mutates
from torch_elemwise._optimize.nodes import bytes_of, op_name, value_of

# A result above this size is stored only if it is no larger than what it is made from.
_SMALL_BYTES = 1 << 20


class Constants:
    def __init__(self, module: GraphModule, writes: Writes) -> None:
        self._module, self._graph, self._writes = module, module.graph, writes
        self._values: dict[Node, Any] = {}
        self._source_bytes: dict[Node, int] = {}  # of every constant node
        self._count = 0
        for node in self._graph.nodes:
            if self._is_constant(node):
                sources = sum(self._source_bytes[x] for x in node.all_input_nodes)
                self._source_bytes[node] = bytes_of(node) if node.op == "get_attr" else sources

    def _is_constant(self, node: Node) -> bool:
        if not isinstance(value_of(node), (Tensor, list, tuple)) or self._writes.reach(node):
            return False
        if node.op == "get_attr":
            return type(operator.attrgetter(str(node.target))(self._module)) in (
                Tensor,
                torch.nn.Parameter,
            )
        name, tags = op_name(node), getattr(node.target, "tags", ())
        is_known = name.startswith(("aten::", "quantized_decomposed::", "torchao::", "elemwise::"))
        if not (is_known or node.target is operator.getitem) or mutates(node):
            return False
        return torch.Tag.nondeterministic_seeded not in tags and all(
            x in self for x in node.all_input_nodes
        )

    def __contains__(self, node: Any) -> bool:
        """An argument that is not a node is one too."""
        return not isinstance(node, Node) or node in self._source_bytes

    def __getitem__(self, node: Any) -> Any:
        if not isinstance(node, Node):
            return node
        pending = [node]  # not by recursion, which a long chain would exhaust
        while pending:
            missing = [x for x in pending[-1].all_input_nodes if x not in self._values]
            if missing:
                pending += missing
            elif (ready := pending.pop()) not in self._values:
                self._values[ready] = self._computed(ready)
        return self._values[node]

    def _computed(self, node: Any) -> Any:
        if node.op == "get_attr":
            return operator.attrgetter(node.target)(self._module).detach()
        args, kwargs = fx.node.map_arg((node.args, node.kwargs), self._values.__getitem__)
        return node.target(*args, **kwargs)

    def new_node(self, value: Tensor, like: Node) -> Node:
        """It stands before `like`, whose example it takes."""
        while hasattr(self._module, name := f"frozen_{self._count}"):
            self._count += 1
        self._module.register_buffer(name, value)
        with self._graph.inserting_before(like):
            node = self._graph.get_attr(name)
        node.meta["val"] = value_of(like).fake_mode.from_tensor(value, static_shapes=True)
        self._values[node], self._source_bytes[node] = value, bytes_of(node)
        return node

    def _is_worth_storing(self, node: Node) -> bool:
        """Weights of a few bits stay small, except PT2E's, whose kernels would have been int8."""
        is_larger = bytes_of(node) > max(self._source_bytes[node], _SMALL_BYTES)
        return not is_larger or op_name(node).startswith("quantized_decomposed::dequantize_per_")

    def fold(self) -> int:
        """Stores the values that other nodes read, and gives the number of nodes that went."""
        count = 0
        for node in reversed([x for x in self._graph.nodes if x in self]):
            can_be_stored = isinstance(value_of(node), Tensor) and self._is_worth_storing(node)
            is_stored = node.op == "get_attr" and not getattr(
                value_of(node), "requires_grad", False
            )
            if (
                node.users
                and can_be_stored
                and not is_stored
                and not self._writes.is_returned(node)
            ):
                node.replace_all_uses_with(self.new_node(self[node], node))
            if not node.users:
                count += node.op != "get_attr"
                self._graph.erase_node(node)
        return count
