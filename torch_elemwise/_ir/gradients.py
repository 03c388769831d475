"""The gradients of some nodes, as further nodes.

The gradient of a slice is a cat with zeros. Passes never store those, so the gradient of an input
that was cut into parts is written once.
"""

import functools
import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any, NamedTuple

import torch

from torch_elemwise._ir import nodes, standalone
from torch_elemwise._ir.chain_rule import added, differentiable_operands, times_partial
from torch_elemwise._ir.layouts import known_same_shape, resized, same_shape
from torch_elemwise._ir.nodes import Node, in_order
from torch_elemwise._ir.sizes import example_of
from torch_elemwise._ir.table import REDUCTIONS, STEPS, compute_type
from torch_elemwise._ir.terms import where
from torch_elemwise._ir.updates import put_back
from torch_elemwise._runtime.torch_sizes import known_equal


class _Piece(NamedTuple):
    """The gradient of a slice with a step of 1."""

    dim: int
    start: Any
    end: Any
    gradient: Node


def exponent_of_softmax(node: Node) -> Node | None:
    """Gives z if a node is `exp(z) * reciprocal(sum(exp(z)))`, where z is a row less a constant."""
    if node.op != "mul" or len(node.sources) != 2:
        return None
    powers, factor = node.sources
    if (powers.op, factor.op) != ("exp", "reciprocal") or not (powers.sources and factor.sources):
        return None
    (exponent,), (total,) = powers.sources, factor.sources
    is_shifted = exponent.op == "sub" and exponent.sources[-1].op == "detach"
    return exponent if is_shifted and total.op == "sum" and total.sources == [powers] else None


def _shares(
    node: Node, seed: Node, wanted: Collection[Node]
) -> Iterator[tuple[Node, Node | _Piece]]:
    """Gives what a node's gradient adds to those of its operands, before any sum.

    A share that is always 0 is left out, since an infinite slope further on would make it NaN.
    """
    first, g = node.sources[0], nodes.term(seed)
    if node.op == "cat":
        start = 0
        for part in node.operands:
            yield part, nodes.sliced(seed, node.detail, start, part.shape[node.detail])
            start += part.shape[node.detail]
    elif node.op == "expand":
        yield first, seed
    elif node.op in ("amax", "amin"):  # equal extremes share it
        is_extreme = nodes.term(first) == nodes.term(node)
        yield first, where(is_extreme, g / is_extreme.to(seed.dtype).sum(), 0).value
    elif node.op in ("sum", "sum_to"):
        yield first, nodes.expanded_like(seed, first)
    elif node.op == "mul" and node.operands[0] is node.operands[1]:
        yield first, (g * 2 * nodes.term(first)).value
    elif (exponent := exponent_of_softmax(node)) is not None:
        y = nodes.term(node)
        yield exponent, ((g - (g * y).sum()) * y).value
    elif node.is_step:
        for position, operand in differentiable_operands(node):
            if operand in wanted and (share := times_partial(seed, node, position)) is not None:
                yield operand, share
    elif node.op in standalone.RULES:
        yield from standalone.RULES[node.op].shares(node, seed)
    elif node.op == "scatter":
        whole, part = node.operands
        move = nodes.Move("slice", part.shape, node.detail)
        yield whole, put_back(seed, move, nodes.zeros_like(part, seed.dtype))
        yield part, nodes.moved(seed, move)
    elif node.op == "slice" and _is_a_piece(node):
        dim, start, _ = node.detail
        yield first, _Piece(dim, start, start + node.shape[dim], seed)
    else:
        yield first, put_back(nodes.zeros_like(first, seed.dtype), node.as_move(), seed)


def _is_a_piece(node: Node) -> bool:
    """Says whether a slice has a step of 1, and bounds that can be compared freely."""
    dim, start, step = node.detail
    sizes = start, node.shape[dim], node.sources[0].shape[dim]
    return known_equal(step, 1) and torch.SymInt not in map(type, sizes)


def _assembled(node: Node, pieces: Sequence[_Piece]) -> Node:
    """Joins pieces that lie apart, in order, with zeros between them."""
    dim, dtype = pieces[0].dim, pieces[0].gradient.dtype
    parts, end = [], 0
    for piece in (*pieces, None):
        if gap := (piece.start if piece else node.shape[dim]) - end:
            parts.append(nodes.zeros(resized(node.shape, dim, gap), dtype, node.device))
        if piece:
            parts.append(piece.gradient)
            end = piece.end
    return nodes.cat(parts, dim)


def _with_pieces_joined(node: Node, shares: Sequence[Node | _Piece]) -> list[Node]:
    """Makes one cat of pieces that lie apart, so that n slices do not cost n sums."""
    runs: list[list[_Piece]] = []
    pieces = [x for x in shares if isinstance(x, _Piece)]
    for piece in sorted(pieces, key=lambda x: example_of(x.start)):
        run = next((x for x in runs if x[0].dim == piece.dim and x[-1].end <= piece.start), None)
        runs.append([piece]) if run is None else run.append(piece)
    return [*[x for x in shares if isinstance(x, Node)], *[_assembled(node, x) for x in runs]]


