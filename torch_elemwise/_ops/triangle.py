"""The triangle ops."""

from torch import Tensor

from torch_elemwise._ops.dispatch import call
from torch_elemwise._ops.elementwise import Number, Operand


def trilu(
    x: Tensor,
    diagonal: Operand = 0,
    *,
    upper: bool = True,
    fill: Number = 0,
    out: Tensor | None = None,
) -> Tensor:
    """Keep one triangle of each matrix in the last two dimensions, and put ``fill`` elsewhere.

    ``upper`` keeps ``column - row >= diagonal``; otherwise ``column - row <= diagonal`` is kept.
    ``diagonal`` is an integer, or an integer tensor that is read at run time: one element, or one
    value per matrix, with exactly the rank of ``x.shape[:-2]`` and broadcast against it.
    """
    return call("trilu", out, x, diagonal, fill, upper)


def triu(
    x: Tensor, diagonal: Operand = 0, *, fill: Number = 0, out: Tensor | None = None
) -> Tensor:
    """Keep the upper triangle of each matrix, as ``trilu`` does with ``upper=True``."""
    return call("triu", out, x, diagonal, fill)


def tril(
    x: Tensor, diagonal: Operand = 0, *, fill: Number = 0, out: Tensor | None = None
) -> Tensor:
    """Keep the lower triangle of each matrix, as ``trilu`` does with ``upper=False``.

    ``tril(scores, past_length, fill=-inf)`` applies a causal mask.
    """
    return call("tril", out, x, diagonal, fill)
