"""Print each function's largest error in ULP: python -m tools.measure_accuracy [NAME ...]

Float32 is tried on all 2^32 inputs against PyTorch's float64; float64, on samples against mpmath.
"""

import math
import sys
from collections.abc import Callable, Iterable

import numpy as np
import torch
from torch import Tensor

import torch_elemwise as te
from tests.support import oracle

CHUNK = 1 << 16
SECOND = float(np.float32(1.7))  # for a function of two operands; other values are sampled


def gated(gate: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda x: te.maximum(x, -1e100) * gate(x)


# Where it is not torch.<name>. These are the oracle's, which would take several times as long.
REFERENCES = {
    "pow": lambda x: torch.pow(x, SECOND),
    "atan2": lambda x: (x / SECOND).atan_(),
    "logaddexp": lambda x: (x - SECOND).abs_().neg_().exp_().log1p_().add_(x.clamp(min=SECOND)),
    "logsigmoid": lambda x: -REFERENCES["softplus"](-x),
    "mish": gated(lambda x: REFERENCES["softplus"](x).tanh_()),
    "elu": lambda x: torch.where(x > 0, x, x.expm1()),
    "silu": gated(torch.sigmoid),
    "gelu": gated(lambda x: torch.erfc(x * -math.sqrt(0.5)) / 2),
    "gelu_tanh": gated(lambda x: oracle.tanh_argument(x, math.sqrt, math.pi, 0.044715).sigmoid()),
    "hardswish": gated(lambda x: (x + 3).clamp_(0, 6) / 6),
    "softplus": lambda x: x.abs().neg_().exp_().log1p_().add_(x.relu()),
}


@te.fuse
def in_ulp(result: Tensor, true: Tensor, binade: Tensor, allowed: Tensor) -> Tensor:
    # An overflow counts as 2^128, and a NaN on one side only as an infinite error.
    error = (result.double().clamp(-(2.0**128), 2.0**128) - true.clamp(-(2.0**128), 2.0**128)).abs()
    ulps = torch.where(error <= allowed, 0, error / binade.clamp(2.0**-126, 2.0**127) * 2.0**23)
    return torch.where(ulps.isnan(), torch.where(result.isnan() & true.isnan(), 0, math.inf), ulps)


def float32_error(
    name: str, starts: Iterable[int] = range(-(2**31), 2**31, CHUNK)
) -> tuple[float, float]:
    """The largest error, and its input, among the CHUNK bit patterns from each start."""
    reference = REFERENCES.get(name) or getattr(torch, name)
    offsets, worst = torch.arange(CHUNK, dtype=torch.int32), (0.0, 0.0)
    for start in starts:
        x = (offsets + start).view(torch.float32)
        result = getattr(te, name)(x, *[SECOND] * (name in oracle.OF_TWO))
        low, high = te.where(te.ne(result, result), math.nan, result).view(torch.int32).aminmax()
        if low == high:
            # A function this flat is monotonic here, and so furthest from the result at an end.
            x, result = x[[0, -1]], result[[0, -1]]
        true = reference(x.double())
        if not te.ne(result, true.float()).view(torch.uint8).amax():
            continue  # all are correctly rounded, and any function has worse than that
        binade = (true.view(torch.int64) & 0x7FF << 52).view(torch.float64)
        allowed = torch.as_tensor(
            np.asarray(oracle.absolute_allowance(name, x.numpy(), true.numpy()))
        )
        errors = in_ulp(result, true, binade, allowed)
        if (most := errors.amax().item()) > worst[0]:
            worst = most, x[errors.argmax()].item()
    return worst


@np.errstate(all="ignore")
def sampled_error(name: str, *operands: Tensor) -> float:
    """Where the absolute allowance does not already cover it."""
    arrays = [operand.numpy() for operand in operands]
    estimate, correction = oracle.true_values(name, arrays)
    error = np.abs(getattr(te, name)(*operands).numpy() - estimate - correction)
    counted = np.isfinite(estimate.astype(arrays[0].dtype)) & (
        error > oracle.absolute_allowance(name, arrays[0], estimate)
    )
    return np.max(error / oracle.ulp(estimate, arrays[0].dtype), initial=0, where=counted)


@np.errstate(all="ignore")
def main(names: Iterable[str]) -> int | str:
    random = np.random.default_rng(0)
    doubles = torch.from_numpy(
        random.uniform(-1, 1, (2000, 1)) * [1e-8, 0.3, 1, 3, 7, 40, 750, 1e9]
    )
    base = torch.from_numpy(np.exp(random.uniform(-2, 2, 20_000)))
    logs = torch.from_numpy(random.uniform(-1, 1, 20_000)) / base.log()
    within = True
    for name in names:
        single, at = float32_error(name)
        samples = singles = (doubles, doubles.flip(0))[: 1 + (name in oracle.OF_TWO)]
        if name == "pow":
            samples, singles = (base, 709 * logs), (base, 88 * logs)
        single = max(single, sampled_error(name, *[x.float() for x in singles]))
        double = sampled_error(name, *samples)
        print(f"| `{name}` | {single:.2f} | {at:.9g} | {double:.2f} |", flush=True)
        within &= max(single, double) <= oracle.MAX_ULP
    return 0 if within else f"an error is past {oracle.MAX_ULP} ULP"


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(oracle.IN_FLOAT64):
        sys.exit(f"{', '.join(unknown)}: choose from {', '.join(oracle.IN_FLOAT64)}")
    sys.exit(main(sys.argv[1:] or oracle.IN_FLOAT64))
