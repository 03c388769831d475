"""The node of a matrix product, with its gradients and its form in PyTorch's ops."""

import contextlib
import enum
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import CPU, broadcast
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.table import compute_type
from torch_elemwise._runtime import processor
from torch_elemwise._runtime.torch_sizes import is_known

# The fewest multiplications that repay the fixed cost of a call of oneDNN, and that of widening.
_FEWEST_FOR_ONEDNN, _FEWEST_TO_WIDEN = 1 << 23, 1 << 20
# The shortest side of a weight for which any kernel beats eager's, and that for which oneDNN does.
_NARROWEST, _NARROWEST_FOR_ONEDNN = 17, 128


class Route(enum.IntFlag):
    """The kernel that computes a product. csrc/torch/products.cpp has the same flags."""

    PYTORCH = 0  # the kernel that eager calls
    OURS = 1
    ONEDNN = 2
    WIDENED = 4  # halves go through a kernel for float32


class _Range(NamedTuple):
    """The products for which our kernel is the fastest. It takes their rows 8 at a time."""

    most_rows: int
    shortest_side: int = _NARROWEST
    fewest_weights: int = 0


class Encoding(NamedTuple):
    """How a matrix of weights is stored. Each is `(level - zero_point) * (tensor_scale * scale)`.

    The scale and the zero point broadcast to a matrix with one element for each block of the data.
    The packing "tiles" has a formula and a layout of its own, as in _spellings/int4_tiles.py.
    """

    data: Node
    scale: Node | None = None
    zero_point: Node | None = None
    tensor_scale: Node | None = None  # of one element
    packing: str = ""  # "int4", "uint4" or "e2m1" for data that holds two levels in a byte
    block: tuple[Any, Any] = (1, 1)  # its rows and columns
    rounding: torch.dtype | None = None  # to which each weight is rounded
    is_transposed: bool = False  # the data is the transpose of the weights


def _range_of_ours(dtype: torch.dtype, encoding: Encoding | None, is_transposed: bool) -> _Range:
    if dtype == torch.float32 and encoding:
        return _Range(64)
    if dtype == torch.float32:
        # BLAS is faster on weights that stay in the second-level cache, above all for `x @ w`.
        return _Range(12, 65, 1 << 16) if is_transposed else _Range(8, 65, 1 << 19)
    if processor.is_slow_in(dtype):
        return _Range(128 if encoding else 48)
    # Tiles take longer than other weights to dequantize.
    return _Range(8 if not encoding else 64 if encoding.packing == "tiles" else 16)


class Product(NamedTuple):
    """`alpha * (left @ right) + beta * bias`, where all have one dtype.

    `left` and `right` have at least two dimensions. Only a product with a bias has an alpha.
    """

    left: Node
    right: Node
    is_transposed: bool = False  # `right` stands for its transpose, as the weight of `linear` does
    bias: Node | None = None
    alpha: Any = 1
    beta: Any = 1
    encoding: Encoding | None = None  # of `right`, which is then never computed in a plan

    @staticmethod
    def of(node: Node) -> "Product":
        options, present, is_transposed, alpha, beta = node.detail
        rest = iter(node.operands[1:-1])
        bias, *stored = [next(rest) if x else None for x in present]
        encoding = Encoding._make((*stored, *options)) if options else None
        left, right = node.operands[0], node.operands[-1]
        return Product(left, right, is_transposed, bias, alpha, beta, encoding)

    @property
    def shape(self) -> tuple[Any, ...]:
        batch = broadcast("fused", [self.left.shape[:-2], self.right.shape[:-2]])
        return (*batch, self.left.shape[-2], self.right.shape[-2 if self.is_transposed else -1])

    @property
    def rows(self) -> Any:
        return math.prod(self.left.shape[:-1])

    @property
    def has_routes(self) -> bool:
        """Says whether its form allows any kernel but the one that eager calls."""
        left = self.left
        is_fit = left.device == CPU and compute_type(left.dtype) == torch.float32
        return is_fit and len(self.right.shape) == 2 and is_known(self.alpha != 0)

    def _has_sides_from(self, shortest: int) -> bool:
        return all(is_known(size >= shortest) for size in self.right.shape)

    def _suits_our_kernel(self, encoding: Encoding | None) -> bool:
        found = _range_of_ours(self.left.dtype, encoding, self.is_transposed)
        return (
            is_known(self.rows <= found.most_rows)
            and self._has_sides_from(found.shortest_side)
            and is_known(math.prod(self.right.shape) >= found.fewest_weights)
        )

    def with_encoding(self, encoding: Encoding | None) -> "Product":
        """Takes the encoding of the weight if our kernel is to read that."""
        if encoding is None or not self._suits_our_kernel(encoding):
            return self
        if encoding.packing == "tiles" and encoding.is_transposed != self.is_transposed:
            return self  # their kernel only sums down the columns
        return self._replace(encoding=encoding)

    @property
    def route(self) -> Route:
        """Chooses the kernel, by a rule on sizes and on the processor."""
        if not self.has_routes:
            return Route.PYTORCH
        if self.encoding or self._suits_our_kernel(None):
            return Route.OURS
        dtype = self.left.dtype
        may_widen = processor.is_slow_in(dtype)
        may_take_onednn = processor.prefers_onednn() and (may_widen or dtype == torch.float32)
        is_plain = is_known(self.alpha == 1) and is_known(self.beta == 1)
        if not ((may_widen or may_take_onednn) and is_plain):  # and so no guard is needed
            return Route.PYTORCH
        route, count = Route.PYTORCH, self.rows * math.prod(self.right.shape)
        if not (is_known(self.rows >= _NARROWEST) and self._has_sides_from(_NARROWEST)):
            return route
        if may_widen and is_known(count >= _FEWEST_TO_WIDEN):
            route |= Route.WIDENED
        may_take_onednn = may_take_onednn and self._has_sides_from(_NARROWEST_FOR_ONEDNN)
        if may_take_onednn and is_known(count >= _FEWEST_FOR_ONEDNN):
            route |= Route.ONEDNN
        return route

    @property
    def has_few_rows(self) -> bool:
        """Says whether our own kernel computes it."""
        return self.route == Route.OURS

    @property
    def gain(self) -> int:
        """Gives the percent of eager's time for this product that its route is expected to save."""
        route = self.route
        if route == Route.PYTORCH:
            return 0
        if self.encoding or processor.is_slow_in(self.left.dtype):
            return 60
        is_bound_by_memory = route == Route.OURS and is_known(self.rows <= 2)
        return 10 if is_bound_by_memory else 35

    def node(self) -> Node:
        stored, options = (self.encoding[:4], self.encoding[4:]) if self.encoding else ((), ())
        optional = (self.bias, *stored)
        operands = [self.left, *[x for x in optional if x is not None], self.right]
        present = tuple([x is not None for x in optional])
        detail = options, present, self.is_transposed, self.alpha, self.beta
        return Node("product", operands, detail, self.shape, self.left.dtype, self.left.device)


