"""Finds how the weight of a product is stored, so that our kernel can read it in that form."""

from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.nodes import MOVES, Node
from torch_elemwise._ir.products import Encoding

_FLOAT = torch.float32
_FLOATS = (_FLOAT, torch.float16, torch.bfloat16)
# Each of those floats holds every value of these.
_BYTES = (torch.int8, torch.uint8, torch.float8_e4m3fn, torch.float8_e5m2)
_READABLE = (*_FLOATS, *_BYTES, torch.float8_e8m0fnu, torch.int32)


def _is_cast_to_float(node: Node) -> bool:
    return node.is_cast_of_a_tensor and node.dtype in _FLOATS


def _behind_casts(node: Node) -> tuple[Node, list[torch.dtype], bool]:
    """Gives the matrix that some casts and transposes start from.

    It also gives the halves among the dtypes of those casts, and whether the result is transposed.
    """
    halves, is_transposed = [], False
    while node.encoding is None and (node.op in ("permute", "detach") or _is_cast_to_float(node)):
        is_transposed ^= node.op == "permute"
        halves += [node.dtype] if node.op == "cast" and node.dtype != _FLOAT else []
        node = node.operands[0]
    return node, halves, is_transposed


def _is_in_memory(node: Node) -> bool:
    while node.op in (*MOVES, "detach"):
        node = node.operands[0]
    return node.op == "input"


def _parameter(given: Any) -> Node:
    """Gives a scale or a zero point as a matrix of a dtype that the kernel reads."""
    node = (
        given if isinstance(given, Node) else nodes.step("cast", [given], {"dtype": _FLOAT}, _FLOAT)
    )
    while node.dtype == _FLOAT and _is_cast_to_float(node):
        node = node.operands[0]
    if node.is_number or node.dtype not in _READABLE:
        node = nodes.cast(node, _FLOAT)
    return nodes.reshaped(nodes.detached(node), (1, 1, *node.shape)[-2:])


def _varies_along_both(operand: Any) -> bool:
    return isinstance(operand, Node) and sum(size != 1 for size in operand.shape) == 2


def _of_scaled_bytes(node: Node) -> Encoding | None:
    """Recognizes `(data.to(dtype) - zero_point) * scale`, for rows, columns or the whole matrix."""
    for levels, scale in (node.operands, node.operands[::-1]):
        zero_point = None
        if isinstance(levels, Node) and levels.op == "sub":
            levels, zero_point = levels.operands
        if not isinstance(levels, Node) or levels.shape != node.shape:
            continue
        data, _, is_transposed = _behind_casts(levels)
        if data.dtype not in _BYTES or any(map(_varies_along_both, (scale, zero_point))):
            continue
        order = (1, 0) if is_transposed else (0, 1)
        scale, zero_point = (
            None if x is None else nodes.permuted(_parameter(x), order) for x in (scale, zero_point)
        )
        rows, columns = (
            1 if any(x and x.shape[dim] != 1 for x in (scale, zero_point)) else data.shape[dim]
            for dim in (0, 1)
        )
        return Encoding(data, scale, zero_point, None, "", (rows, columns), None, is_transposed)
    return None


def encoding_of(weight: Node) -> Encoding | None:
    """Gives the encoding of a matrix that casts, a scale or `dequantize_blocks` make."""
    node, halves, is_transposed = _behind_casts(weight)
    found: Encoding | None = node.encoding
    if found is None and node.op == "mul" and node.dtype == _FLOAT:
        found = _of_scaled_bytes(node)
    if found is not None:
        # Like any half between arithmetic ops, such a weight is not rounded to the product's dtype.
        if any(dtype != weight.dtype for dtype in halves):
            return None
        scale, zero_point, tensor_scale = (x and _parameter(x) for x in found[1:4])
        found = found._replace(scale=scale, zero_point=zero_point, tensor_scale=tensor_scale)
    elif node.dtype in (*_FLOATS, *_BYTES) and _is_in_memory(node):
        rounds = {*halves} if node.dtype in _FLOATS and {*halves} != {node.dtype} else set()
        if len(rounds) > 1 or (node.dtype == weight.dtype and not rounds):
            return None
        found = Encoding(node, rounding=next(iter(rounds), None))
    else:
        return None
    is_transposed ^= found.is_transposed
    return found._replace(data=nodes.detached(found.data), is_transposed=is_transposed)
