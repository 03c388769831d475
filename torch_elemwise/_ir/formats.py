"""The block formats of docs/reference/formats.md: their table, and the checks of a call."""

from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from torch_elemwise._runtime.torch_sizes import assumed

_E4M3, _E8M0, _E2M1 = torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
_REAL_DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)
_ANY_REAL = "float16, bfloat16, float32 or float64"
BLOCK_OPS = ("quantize_blocks", "dequantize_blocks", "fake_quantize_blocks")


class Format(NamedTuple):
    name: str
    dtype: torch.dtype  # of the data
    least: float
    largest: float
    scale_dtype: torch.dtype = torch.float32
    default_block: int = -1

    @property
    def is_integer(self) -> bool:
        return not self.dtype.is_floating_point

    @property
    def is_packed(self) -> bool:
        return self.dtype in (torch.uint8, _E2M1)

    @property
    def has_tensor_scale(self) -> bool:
        return self.scale_dtype == _E4M3


FORMATS = {
    row.name: row
    for row in (
        Format("int8", torch.int8, -128, 127),
        Format("int4", torch.uint8, -8, 7),
        Format("uint4", torch.uint8, 0, 15),
        Format("fp8_e4m3", _E4M3, -448, 448),
        Format("fp8_e5m2", torch.float8_e5m2, -57344, 57344),
        Format("mxfp8", _E4M3, -448, 448, _E8M0, 32),
        Format("mxfp4", _E2M1, -6, 6, _E8M0, 32),
        Format("nvfp4", _E2M1, -6, 6, _E4M3, 16),
    )
}


class Blocking(NamedTuple):
    """How a call cuts its real values into blocks."""

    format: Format
    shape: tuple[Any, ...]  # of the real values
    lengths: tuple[Any, ...]  # of a block, along the last few dimensions
    counts: tuple[Any, ...]  # the shape with the number of blocks in place of each blocked size

    @property
    def first_dim(self) -> int:
        return len(self.shape) - len(self.lengths)


def _fail(op: str, cause: str, kind: type[Exception] = ValueError) -> NoReturn:
    raise kind(f"elemwise.{op}: {cause}")


def format_named(op: str, name: Any) -> Format:
    if not isinstance(name, str) or name not in FORMATS:
        _fail(op, f"format is {name!r}, but must be one of {', '.join(map(repr, FORMATS))}")
    return FORMATS[name]


def block_lengths(op: str, block: Any) -> tuple[int, ...] | None:
    if block is None:
        return None
    lengths = tuple(block) if isinstance(block, (tuple, list)) else (block,)
    expected = "but must be a positive length, -1 for a whole dimension, or a tuple of such"
    if any(isinstance(x, bool) or not hasattr(x, "__index__") for x in lengths):
        _fail(op, f"block is {block!r}, {expected}", TypeError)
    lengths = tuple([x.__index__() for x in lengths])
    if not lengths or any(x < 1 and x != -1 for x in lengths):
        _fail(op, f"block is {block!r}, {expected}")
    return lengths


def real_dtype(op: str, dtype: Any) -> torch.dtype:
    if dtype not in _REAL_DTYPES:
        _fail(op, f"dtype is {dtype}, but must be {_ANY_REAL}", TypeError)
    return dtype


def _real_shape(op: str, format: Format, x: Any) -> tuple[Any, ...]:
    is_data = op == "dequantize_blocks"
    if is_data and x.dtype != format.dtype:
        _fail(op, f"data is {x.dtype}, but must be {format.dtype} in {format.name}", TypeError)
    if not is_data and x.dtype not in _REAL_DTYPES:
        _fail(op, f"x is {x.dtype}, but must be {_ANY_REAL}", TypeError)
    if not x.shape:
        _fail(op, f"{'data' if is_data else 'x'} must have at least one dimension")
    *leading, last = x.shape
    if format.is_packed and is_data:
        return (*leading, 2 * last)
    if format.is_packed and assumed(last % 2 != 0):
        _fail(op, f"the last size of x is {last}, but must be even: {format.name} stores pairs")
    return (*leading, last)


def _check_presence(op: str, format: Format, *given: Any) -> None:
    scale, zero_point, tensor_scale = given
    if scale is None and format.name == "uint4":
        _fail(op, "uint4 has no computed scale, so scale must be given")
    if zero_point is not None and not format.is_integer:
        _fail(op, f"{format.name} takes no zero_point; only int8, int4 and uint4 do")
    if zero_point is not None and scale is None:
        _fail(op, "a zero_point needs a given scale")
    if tensor_scale is not None and not format.has_tensor_scale:
        _fail(op, f"{format.name} takes no tensor_scale; only nvfp4 does")


def _check_parameter(op: str, name: str, x: Any, blocking: Blocking) -> None:
    if name == "zero_point":
        if x.dtype.is_floating_point or x.dtype == torch.bool:
            _fail(op, f"zero_point is {x.dtype}, but must have an integer dtype", TypeError)
    elif not x.dtype.is_floating_point or x.dtype == _E2M1:
        _fail(op, f"{name} is {x.dtype}, but must have a float dtype", TypeError)
    sizes = zip(x.shape[::-1], blocking.counts[::-1], strict=False)
    fits = all(assumed(own == 1) or assumed(own == count) for own, count in sizes)
    if not fits or len(x.shape) > len(blocking.counts):
        cause = (
            f"{name} has the shape {list(x.shape)}, but must have {list(blocking.counts)} or "
            f"broadcast to it: {list(blocking.shape)} is cut into blocks of "
            f"{list(blocking.lengths)}"
        )
        _fail(op, cause)


def blocking_of(op: str, x: Any, format: str, block: Any, parameters: Sequence[Any]) -> Blocking:
    """`parameters` are the scale, the zero point and the tensor scale. Each tensor, `x` too, is
    anything with a shape and a dtype."""
    found = format_named(op, format)
    shape, lengths = _real_shape(op, found, x), block_lengths(op, block) or (found.default_block,)
    if len(lengths) > len(shape):
        _fail(op, f"block has {len(lengths)} lengths, but must have at most {len(shape)}")
    _check_presence(op, found, *parameters)
    counts, actual = list(shape), list[Any](lengths)
    for i, dim in enumerate(range(len(shape) - len(lengths), len(shape))):
        if lengths[i] == -1:
            is_empty = assumed(shape[dim] == 0)
            counts[dim], actual[i] = int(not is_empty), 1 if is_empty else shape[dim]
        else:
            counts[dim] = (shape[dim] + lengths[i] - 1) // lengths[i]
    blocking = Blocking(found, shape, tuple(actual), tuple(counts))
    for name, given in zip(("scale", "zero_point", "tensor_scale"), parameters, strict=True):
        if given is not None:
            _check_parameter(op, name, given, blocking)
    return blocking
