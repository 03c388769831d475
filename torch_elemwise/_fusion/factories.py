"""Records the factories whose tensors follow from their arguments, so that a replay can make them.

A loop over time steps usually starts with such a tensor, for its state or for its results.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._fusion.tape import arange_beside

# The number of each. It is None where an argument gives it.
_FILLS: dict[Any, int | None] = {
    **dict.fromkeys((torch.empty, torch.empty_like, Tensor.new_empty), 0),
    **dict.fromkeys((torch.zeros, Tensor.new_zeros), 0),
    **dict.fromkeys((torch.ones, Tensor.new_ones), 1),
    **dict.fromkeys((torch.full, Tensor.new_full)),
}
# In narrower dtypes, PyTorch's `arange` wraps, or rounds as it counts.
_COUNTED_DTYPES = (torch.int32, torch.int64, torch.float32, torch.float64)


def _one_element(trace: Any, dtype: torch.dtype, device: Any) -> Any:
    """Gives a 0-dim value on a device. A constant lies on the CPU, so any other needs an input."""
    device = torch.get_default_device() if device is None else torch.device(device)
    if device.type == "cpu":
        return trace.apply(torch.tensor, 0, dtype=dtype)
    if device.type == "cuda" and device.index is None:
        device = torch.device("cuda", torch.cuda.current_device())
    tensors = (x for x in trace.values.given if isinstance(x, Tensor))
    model = next(x for x in tensors if x.device == device)
    return trace.apply(Tensor.__getitem__, model, (0,) * model.dim())


def _record_fill(trace: Any, func: Any, args: Any, kwargs: Any) -> Any:
    if func is torch.empty_like:
        return trace.apply(torch.zeros_like, *args, **kwargs)
    options, value = dict(kwargs), _FILLS[func]
    dtype, device = options.pop("dtype", None), options.pop("device", None)
    if func.__name__.startswith("new_"):
        model, args = trace.example(args[0], "dtype"), args[1:]
        dtype, device = dtype or model.dtype, model.device if device is None else device
    if value is None:
        args, value = args[:1], args[1] if args[1:] else options.pop("fill_value")
        dtype = dtype or torch.tensor(value.__class__()).dtype
    shape = options.pop("size") if not args else args if isinstance(args[0], int) else args[0]
    if options or any(size < 0 for size in shape):
        raise NotImplementedError
    dtype = dtype or torch.get_default_dtype()
    model = trace.apply(Tensor.expand, _one_element(trace, dtype, device), tuple(shape))
    layout = torch.contiguous_format
    return trace.apply(torch.full_like, model, value, dtype=dtype, memory_format=layout)


def _record_arange(trace: Any, func: Any, args: Any, kwargs: Any) -> Any:
    """Records integers that ascend from 0 or more, which kernels count without any memory."""
    options = dict(kwargs)
    dtype, device = options.pop("dtype", None) or torch.int64, options.pop("device", None)
    start, end, step = (0, *args, 1) if len(args) == 1 else (*args, 1)[:3]
    are_integers = all(isinstance(x, int) and not isinstance(x, bool) for x in (start, end, step))
    if options or not are_integers or dtype not in _COUNTED_DTYPES:
        raise NotImplementedError
    if not (0 <= start <= end and step > 0):
        raise NotImplementedError
    counted = trace.apply(arange_beside, _one_element(trace, dtype, device), start, end, step)
    return trace.apply(Tensor.to, counted, dtype)


# Each records a call in a trial. Any error only means that there is no replay.
FACTORIES: dict[Any, Callable[..., Any]] = dict.fromkeys(_FILLS, _record_fill)
FACTORIES[torch.arange] = _record_arange
