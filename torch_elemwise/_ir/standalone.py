"""The table of the standalone ops, which no program can hold, by the op of their nodes."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from torch_elemwise._ir import look_ups, products, scans
from torch_elemwise._ir.nodes import Node


class StandaloneRule(NamedTuple):
    # From a node and its gradient, what that adds to the gradient of each operand.
    shares: Callable[[Node, Node], Iterator[tuple[Node, Node]]]
    by_pytorch: Callable[[Node, Sequence[Tensor]], Tensor]
    is_worth_saving: bool  # the backward pass would take longer to compute it than to read it


_LOOK_UP = StandaloneRule(look_ups.shares, look_ups.by_pytorch, False)
RULES = {
    "scan": StandaloneRule(scans.shares, scans.by_pytorch, True),
    "gather": _LOOK_UP,
    "scatter_add": _LOOK_UP,
    "product": StandaloneRule(products.shares, products.by_pytorch, True),
}
