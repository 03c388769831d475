"""Inputs and assertions that the tests share."""

import sys

import numpy as np
import torch

import torch_elemwise as te
from tests.support import oracle
from torch_elemwise._ir.table import OPS
from torch_elemwise._runtime.extension import HAS_CUDA

ELEMENTWISE = [
    name
    for name, op in OPS.items()
    if op.family not in ("triangle", "conversion") and not op.family.startswith("quant")
]
UNARY = [name for name in ELEMENTWISE if OPS[name].arity == 1 and OPS[name].family != "bits"]
HAS_TORCHSCRIPT = hasattr(torch.jit, "trace")
INF, NAN = float("inf"), float("nan")
if not torch.cuda.is_available():
    NO_GPU = "needs a GPU"
else:
    NO_GPU = "" if HAS_CUDA else "needs a build with CUDA"
# The stand-in has no time, no machine code, and a thousandth of the speed.
IS_INTERPRETED = not NO_GPU and torch.cuda.get_device_name() == "PTX interpreter"
NO_HARDWARE = "needs a real GPU" if IS_INTERPRETED else NO_GPU


def short_name(value):
    return str(value).removeprefix("torch.")


def edge_values(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    if not dtype.is_floating_point:
        low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
        values = [0, 1, 2, 3, 7, -1, -2, -3, -7, low, low + 1, high, high - 1, high // 2 + 1]
        values += [sign * 2**bits + 1 for sign in (1, -1) for bits in (24, 49, 50, 53)]
        return torch.tensor(sorted({v for v in values if low <= v <= high}), dtype=dtype)
    info = torch.finfo(dtype)
    values = [0.0, 0.1, 0.5, 1.0, 1.5, 2.0, 2.5, 3.0, 6.0, 20.0, 88.5, 103.0, 709.5, 4097.0, INF]
    values += [info.max, info.tiny, info.tiny * info.eps, 1 - info.eps / 2, 1 / info.eps + 1]
    return torch.tensor([*values, *(-v for v in values), NAN], dtype=dtype)


def random_values(dtype, count, seed=0):
    """A mix of ordinary values, arbitrary bit patterns and edge cases."""
    generator = torch.Generator().manual_seed(seed)
    ordinary = torch.randn(count, generator=generator, dtype=torch.float64)
    if dtype == torch.bool:
        return ordinary > 0
    ordinary = (ordinary * 3 if dtype.is_floating_point else (ordinary * 20).long()).to(dtype)
    raw = torch.randint(
        256, (max(count, 1) * dtype.itemsize,), generator=generator, dtype=torch.uint8
    )
    edges = edge_values(dtype)
    edges = edges[torch.randint(len(edges), (count,), generator=generator)]
    choice = torch.rand(count, generator=generator)
    return torch.where(
        choice < 0.7, ordinary, torch.where(choice < 0.9, raw.view(dtype)[:count], edges)
    )


def _as_integers(x):
    if isinstance(x, torch.Tensor):
        return te.cast(x, torch.int32) if x.is_floating_point() else x
    return x if isinstance(x, int) else 3


def make_legal(name, operands):
    """Give `where` a bool condition and a bitwise op integers, and no integer divisor a zero."""
    operands = list(operands)
    if name == "where":
        operands[0] = operands[0] > 0
    if name.startswith("bitwise"):
        operands = [_as_integers(x) for x in operands]
    if name in oracle.DIVIDING:
        dtype = oracle.common_dtype(operands)
        if not dtype.is_floating_point and isinstance(operands[1], torch.Tensor):
            divisor = operands[1].cpu().numpy()
            divisor[oracle.cast(operands[1], dtype) == 0] = 1
        elif not dtype.is_floating_point:
            operands[1] = operands[1] or type(operands[1])(1)
    return operands


def assert_within(result, low, high, operands=()):
    actual = oracle.to_numpy(result)
    assert actual.shape == low.shape
    good = (actual >= low) & (actual <= high)
    if actual.dtype.kind == "f":
        one_sign = np.signbit(low) == np.signbit(high)
        good &= ~one_sign | (np.signbit(actual) == np.signbit(low))
        good |= np.isnan(actual) & np.isnan(low)
    if not good.all():
        at = tuple(np.argwhere(~good)[0])
        inputs = [np.broadcast_to(oracle.exact_values(x), good.shape)[at] for x in operands]
        raise AssertionError(
            f"{(~good).sum()} of {good.size} wrong; at {at} inputs {inputs} gave {actual[at]!r}, "
            f"expected {low[at]!r} to {high[at]!r}"
        )


def assert_same_bits(result, expected):
    """Equal dtype, shape and values, signs of zero included; all NaNs are alike."""
    assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
    # NumPy has at most 64 dimensions.
    assert_within(result.squeeze(), *[oracle.to_numpy(expected.squeeze())] * 2)


def check(name, *operands):
    """Run an op and compare its dtype, shape and values with the oracle's."""
    dtype, low, high = oracle.bounds(name, operands)
    result = getattr(te, name)(*operands)
    assert result.dtype == dtype
    assert_within(result, low, high, operands)
    return result


def is_defined(name, *dtypes):
    try:
        oracle.result_dtype(name, [torch.ones(1, dtype=dtype) for dtype in dtypes])
    except RuntimeError:
        return False
    return True


def allocated_by(function):
    with torch.profiler.profile(profile_memory=True) as profile:
        function()
    return sum(max(x.self_cpu_memory_usage, 0) for x in profile.events())


def runs_python(function, call):
    """Says whether a call enters `function`. Counting from inside would itself be an effect."""
    entered = []
    sys.setprofile(lambda frame, *_: entered.append(frame.f_code))
    try:
        call()
    finally:
        sys.setprofile(None)
    return function.__code__ in entered


def all_programs_of(fused):
    """Gives the text of every program and plan. Printing leaves out those that are alike."""
    return "\n".join(fused._cache.texts())
