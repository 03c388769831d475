"""Recognizes the nodes of a region that are not pointwise: moves, reductions and scans."""

import operator
from typing import Any

from torch import Tensor
from torch.fx import Node

from torch_elemwise._optimize.memory import mutates
from torch_elemwise._optimize.nodes import is_idle_cast, named_arguments, op_name, value_of
from torch_elemwise._runtime.torch_sizes import known_equal
from torch_elemwise._spellings import (
    indices,
    look_ups,
    losses,
    norms,
    products,
    reductions,
    scans,
    triangles,
)
from torch_elemwise._spellings.calls import ALIASING, SHAPED, WITH_SEVERAL_RESULTS

_SHORTEST_ROW = 32
# On CUDA these are fused over a whole tensor too. A variance would read it three times.
_IN_ONE_READ = ("sum", "mean", "amax", "amin")
REDUCING = frozenset(losses.SPELLINGS | norms.SPELLINGS | reductions.SPELLINGS)
# Their results are computed, and not only moved.
COMPUTING = REDUCING | frozenset(scans.SPELLINGS)
# A look-up or a product takes a pass of its own either way. PyTorch's nll_loss reads one element of
# a row, where ours reads them all, and its prod is as fast as ours.
_LEFT = {*indices.SPELLINGS, *look_ups.SPELLINGS, *products.SPELLINGS, *triangles.SPELLINGS}
_IN_GRAPHS = {"detach", "one_hot"} | (SHAPED.keys() - {*_LEFT, "nll_loss_nd", "prod"})


def spelling_name(node: Any) -> str:
    """Gives the name under which such a node is spelled, or "" for any other node."""
    namespace, _, name = op_name(node).partition("::")
    return name if namespace == "aten" and name in _IN_GRAPHS else ""


def reduces(node: Any) -> bool:
    return spelling_name(node) in REDUCING


def is_cross_entropy(node: Node) -> bool:
    return spelling_name(node) == "cross_entropy_loss"


def why_not_fast(node: Node) -> str | None:
    """Gives None for a reduction of the kind that has been measured to be faster than PyTorch's."""
    named, x = named_arguments(node), value_of(node.args[0])
    if not (isinstance(x, Tensor) and x.is_floating_point()):
        return "only floats are reduced"
    if spelling_name(node) == "batch_norm":
        return "it is in training" if mutates(node) else None
    dims = named.get("dim", -1 if "normalized_shape" in named else None)
    dims = int(x.dim() > 1) if is_cross_entropy(node) else dims
    dims = {dim % max(x.dim(), 1) for dim in ([dims] if isinstance(dims, int) else dims or ())}
    if x.is_cuda and len(dims) in (0, x.dim()) and spelling_name(node) in _IN_ONE_READ:
        return None
    is_last = bool(dims) and dims == set(range(x.dim() - len(dims), x.dim()))
    if is_last and known_equal(x.stride(-1), 1):
        length = x.shape[-1]
        if not isinstance(length, int) or length >= _SHORTEST_ROW:  # a symbolic one may be long
            return None
    return f"it does not reduce last dimensions of {_SHORTEST_ROW} or more"


def is_part(node: Node) -> bool:
    """Says whether a node picks one of the results of a split, or of a reduction with several."""
    return node.target is operator.getitem and spelling_name(node.args[0]) in WITH_SEVERAL_RESULTS


def moves_elements(node: Any) -> bool:
    """Says whether a node is a move, a reduction or a scan, or picks a result of one."""
    return bool(spelling_name(node)) or is_part(node)


def is_alias(node: Node) -> bool:
    """Says whether a node's result may be, or be a view of, its first operand."""
    name = spelling_name(node)
    is_view = name == "detach" or name in ALIASING
    is_view |= is_part(node) and spelling_name(node.args[0]) not in COMPUTING
    return is_view or mutates(node) or is_idle_cast(node)
