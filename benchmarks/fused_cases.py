"""te.fuse on chains from real models, at decode, prefill and larger sizes."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Case, Function, channels_last, values
from benchmarks.chains import CHAINS, normalised


def fused(
    name: str, function: Function, op_count: int, inputs: Callable[[], Sequence[Tensor]]
) -> Case:
    with torch.device("meta"):
        elements = max(x.numel() for x in inputs())
    targets = {"eager": 0.95, "inductor": 0.9}
    if op_count >= 5 and elements >= 2**18:
        targets["eager"] = 2.5
    elif op_count >= 5 and name.endswith("T=1"):
        targets = {"eager": 2, "inductor": 4}
    return Case(f"fused/{name}", inputs, te.fuse(function), function, targets)


def pt2e_residual(x: Tensor, q: Tensor) -> Tensor:
    total = torch.relu(x + (q.float() - 19) * 0.0625)
    return torch.clamp(torch.round(total * 16.0) - 128, -128, 127).to(torch.int8)


def hashed(keys: Tensor, seed: Tensor) -> Tensor:
    mixed = (keys ^ seed) * 0x2545F4914F6CDD1D
    mixed = (mixed ^ (mixed >> 29)) + keys
    return (mixed ^ (mixed << 17)) & 0xFFFFFFFF


def leapfrog(position: Tensor, speed: Tensor) -> Tensor:
    half_step = speed - 0.005 * position * (1 + position * position)
    return position + 0.01 * half_step


def cases() -> Iterator[Case]:
    for chain in CHAINS:
        for tokens in (1, 128, 1000):
            inputs = partial(chain.inputs, tokens)
            yield fused(f"{chain.name} T={tokens}", chain.function, chain.op_count, inputs)
    yield Case(
        "fused/GPT-2 GELU, traced at every call",
        partial(CHAINS[0].inputs, 1),
        lambda x: te.fuse(CHAINS[0].function)(x),
        CHAINS[0].function,
        {},
        compiled=False,
    )
    yield fused(
        "table of an int8 input",
        lambda q: torch.tanh(torch.nn.functional.gelu((q.float() - 3) * 0.05)),
        5,
        lambda: [values(1, 256, 56, 56, dtype=torch.int8)],
    )
    yield fused(
        "scaled scores plus mask",
        lambda scores, mask: scores / math.sqrt(64) + mask,
        2,
        lambda: [values(1, 12, 128, 128), values(1, 1, 128, 128)],
    )
    yield fused(
        "clamped blend by a row",
        lambda a, b, t: torch.clamp(a + (b - a) * t, -1, 1) * 0.5 + 0.5,
        6,
        lambda: [values(300, 1000), values(300, 1000), values(1000)],
    )
    yield fused(
        "image normalisation",
        normalised,
        3,
        lambda: [values(8, 224, 224, 3, dtype=torch.uint8), values(3), values(3).abs() + 1],
    )
    for rows in (32, 256):
        for name, function, dtype in [
            ("int64 hash", hashed, torch.int64),
            ("float64 leapfrog", leapfrog, torch.float64),
        ]:
            yield fused(
                f"{name} {rows}x1024",
                function,
                7,
                lambda rows=rows, dtype=dtype: [values(rows, 1024, dtype=dtype) for _ in "xy"],
            )
    for title, layout in [("", Tensor.contiguous), (" channels-last", channels_last)]:
        for shape in ([1, 256, 56, 56], [1, 2048, 7, 7]):
            size = "x".join(map(str, shape)) + title
            yield fused(
                f"add and ReLU {size}",
                lambda x, y: torch.relu(x + y),
                2,
                lambda s=shape, lay=layout: [lay(values(*s)) for _ in "xy"],
            )
            yield fused(
                f"int8 residual {size}",
                pt2e_residual,
                10,
                lambda s=shape, lay=layout: [lay(values(*s)), lay(values(*s, dtype=torch.int8))],
            )
