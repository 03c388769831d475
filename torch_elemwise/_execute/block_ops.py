"""The public functions and the schemas of the block formats."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from torch_elemwise._execute.function import PlannedFunction
from torch_elemwise._ir.formats import block_lengths, format_named, real_dtype
from torch_elemwise._ops.dispatch import as_number, is_number
from torch_elemwise._ops.elementwise import Operand
from torch_elemwise._runtime.extension import _C
from torch_elemwise._spellings.calls import apply_shaped
from torch_elemwise._spellings.tensors import Value

Block = int | Sequence[int] | None

# As in the other schemas, no tensor is keyword-only.
_PARAMETERS = "Tensor? zero_point=None, Tensor? tensor_scale=None"
_OF_REALS = f"(Tensor x, str format, int[1]? block=None, Tensor? scale=None, {_PARAMETERS})"
_SCHEMAS = {
    "quantize_blocks": f"{_OF_REALS} -> (Tensor, Tensor)",
    "dequantize_blocks": "(Tensor data, Tensor scale, str format, int[1]? block=None, "
    f"{_PARAMETERS}, ScalarType? dtype=None) -> Tensor",
    "fake_quantize_blocks": f"{_OF_REALS} -> Tensor",
}
_library = torch.library.Library("elemwise", "FRAGMENT")
for _name, _schema in _SCHEMAS.items():
    _library.define(_name + _schema, tags=[torch.Tag.pt2_compliant_tag])
OVERLOADS = {name: getattr(torch.ops.elemwise, name).default for name in _SCHEMAS}


@functools.lru_cache(maxsize=256)
def _function(name: str, form: tuple[Any, ...], keywords: tuple[str, ...] = ()) -> PlannedFunction:
    """`form` has the arguments, with Tensor in place of each tensor."""
    count = len(form) - len(keywords)

    def build(values: Sequence[Value]) -> list[Value]:
        tensors = iter(values)
        given = [next(tensors) if x is Tensor else x for x in form]
        return apply_shaped(name, given[:count], dict(zip(keywords, given[count:], strict=True)))

    return PlannedFunction(build)


def kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
    """Runs an op, in a way that autograd, compilers and transforms all follow."""
    given = (*args, *kwargs.values())
    form = [Tensor if isinstance(x, Tensor) else tuple(x) if type(x) is list else x for x in given]
    function = _function(name, tuple(form), tuple(kwargs))
    try:
        results = function.run(tuple([x for x in given if isinstance(x, Tensor)]))
    except RuntimeError as error:
        error.args = (str(error).replace("elemwise.dequantize:", f"elemwise.{name}:"),)
        raise
    return results[0] if len(results) == 1 else tuple(results)


def _is_tensor(value: Any) -> bool:
    """Says whether it is a tensor, or what stands for one while a function is traced."""
    return not is_number(value) and hasattr(value, "__torch_function__")


def _tensor(op: str, name: str, value: Any) -> Any:
    if not _is_tensor(value):
        raise TypeError(f"elemwise.{op}: {name} must be a tensor, not {type(value).__name__}")
    return value


def _scale(op: str, name: str, value: Any) -> Any:
    """A number becomes a 0-dim CPU tensor, in a way that leaves it an input of a program."""
    if value is None or _is_tensor(value):
        return value
    if isinstance(value, bool):
        raise TypeError(f"elemwise.{op}: {name} must not be bool")
    if is_dynamo_compiling() or isinstance(value, torch.SymFloat):
        return torch.ones((), dtype=torch.float64, device="cpu").mul(value).float()
    return torch.tensor(
        value if isinstance(value, float) else as_number(op, name, value), dtype=torch.float32
    )


def _zero_point(op: str, value: Any, format: str) -> Any:
    if value is None or _is_tensor(value):
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        kind = type(value).__name__
        raise TypeError(f"elemwise.{op}: zero_point must be an integer or a tensor, not {kind}")
    found, value = format_named(op, format), value.__index__()
    if found.is_integer and not found.least <= value <= found.largest:
        raise ValueError(
            f"elemwise.{op}: zero_point is {value}, but must lie between {found.least} and "
            f"{found.largest} in {format}"
        )
    return torch.tensor(value, dtype=torch.int64)


def _call(name: str, *arguments: Any) -> Any:
    if not is_dynamo_compiling() and _C.are_plain(
        tuple([x for x in arguments if hasattr(x, "__torch_function__")])
    ):
        return kernel(name, *arguments)
    return OVERLOADS[name](*arguments)


def _call_on_reals(
    name: str, x: Any, format: Any, block: Any, scale: Any, zero_point: Any, tensor_scale: Any
) -> Any:
    return _call(
        name,
        _tensor(name, "x", x),
        format_named(name, format).name,
        block_lengths(name, block),
        _scale(name, "scale", scale),
        _zero_point(name, zero_point, format),
        _scale(name, "tensor_scale", tensor_scale),
    )


def quantize_blocks(
    x: Tensor,
    format: str,
    block: Block = None,
    *,
    scale: Operand | None = None,
    zero_point: Operand | None = None,
    tensor_scale: Operand | None = None,
) -> tuple[Tensor, Tensor]:
    """Convert ``x`` to a low-precision format, with a scale for each block of elements.

    :param format: One of "int8", "int4", "uint4", "fp8_e4m3", "fp8_e5m2", "mxfp8", "mxfp4" and
        "nvfp4".
    :param block: A length along the last dimension, or a tuple of lengths for the last few, with -1
        for a whole dimension. Each format has a default.
    :param scale: The scales to use. By default each is computed from its block, in the same pass.
    :param zero_point: The stored integer that stands for 0, for an integer format with a ``scale``.
    :param tensor_scale: One more factor for the whole tensor, which only "nvfp4" takes.
    :returns: The stored data, and the scales.
    """
    return _call_on_reals("quantize_blocks", x, format, block, scale, zero_point, tensor_scale)


def dequantize_blocks(
    data: Tensor,
    scale: Operand,
    format: str,
    block: Block = None,
    *,
    zero_point: Operand | None = None,
    tensor_scale: Operand | None = None,
    dtype: torch.dtype = torch.float32,
) -> Tensor:
    """Convert the results of ``quantize_blocks`` back to real values in ``dtype``.

    The result is ``(data - zero_point) * scale``. Pass the ``format``, ``block``, ``zero_point``
    and ``tensor_scale`` with which the data was made.
    """
    name = "dequantize_blocks"
    if scale is None:
        raise TypeError(f"elemwise.{name}: scale must be a tensor or a number, not None")
    return _call(
        name,
        _tensor(name, "data", data),
        _scale(name, "scale", scale),
        format_named(name, format).name,
        block_lengths(name, block),
        _zero_point(name, zero_point, format),
        _scale(name, "tensor_scale", tensor_scale),
        real_dtype(name, dtype),
    )


def fake_quantize_blocks(
    x: Tensor,
    format: str,
    block: Block = None,
    *,
    scale: Operand | None = None,
    zero_point: Operand | None = None,
    tensor_scale: Operand | None = None,
) -> Tensor:
    """Round ``x`` to a low-precision format, and give the result in the dtype of ``x``.

    This is ``quantize_blocks`` and then ``dequantize_blocks``, in one pass. The gradient passes
    straight through, which suits quantization-aware training.
    """
    return _call_on_reals("fake_quantize_blocks", x, format, block, scale, zero_point, tensor_scale)


FUNCTIONS = {f.__name__: f for f in (quantize_blocks, dequantize_blocks, fake_quantize_blocks)}
