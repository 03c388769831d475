"""The block formats from their definitions: tables of each code's value, searched in float64."""

import itertools
import math

import numpy as np
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
E8M0, E2M1 = torch.float8_e8m0fnu, torch.float4_e2m1fn_x2
F32 = np.float32


def _table(exponent_bits, mantissa_bits):
    """The values of the codes without a sign, as if none were infinity or NaN."""
    bias = 2 ** (exponent_bits - 1) - 1
    return np.array(
        [
            (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (max(exponent, 1) - bias)
            for exponent in range(2**exponent_bits)
            for mantissa in range(2**mantissa_bits)
        ]
    )


SIZES = {E4M3: _table(4, 3), E5M2: _table(5, 2), E2M1: _table(2, 1)}
LAST_FINITE = {E4M3: 126, E5M2: 123, E2M1: 7}
# The data's dtype, the largest value, the scale's dtype, and the default block.
FORMATS = {
    "int8": (torch.int8, 127, torch.float32, -1),
    "int4": (torch.uint8, 7, torch.float32, -1),
    "uint4": (torch.uint8, 15, torch.float32, -1),
    "fp8_e4m3": (E4M3, 448, torch.float32, -1),
    "fp8_e5m2": (E5M2, 57344, torch.float32, -1),
    "mxfp8": (E4M3, 448, E8M0, 32),
    "mxfp4": (E2M1, 6, E8M0, 32),
    "nvfp4": (E2M1, 6, E4M3, 16),
}
LEAST = {"int8": -128, "int4": -8, "uint4": 0}
COMPUTED = [name for name in FORMATS if name != "uint4"]


def decoded(codes, dtype):
    codes = np.asarray(codes, np.int64)
    if dtype == E8M0:
        return np.where(codes == 255, np.nan, 2.0 ** (codes - 127.0))
    sizes = SIZES[dtype].copy()
    sizes[LAST_FINITE[dtype] + 1 :] = np.nan
    if dtype == E5M2:
        sizes[124] = np.inf
    return np.concatenate([sizes, -sizes])[codes]


def encoded(x, dtype, overflows=False):
    x = np.asarray(x, np.float64)
    sizes = SIZES[dtype][: LAST_FINITE[dtype] + 1 + overflows]
    size = np.minimum(np.nan_to_num(np.abs(x), nan=0), sizes[-1])
    above = np.maximum(np.searchsorted(sizes, size), 1)
    over, under = sizes[above] - size, size - sizes[above - 1]
    codes = above - ((under < over) | ((under == over) & (above % 2 == 1)))
    codes += np.signbit(x) * len(SIZES[dtype])
    return np.where(np.isnan(x), 0 if dtype == E2M1 else 127, codes)


def values_of(x):
    """A tensor's elements in float64, with pairs taken apart."""
    x = x.detach().cpu().contiguous()
    if x.dtype not in (E4M3, E5M2, E8M0, E2M1):
        return x.double().numpy()
    codes = x.flatten().view(torch.uint8).view(x.shape).numpy()
    return decoded(nibbles(codes) if x.dtype == E2M1 else codes, x.dtype)


def nibbles(data):
    pairs = np.stack([data % 16, data // 16], -1).astype(np.int64)
    return pairs.reshape(*data.shape[:-1], 2 * data.shape[-1])


def levels_of(data, format):
    if format in ("int4", "uint4"):
        codes = nibbles(data.cpu().numpy())
        return (codes if format == "uint4" else (codes + 8) % 16 - 8).astype(np.float64)
    return values_of(data)


def blocks_of(shape, format, block):
    """The index of each block's scale, and the slices of its elements."""
    block = FORMATS[format][3] if block is None else block
    lengths = [block] if isinstance(block, int) else list(block)
    lengths = [1] * (len(shape) - len(lengths)) + lengths
    lengths = [size if n == -1 else n for n, size in zip(lengths, shape, strict=True)]
    counts = [-(-size // n) for n, size in zip(lengths, shape, strict=True)]
    return counts, [
        (at, tuple(slice(i * n, i * n + n) for i, n in zip(at, lengths, strict=True)))
        for at in itertools.product(*map(range, counts))
    ]


def _computed_scale(amax, format, g):
    _, largest, dtype, _ = FORMATS[format]
    if not np.isfinite(amax):
        return F32(np.nan)
    if dtype == E8M0:
        power = math.frexp(amax)[1] - math.frexp(largest)[1] if amax else -127
        return F32(2.0 ** max(power, -127))
    if dtype == E4M3:
        return F32(decoded(encoded(max(amax / F32(6) / g, 2**-6), E4M3), E4M3))
    return max(amax / F32(largest), F32(2**-126))


@np.errstate(all="ignore")
def quantized(x, format, block=None, scale=None, zero_point=None, tensor_scale=None):
    """The levels before the zero point is taken off, the scales, and the real values."""
    dtype, largest, _, _ = FORMATS[format]
    x = x.detach().cpu().float().numpy()
    counts, blocks = blocks_of(x.shape, format, block)
    g = max(F32(1 if tensor_scale is None else float(tensor_scale)), F32(2**-120))
    zero_points = np.broadcast_to(0 if zero_point is None else np.asarray(zero_point), counts)
    scales = np.empty(counts, F32)
    if scale is not None:
        scales[...] = values_of(scale) if isinstance(scale, torch.Tensor) else scale
    levels, reals = np.empty(x.shape), np.empty(x.shape, F32)
    for at, elements in blocks:
        if scale is None:
            scales[at] = _computed_scale(np.abs(x[elements]).max(), format, g)
        own = scales[at]
        scaled = x[elements] * (F32(1) / g / own) if format == "nvfp4" else x[elements] / own
        if format in LEAST:
            rounded = np.where(np.isnan(scaled), 0, np.rint(scaled)) + zero_points[at]
            levels[elements] = np.clip(rounded, LEAST[format], largest) + 0.0
        else:
            levels[elements] = decoded(encoded(scaled, dtype), dtype)
        reals[elements] = (levels[elements] - zero_points[at]).astype(F32) * (g * own)
    return levels, scales, reals


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected)
    is_number = ~np.isnan(expected)
    np.testing.assert_array_equal(np.signbit(found)[is_number], np.signbit(expected)[is_number])


def every_half(dtype):
    return torch.arange(-(2**15), 2**15).short().view(dtype)


def spread_values(*shape, seed=0):
    """Rows whose sizes differ widely."""
    generator = torch.Generator().manual_seed(seed)
    sizes = 2 ** torch.randint(-6, 7, (*shape[:-1], 1), generator=generator).float()
    return torch.randn(shape, generator=generator) * sizes
