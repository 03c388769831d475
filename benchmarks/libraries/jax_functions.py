"""JAX, on the kernels written in jax.numpy and compiled by jax.jit."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence

import jax
import jax.extend.backend
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import Tensor

from benchmarks import kernels
from benchmarks.case import NO_KERNEL, Call, Function, Unavailable, short_name
from benchmarks.kernels import ADAM_EPS, BETA1, BETA2, DECAY, KERNELS, LR, STEP

VERSION = jax.__version__

# Handing each call to another thread would only add to its time.
jax.config.update("jax_cpu_enable_async_dispatch", False)


def gelu(x: Array) -> Array:
    return 0.5 * x * (1 + jnp.tanh(kernels.GELU_SCALE * (x + kernels.GELU_CUBIC * x**3)))


def swiglu(gate: Array, up: Array) -> Array:
    return jax.nn.silu(gate) * up


def rope(q: Array, cos: Array, sin: Array) -> Array:
    half = kernels.HEAD // 2
    return q * cos + jnp.concatenate([-q[..., half:], q[..., :half]], -1) * sin


def over_root_mean_square(x: Array) -> Array:
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + kernels.NORM_EPS)


def standardized(x: Array) -> Array:
    return over_root_mean_square(x - x.mean(-1, keepdims=True))


def rms_norm(x: Array, weight: Array) -> Array:
    return over_root_mean_square(x) * weight


def add_rms_norm(x: Array, residual: Array, weight: Array) -> tuple[Array, Array]:
    hidden = x + residual
    return rms_norm(hidden, weight), hidden


def layer_norm(x: Array, weight: Array, bias: Array) -> Array:
    return standardized(x) * weight + bias


def group_norm_silu(image: Array, weight: Array, bias: Array) -> Array:
    groups = standardized(image.reshape(kernels.GROUPS, -1))
    weight, bias = weight.reshape(-1, 1, 1), bias.reshape(-1, 1, 1)
    return jax.nn.silu(groups.reshape(image.shape) * weight + bias)


def masked_softmax(scores: Array, mask: Array) -> Array:
    return jax.nn.softmax(scores * kernels.SCORE_SCALE + mask)


def cross_entropy(logits: Array, target: Array) -> Array:
    chosen = jnp.take_along_axis(logits, target[:, None], -1).squeeze(-1)
    return jnp.mean(jax.nn.logsumexp(logits, -1) - chosen)


def to_int8(x: Array) -> tuple[Array, Array]:
    scale = jnp.max(jnp.abs(x), -1, keepdims=True) / 127
    return jnp.round(x / scale).astype(jnp.int8), scale


def adamw(p: Array, grad: Array, mean: Array, square: Array) -> tuple[Array, Array, Array]:
    mean += (1 - BETA1) * (grad - mean)
    square = BETA2 * square + (1 - BETA2) * grad * grad
    root = jnp.sqrt(square) / math.sqrt(1 - BETA2**STEP)
    return (1 - LR * DECAY) * p - LR / (1 - BETA1**STEP) * mean / (root + ADAM_EPS), mean, square


FUNCTIONS: dict[str, Function] = {
    "gelu": gelu,
    "swiglu": swiglu,
    "rope": rope,
    "rms_norm": rms_norm,
    "add_rms_norm": add_rms_norm,
    "layer_norm": layer_norm,
    "group_norm_silu": group_norm_silu,
    "softmax": jax.nn.softmax,
    "masked_softmax": masked_softmax,
    "cross_entropy": cross_entropy,
    "to_int8": to_int8,
    "adamw": adamw,
}


@functools.cache
def device_with(threads: int) -> jax.Device:
    """Starts a backend for each thread count, since a backend's pool cannot be resized."""
    os.environ["PJRT_NPROC"] = str(threads)
    jax.extend.backend.clear_backends()
    return jax.devices("cpu")[0]


def to_jax(x: Tensor, device: jax.Device) -> Array:
    """Copies a tensor into memory that JAX owns, and so may update in place."""
    if x.is_floating_point():
        array = x.float().numpy().astype(jnp.dtype(short_name(x.dtype)))
    else:
        array = x.int().numpy()
    return jax.device_put(array, device).copy()


def to_torch(arrays: Sequence[Array]) -> list[Tensor]:
    return [
        torch.from_numpy(np.array(x, np.float32)).to(getattr(torch, x.dtype.name)) for x in arrays
    ]


def in_float32(function: Function) -> Function:
    """Makes a function round only its results to the dtype of its inputs, as ours does."""

    def run(*operands: Array) -> list[Array]:
        dtype = operands[0].dtype
        results = function(*[x.astype(jnp.float32) if x.dtype == dtype else x for x in operands])
        results = results if isinstance(results, tuple) else [results]
        return [x if function is to_int8 else x.astype(dtype) for x in results]

    return run


def with_backward(forward: Function) -> Function:
    """Returns the result before the gradients, or the compiler would not compute it."""

    def run(gradient: Array, *operands: Array) -> list[Array]:
        results, pull_back = jax.vjp(forward, *operands)
        return [*results, *pull_back([gradient])]

    return run


def prepare(name: str, operands: Sequence[Tensor], vector_bits: int | None = None) -> Call:
    formula = FUNCTIONS.get(name.removeprefix("train_"))
    if formula is None:
        raise Unavailable(NO_KERNEL)
    threads, trains = torch.get_num_threads(), KERNELS[name].trains
    options = {"xla_cpu_multi_thread_eigen": threads > 1}
    if vector_bits:
        options["xla_cpu_prefer_vector_width"] = vector_bits
    function = with_backward(in_float32(formula)) if trains else in_float32(formula)
    # Donated arrays are updated in place.
    donated = (0, 2, 3) if name == "adamw" else ()
    compiled = jax.jit(function, donate_argnums=donated, compiler_options=options)
    arrays = [to_jax(x, device_with(threads)) for x in operands]

    def run() -> list[Array]:
        results = compiled(*arrays)
        results[0].block_until_ready()  # all become ready together
        if donated:
            arrays[0], arrays[2], arrays[3] = results
        return results

    return Call(run, lambda results: to_torch(results[1:] if trains else results))
