"""The chain rule for one step, which gradients and tangents share, and tangents themselves."""

import functools
from collections.abc import Iterator, Mapping, Sequence

import torch

from torch_elemwise._ir import nodes, quantization
from torch_elemwise._ir.nodes import Node, in_order, operand_term
from torch_elemwise._ir.table import CODED_DTYPES, STEPS, compute_type
from torch_elemwise._ir.terms import Term, where


def _quantization_partial(g: Term, node: Node, position: int) -> Term:
    # These ops compute in float32 whatever their dtype, and zero points need float64.
    x, scale = (operand_term(operand, torch.float32) for operand in node.operands[:2])
    zero_point = operand_term(node.operands[2] or 0, torch.float64)
    if node.op == "dequantize":
        if position == 0:
            return g * scale.to(g.dtype)
        stored = operand_term(node.operands[0], torch.float64)
        return g * quantization.centred(stored, zero_point, torch.float64).to(g.dtype)
    limits = quantization.limits_of(
        node.detail.get("quant_dtype") or torch.int8,
        {k: x for k, x in node.detail.items() if x is not None},
    )
    low, high = ((limit - zero_point).to(torch.float32) for limit in limits)
    scaled = quantization.scaled(x, scale)
    rounded = quantization.rounded(scaled, node.detail.get("rounding", "half_even"))
    inside = (rounded >= low) & (rounded <= high)
    if position == 0:
        return where(inside, g, 0)
    # LSQ: the level that was chosen, less the straight-through part.
    slope = where(inside, rounded - scaled, where(scaled == scaled, rounded, 0).clamp(low, high))
    return g * slope.to(g.dtype)


def times_partial(factor: Node, node: Node, position: int) -> Node | None:
    """Multiplies a gradient or a tangent by a step's derivative by one operand. None is 0."""
    op, dtype = STEPS[node.op], compute_type(node.dtype)
    if op.family == "conversion":
        # PyTorch rounds a gradient to its value's dtype, which is too coarse to skip in 8 bits.
        own = node.operands[position].dtype
        return nodes.cast(nodes.cast(factor, own), torch.float32) if own in CODED_DTYPES else factor
    g = nodes.term(factor).to(dtype)
    if op.is_quantized:
        return _quantization_partial(g, node, position).value
    if (partial := op.rule.partials[position]) is None:
        return None
    operands = [
        None if x is None else operand_term(x, torch.bool if op.reads(i) == "truth" else dtype)
        for i, x in enumerate(node.operands)
    ]
    return partial(g, nodes.term(node), *operands).value


def differentiable_operands(node: Node) -> Iterator[tuple[int, Node]]:
    """Gives the operands by which a node has a derivative, each with its position."""
    wanted = node.differentiable()
    return ((i, x) for i, x in enumerate(node.operands) if isinstance(x, Node) and x in wanted)


def added(terms: Sequence[Node], dtype: torch.dtype) -> Node:
    terms = [nodes.cast(x, dtype) for x in terms]
    return functools.reduce(lambda a, b: nodes.step("add", [a, b], {}, dtype), terms)


def tangents(outputs: Sequence[Node], seeds: Mapping[Node, Node]) -> list[Node]:
    """Gives the tangents of some nodes, from those of the inputs that have one."""
    found = dict(seeds)

    def whole(node: Node, dtype: torch.dtype) -> Node:
        """Gives a tangent at its node's shape. That of a step may yet have to be broadcast."""
        if node not in found:
            return nodes.zeros_like(node, dtype)
        return nodes.expanded_like(nodes.cast(found[node], dtype), node)

    for node in in_order(outputs, Node.differentiable):
        dtype = compute_type(node.dtype)
        if node.is_step:
            known = [(found[x], i) for i, x in differentiable_operands(node) if x in found]
            shares = [times_partial(tangent, node, i) for tangent, i in known]
            if terms := [share for share in shares if share is not None]:
                found[node] = added(terms, dtype)
        elif any(x in found for x in node.differentiable()):
            operands = [whole(x, dtype) for x in node.operands]
            found[node] = Node(node.op, operands, node.detail, node.shape, dtype, node.device)
    return [whole(node, node.dtype) for node in outputs]
