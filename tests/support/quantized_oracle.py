"""The contract's quantization formula, in NumPy."""

import numpy as np
import torch

from tests.support import oracle

QUANTIZED = [torch.int8, torch.uint8, torch.int16, torch.int32]
ROUNDINGS = ["half_even", "half_away"]


def along(parameter, axis, rank):
    values = oracle.exact_values(parameter)
    if axis is None or values.ndim != 1:
        return values
    return values.reshape([-1] + [1] * (rank - 1 - axis % rank))


@np.errstate(all="ignore")
def dequantize(q, scale, zero_point):
    difference = (
        q - zero_point.astype(np.float64)
        if q.dtype.kind == "f"
        else q.astype(np.int64) - zero_point
    )
    return scale.astype(np.float32) * difference.astype(np.float32)


@np.errstate(all="ignore")
def quantize(real, scale, zero_point, dtype, quant_min=None, quant_max=None, rounding="half_even"):
    scaled = (real.astype(np.float32) * (np.float32(1) / scale.astype(np.float32))).astype(
        np.float64
    )
    rounded = (
        np.rint(scaled)
        if rounding == "half_even"
        else np.sign(scaled) * np.floor(np.abs(scaled) + 0.5)
    )
    low = torch.iinfo(dtype).min if quant_min is None else quant_min
    high = torch.iinfo(dtype).max if quant_max is None else quant_max
    shifted = np.where(np.isnan(rounded), 0, rounded) + zero_point
    return np.asarray(np.clip(shifted, low, high)).astype(oracle.numpy_dtype(dtype))