def route_of(left: Tensor, right: Tensor) -> Route:
    """Gives the route that a plan would take for the product of two matrices."""
    return Product(nodes.input_node(0, left), nodes.input_node(1, right)).route


def transposed(node: Node) -> Node:
    rank = len(node.shape)
    return nodes.permuted(node, (*range(rank - 2), rank - 1, rank - 2))


def as_rows(node: Node) -> Node:
    """Joins all dimensions but the last."""
    return nodes.reshaped(node, (math.prod(node.shape[:-1]), node.shape[-1]))


def scaled(node: Node, factor: Any) -> Node:
    if is_known(factor == 1):
        return node
    return (nodes.term(node).to(compute_type(node.dtype)) * factor).value


def _is_one_matrix(node: Node) -> bool:
    return is_known(math.prod(node.shape[:-2]) == 1)


def shares(node: Node, seed: Node) -> Iterator[tuple[Node, Node]]:
    """Gives what a product's gradient, which has the compute type, adds to each operand's."""
    left, right, is_transposed, bias, alpha, beta, encoding = Product.of(node)
    if bias is not None:
        yield bias, scaled(seed, beta)
    g = nodes.cast(seed, node.dtype)
    # For a matrix that a whole batch shares, one product sums over the batch too.
    is_shared = _is_one_matrix(right)
    if _is_one_matrix(left) and not is_shared:
        rows = as_rows(right if is_transposed else transposed(right))
        share = Product(transposed(as_rows(transposed(g))), rows).node()
        yield left, scaled(nodes.reshaped(share, left.shape), alpha)
    else:
        share = Product(g, right, not is_transposed).with_encoding(encoding).node()
        yield left, scaled(share, alpha)
    x, g = (as_rows(left), as_rows(g)) if is_shared else (left, g)
    share = (Product(transposed(g), x) if is_transposed else Product(transposed(x), g)).node()
    yield right, scaled(nodes.reshaped(share, right.shape) if is_shared else share, alpha)


def by_pytorch(node: Node, operands: Sequence[Tensor]) -> Tensor:
    """Computes a product with PyTorch's op, for compilers, export, transforms and subclasses."""
    product, device = Product.of(node), node.device.type
    left, right, bias = operands[0], operands[-1], operands[1] if product.bias else None
    is_autocast = torch.amp.is_autocast_available(device) and torch.is_autocast_enabled(device)
    # The operands have had the casts of the autocast under which the call was made.
    is_cast_again = is_autocast and torch.get_autocast_dtype(device) != node.dtype
    with torch.autocast(device, enabled=False) if is_cast_again else contextlib.nullcontext():
        if product.is_transposed and right.dim() == 2:
            return torch.nn.functional.linear(left, right, bias)
        if bias is not None:
            return torch.addmm(bias, left, right, beta=product.beta, alpha=product.alpha)
        return torch.matmul(left, right.mT if product.is_transposed else right)
