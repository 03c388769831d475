"""Numba, on the loops that one would write for the kernels that need no exponential."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numba
import numpy as np
import torch
from numba import prange
from numpy import float32, ndarray
from torch import Tensor

from benchmarks.case import NO_KERNEL, Call, Function, Unavailable
from benchmarks.kernels import HEAD, NORM_EPS

VERSION = numba.__version__

# Left to choose, it would take TBB only when OpenVINO has loaded that.
numba.config.THREADING_LAYER = "omp"


def rms_norm(x: ndarray, weight: ndarray, out: ndarray) -> None:
    rows, length = x.shape
    for row in prange(rows):
        squares = float32(0)
        for i in range(length):
            squares += x[row, i] * x[row, i]
        scale = float32(1 / np.sqrt(squares / length + NORM_EPS))
        for i in range(length):
            out[row, i] = x[row, i] * scale * weight[i]


def add_rms_norm(
    x: ndarray, residual: ndarray, weight: ndarray, out: ndarray, hidden: ndarray
) -> None:
    rows, length = x.shape
    for row in prange(rows):
        squares = float32(0)
        for i in range(length):
            added = x[row, i] + residual[row, i]
            hidden[row, i] = added
            squares += added * added
        scale = float32(1 / np.sqrt(squares / length + NORM_EPS))
        for i in range(length):
            out[row, i] = hidden[row, i] * scale * weight[i]


def layer_norm(x: ndarray, weight: ndarray, bias: ndarray, out: ndarray) -> None:
    rows, length = x.shape
    for row in prange(rows):
        total = float32(0)
        for i in range(length):
            total += x[row, i]
        mean = total / float32(length)
        squares = float32(0)
        for i in range(length):
            centred = x[row, i] - mean
            squares += centred * centred
        scale = float32(1 / np.sqrt(squares / length + NORM_EPS))
        for i in range(length):
            out[row, i] = (x[row, i] - mean) * scale * weight[i] + bias[i]


def rope(q: ndarray, cos: ndarray, sin: ndarray, out: ndarray) -> None:
    half = HEAD // 2
    for head in prange(q.shape[1]):
        for token in range(q.shape[2]):
            source, target = q[0, head, token], out[0, head, token]
            cosines, sines = cos[0, 0, token], sin[0, 0, token]
            for i in range(half):
                target[i] = source[i] * cosines[i] - source[half + i] * sines[i]
            for i in range(half):
                target[half + i] = (
                    source[half + i] * cosines[half + i] + source[i] * sines[half + i]
                )


LOOPS = {loop.__name__: loop for loop in (rms_norm, add_rms_norm, layer_norm, rope)}


@functools.cache
def compiled(name: str, parallel: bool) -> Function:
    """Lets sums be reordered and divisions go unchecked, so that the loops vectorize."""
    return numba.njit(LOOPS[name], parallel=parallel, fastmath=True, error_model="numpy")


def prepare(name: str, operands: Sequence[Tensor]) -> Call:
    if name not in LOOPS or operands[0].dtype != torch.float32:
        raise Unavailable(NO_KERNEL)
    threads = torch.get_num_threads()
    if threads > 1:
        numba.set_num_threads(threads)
        torch.set_num_threads(threads)  # starting Numba's pool sets OpenMP's count to every core
    outputs = [torch.zeros_like(operands[0]) for _ in range(2 if name == "add_rms_norm" else 1)]
    arrays = [x.numpy() for x in (*operands, *outputs)]
    return Call(functools.partial(compiled(name, threads > 1), *arrays), lambda _: outputs)
