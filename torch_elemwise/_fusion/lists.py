"""Rewrites each `torch._foreach_*` op as one call for each tensor. Dynamo follows this code too."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._spellings.pointwise import look_up

# The names that the operands have as keywords, in the order of their positions.
_OPERANDS = """self input tensor1 tensors1 tensor2 src other exponent weight weights value scalar
scalars""".split()  # noqa: SIM905

# Takes the tracer, and then the arguments for one tensor.
_Single = Callable[..., Any]


def _calling(function: Any) -> _Single:
    return lambda trace, *args, **kwargs: trace.apply(function, *args, **kwargs)


def _with_value(method: Any) -> _Single:
    return lambda trace, x, a, b, value=1: trace.apply(method, x, a, b, value=value)


def _extreme(function: Any, clamp: Any) -> _Single:
    """Gives an op that promotes a number as `clamp` does, but shares the gradient of a tie."""

    def single(trace: Any, x: Any, other: Any) -> Any:
        if not isinstance(other, Tensor):
            other = trace.apply(torch.full_like, trace.apply(clamp, x, other), other)
        return trace.apply(function, x, other)

    return single


def _norm(trace: Any, x: Any, ord: Any = 2, dtype: Any = None) -> Any:
    return trace.apply(torch.linalg.vector_norm, x, ord, dtype=dtype)


_SPECIAL: dict[str, _Single] = {
    "addcdiv": _with_value(Tensor.addcdiv),
    "addcdiv_": _with_value(Tensor.addcdiv_),
    "addcmul": _with_value(Tensor.addcmul),
    "addcmul_": _with_value(Tensor.addcmul_),
    "max": _calling(Tensor.max),
    "maximum": _extreme(Tensor.maximum, Tensor.clamp_min),
    "maximum_": _calling(Tensor.clamp_min_),
    "minimum": _extreme(Tensor.minimum, Tensor.clamp_max),
    "minimum_": _calling(Tensor.clamp_max_),
    "norm": _norm,
    "pow": _calling(torch.pow),
}


def _for_each(name: str, single: _Single) -> Callable[..., Any]:
    is_in_place = name.endswith("_")

    def shared(trace: Any, func: Any, x: Tensor, options: Any) -> Tensor:
        """Takes an operand that serves all the tensors."""
        if name.removesuffix("_") in ("mul", "div") or (name[:3] == "add" and "alpha" in options):
            found = x
        elif name in ("add_", "sub_", "pow_", "lerp", "lerp_"):  # PyTorch reads it first
            found = trace.apply(Tensor.clone, x)
        else:  # as a Python number, it would give other dtypes or gradients
            trace.refuse(func, "it reads the values of a tensor")
        if trace.example(x, "dim").dim():
            raise RuntimeError(f"te.fuse: _foreach_{name} takes lists, or a 0-dim tensor")
        return found

    def rewrite(trace: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
        operands = [*args, *[kwargs[key] for key in _OPERANDS if key in kwargs]]
        options = {key: x for key, x in kwargs.items() if key not in _OPERANDS}
        counts = [len(x) for x in operands if isinstance(x, (list, tuple))]
        if "out" in options:
            trace.refuse(func, "it is given out=")
        if not min(counts) or min(counts) != max(counts):
            raise RuntimeError(f"te.fuse: _foreach_{name} got lists of {counts} items")
        operands = [
            shared(trace, func, x, options) if isinstance(x, Tensor) else x for x in operands
        ]
        results = []
        for i in range(counts[0]):
            own = [x[i] if isinstance(x, (list, tuple)) else x for x in operands]
            results.append(single(trace, *own, **options))
        return operands[0] if is_in_place else tuple(results)

    return rewrite


def _single(name: str) -> _Single | None:
    is_pointwise = look_up(name)[0] is not None and hasattr(Tensor, name)
    return _SPECIAL.get(name) or (_calling(getattr(Tensor, name)) if is_pointwise else None)


_NAMES = [x.removeprefix("_foreach_") for x in dir(torch) if x.startswith("_foreach_")]
LIST_REWRITES = {f"_foreach_{x}": _for_each(x, single) for x in _NAMES if (single := _single(x))}
