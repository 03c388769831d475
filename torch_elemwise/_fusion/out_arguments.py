"""Rewrites a call with `out=` as the call without it, and a write. Dynamo follows this code too."""

from typing import Any

from torch import Tensor

from torch_elemwise._fusion.checks import by_pytorch, sample
from torch_elemwise._fusion.tape import write_out
from torch_elemwise._runtime import torch_private


def _check_casts(trace: Any, func: Any, args: Any, kwargs: Any) -> None:
    """Has PyTorch say whether an elementwise op may write its result as another dtype."""

    def tiny(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        model = trace.example(value, "dtype")
        return sample(model.dtype, model.dim(), 1)

    named = {key: tiny(x) for key, x in kwargs.items()}
    by_pytorch(func, list(map(tiny, args)), named)


def with_out(trace: Any, func: Any, args: Any, kwargs: Any, may_cast: bool) -> Any:
    """Records the call. With `may_cast`, `out` does not change the dtype in which it computes."""
    if torch_private.schema_of(func) is not None:
        trace.refuse(func, "it is an overload that needs out=")
    out = kwargs["out"]
    found = trace.apply(func, *args, **{key: x for key, x in kwargs.items() if key != "out"})
    results = [found] if isinstance(found, Tensor) else list(found)
    targets = list(out) if isinstance(out, (list, tuple)) else [out]
    if len(results) != len(targets) or not all([isinstance(x, Tensor) for x in targets]):  # noqa: C419
        trace.refuse(func, "out= is not one tensor for each result")
    for target, result in zip(targets, results):  # noqa: B905
        if trace.example(target, "dtype").dtype != trace.example(result, "dtype").dtype:
            if not may_cast:
                trace.refuse(func, "out= has another dtype than the result")
            _check_casts(trace, func, args, kwargs)
        if trace.shape_of(target) != trace.shape_of(result):
            trace.resize(func, target, result)
    for target, result in zip(targets, results):  # noqa: B905
        trace.apply(write_out, target, result)
    return out if isinstance(found, Tensor) else type(found)(targets)