def _row_sums(terms: Node) -> Node:
    """Sums rows. A sign, or a factor that is the same along a row, is applied once."""
    if terms.op == "neg":
        return nodes.step("neg", [_row_sums(terms.operands[0])], {}, terms.dtype)
    for inner, factor in itertools.permutations(terms.sources if terms.op == "mul" else [], 2):
        is_whole = same_shape(inner.shape, terms.shape) and inner.dtype == terms.dtype
        if is_whole and same_shape(factor.shape[-1:], (1,)):
            return nodes.step("mul", [_row_sums(inner), factor], {}, terms.dtype)
    return nodes.step("sum", [terms], {}, terms.dtype)


def _rounded(total: Node, dtype: torch.dtype, known: dict[Any, Node]) -> Node:
    """Rounds a gradient. Equal conversions share a node, and a widening that is undone has none."""
    origin, dtypes = total, [dtype]
    while origin.op == "cast" and origin.sources:
        origin, dtypes = origin.operands[0], [origin.dtype, *dtypes]
    if origin.op == "input" and origin.dtype == dtype and {*dtypes} <= {dtype, compute_type(dtype)}:
        return origin
    return known.setdefault((origin, *dtypes), nodes.cast(total, dtype))


def _total(node: Node, shares: Sequence[Node | _Piece], has_rows: bool) -> Node:
    """Adds up the shares of a node's gradient. Passes that walk rows anyway sum along them."""
    dtype = compute_type(node.dtype)

    def summed(x: Node) -> Node:
        if x.device == node.device:
            if same_shape(x.shape, (*[1] * (len(x.shape) - len(node.shape)), *node.shape)):
                return nodes.reshaped(x, node.shape)
            if has_rows and same_shape((*x.shape[:-1], 1), node.shape):
                return _row_sums(x)
        return Node("sum_to", [x], None, node.shape, dtype, node.device)

    alike: list[list[Node]] = []
    for share in _with_pieces_joined(node, shares):
        fitting = (
            x
            for x in alike
            if known_same_shape(x[0].shape, share.shape) and x[0].device == share.device
        )
        group = next(fitting, None)
        alike.append([share]) if group is None else group.append(share)
    return added([summed(added(group, dtype)) for group in alike], dtype)


def _links(outputs: Sequence[Node], wanted: Collection[Node]) -> dict[Node, frozenset[Node]]:
    """Finds, for each node, the wanted inputs that it has a derivative by."""
    links: dict[Node, frozenset[Node]] = {}
    for node in in_order(outputs, Node.differentiable):
        own = [node] if node in wanted and node.is_differentiable else []
        links[node] = frozenset(own).union(*[links[x] for x in node.differentiable()])
    return links


def gradients(seeds: Sequence[tuple[Node, Node]], wanted: Sequence[Node]) -> list[Node]:
    """Gives the gradients of some inputs. `seeds` pairs outputs with their own gradients."""
    links = _links([output for output, _ in seeds], set(wanted))
    needed = {node for node, inputs in links.items() if inputs}
    has_rows = any(node.op in REDUCTIONS for node in in_order(links))
    shares: dict[Node, list[Node | _Piece]] = {}
    for output, seed in seeds:
        shares.setdefault(output, []).append(seed)
    for node in reversed(links):
        if node in needed and node in shares and node.op != "input":
            for operand, share in _shares(node, _total(node, shares[node], has_rows), needed):
                shares.setdefault(operand, []).append(share)
    known: dict[Any, Node] = {}
    return [
        _rounded(_total(x, shares[x], has_rows), x.dtype, known)
        if x in shares
        else nodes.zeros_like(x, x.dtype)
        for x in wanted
    ]


def groups_of(
    outputs: Sequence[Node], wanted: Collection[Node]
) -> list[tuple[list[int], list[Node]]]:
    """Lists the outputs that share a node of autograd's graph, with the inputs linked to each node.

    An output is linked only to the inputs that it has a derivative by. Outputs share a node only if
    they share costly work, whose saved tensors PyTorch too would free at the first backward pass.
    """
    links, costly = _links(outputs, wanted), dict[Node, int]()  # a bit for each such step
    for position, node in enumerate(links):
        op = STEPS.get(node.op)
        saves = node.op == "product" or (op and not op.is_cheap and any(op.rule.partials))
        is_costly = bool(saves and links[node])
        behind = [costly[x] for x in node.differentiable()]
        costly[node] = functools.reduce(int.__or__, behind, is_costly << position)
    groups: list[list[int]] = []
    alike: dict[frozenset[Node], list[list[int]]] = {}  # the groups, by their links
    for i, output in enumerate(outputs):
        if links[output]:
            own = alike.setdefault(links[output], [])
            if group := next((x for x in own if costly[outputs[x[0]]] & costly[output]), None):
                group.append(i)
            else:
                own.append([i])
                groups.append(own[-1])
    return [(x, sorted(links[outputs[x[0]]], key=lambda node: node.detail)) for x in groups]
