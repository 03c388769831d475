"""The node of a scan, with its gradients and its form in PyTorch's ops.

A scan gives each element the reduction of the elements up to it along one dimension. Its gradient
is a scan in the other direction.
"""

import enum
import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import known_same_shape, resized
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.terms import Term, where
from torch_elemwise._runtime.torch_sizes import is_known


class Scan(enum.IntEnum):
    """The values of Scan::Op in csrc/ir/scan.h, by PyTorch's names."""

    cumsum = 0
    cumprod = 1
    cummax = 2
    cummin = 3
    logcumsumexp = 4
    recurrence = 5  # of terms and factors: h[i] = terms[i] + factors[i] * h[i - 1]


def scanned(op: Scan, dim: int, *operands: Term, is_reversed: bool = False) -> Term:
    """Scans operands of one shape and dtype, which is float32, float64 or int64."""
    x = operands[0].value
    if is_known(x.shape[dim] <= 1) or (x.op == "zeros" and op is not Scan.logcumsumexp):
        return operands[0]
    sources = [operand.value for operand in operands]
    return nodes.term(Node("scan", sources, (op, dim, is_reversed), x.shape, x.dtype, x.device))


def row_product(x: Term) -> Term:
    """Gives the product over the last dimension, as a scan that keeps only its last value."""
    node, dim = x.value, len(x.value.shape) - 1
    shape = resized(node.shape, dim, 1)
    detail = Scan.cumprod, dim, False
    return nodes.term(Node("scan", [node], detail, shape, node.dtype, node.device))


def keeps_only_the_last(node: Node) -> bool:
    """Says whether a scan gives only the last value of each row, as that of `prod` does."""
    return not known_same_shape(node.shape, node.operands[0].shape)


def is_new_extreme(x: Term, extremes: Term) -> Term:
    """Says which elements a cummax or a cummin takes over. Of equal ones it takes the latest."""
    return (x == extremes) | x.isnan()


def _earlier(x: Term, first: float, dim: int, is_reversed: bool) -> Term:
    """Gives each element the one that a scan meets before it."""
    node = x.value
    rest = nodes.sliced(node, dim, int(is_reversed), node.shape[dim] - 1)
    edge = nodes.filled(resized(node.shape, dim, 1), first, node)
    return nodes.term(nodes.cat([rest, edge] if is_reversed else [edge, rest], dim))


def shares(node: Node, seed: Node) -> Iterator[tuple[Node, Node]]:
    """Gives what a scan's gradient adds to those of its operands."""
    op, dim, is_reversed = node.detail
    first = node.operands[0]
    g, x, y = map(nodes.term, (seed, first, node))
    if keeps_only_the_last(node):
        others = nodes.zeros(resized(first.shape, dim, first.shape[dim] - 1), g.dtype, node.device)
        g, y = nodes.term(nodes.cat([others, seed], dim)), scanned(op, dim, x)
    if op is Scan.cumprod:  # the later factors alone may overflow, where the whole product does not
        g, x = g.to(torch.float64), x.to(torch.float64)

    def later(values: Term, last: float = 0.0) -> Term:
        return _earlier(values, last, dim, not is_reversed)

    def carried_back(factors: Term) -> Term:
        return scanned(Scan.recurrence, dim, g, factors, is_reversed=not is_reversed)

    if op is Scan.cumsum:
        share = scanned(op, dim, g, is_reversed=not is_reversed)
    elif op is Scan.cumprod:
        before, after = _earlier(y, 1.0, dim, is_reversed).to(x.dtype), carried_back(later(x))
        share = where((before == 0) & after.isinf(), 0, before * after)
    elif op is Scan.logcumsumexp:
        share = carried_back((y - later(y, math.inf)).exp()) * (x - y).exp()
    elif op is Scan.recurrence:
        factors = node.operands[1]
        share = carried_back(later(nodes.term(factors)))
        yield factors, (share * _earlier(y, 0.0, dim, is_reversed)).value
    else:
        is_taken = is_new_extreme(x, y)
        share = where(is_taken, carried_back(later((~is_taken).to(x.dtype))), 0)
    yield first, share.to(first.dtype).value


def _recurrence(terms: Tensor, factors: Tensor, dim: int) -> Tensor:
    """Solves it in steps that each double the distance over which terms have been carried."""
    length, distance = int(terms.shape[dim]), 1
    while distance < length:
        (early_terms, done, late_terms), (early_factors, first, late_factors) = (
            (
                x.narrow(dim, 0, length - distance),
                x.narrow(dim, 0, distance),
                x.narrow(dim, distance, length - distance),
            )
            for x in (terms, factors)
        )
        # The terms stay where they are finite, since a factor of 0 has a derivative too.
        carried = torch.where((late_factors == 0) & ~early_terms.isfinite(), 0, early_terms)
        terms = torch.cat([done, late_terms + late_factors * carried], dim)
        factors, distance = torch.cat([first, late_factors * early_factors], dim), 2 * distance
    return terms


def by_pytorch(node: Node, operands: Sequence[Tensor]) -> Tensor:
    """Computes a scan with PyTorch's ops, for compilers, export, transforms and subclasses."""
    op, dim, is_reversed = node.detail
    if keeps_only_the_last(node):
        return operands[0].prod(dim, keepdim=True)
    x, *factors = (x.flip(dim) if is_reversed else x for x in operands)
    found = _recurrence(x, factors[0], dim) if factors else getattr(x, op.name)(dim)
    found = found if isinstance(found, Tensor) else found[0]
    return found.flip(dim) if is_reversed else found
