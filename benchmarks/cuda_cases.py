"""The elementwise CUDA cases, and the sizes and targets of all."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
import torch.ao.quantization.fx._decomposed
from torch import Tensor

import torch_elemwise as te
from benchmarks import flow_cases
from benchmarks.case import Case, Function, channels_last, short_name, values
from benchmarks.chains import gpt2_gelu, normalised, rms_norm_tail, rope, swiglu
from benchmarks.gpu_timing import is_simulated

reference = torch.ops.quantized_decomposed
LIMITS = (-128, 127, torch.int8)
X, Y, OUT = (0.021240234375, 19), (0.0377197265625, -3), (0.049072265625, 5)
SIDE, WIDTH, HEAD = 8192, 4096, 128
TARGETS = {"copy": 0.85, "eager": 1.0, "inductor": 1.0}


@dataclass(frozen=True)
class Size:
    """An operand has about as many elements as a square of this side."""

    side: int

    @staticmethod
    def for_this_gpu() -> Size:
        """Gives 16,384 rows of 4,096, or more if as many bytes would fit in the L2 cache."""
        side = HEAD if is_simulated() else SIDE
        while side**2 < torch.cuda.get_device_properties().L2_cache_size:
            side *= 2
        return Size(side)

    @property
    def is_full(self) -> bool:
        return self.side >= SIDE

    def scaled(self, length: int) -> int:
        """Gives the length of a row, which shrinks only for tests. A case's name has it in full."""
        return length * min(self.side, WIDTH) // WIDTH

    def matrix(self, width: int = WIDTH) -> tuple[int, int]:
        """Gives a shape with more rows for a smaller width, so that none fits in the cache."""
        count = self.side**2 // self.scaled(width)
        round_count = count - count % 256  # as batches are, and as suits Inductor's splits
        return round_count or count, self.scaled(width)


def case(
    name: str,
    inputs: Callable[[], Sequence[Tensor]],
    ours: Function,
    function: Function,
    /,
    **targets: float,
) -> Case:
    return Case(f"cuda/{name}", inputs, ours, function, TARGETS | targets, headline=True)


def fused(
    name: str,
    function: Function,
    inputs: Callable[[], Sequence[Tensor]],
    tolerance: float | None = None,
) -> Case:
    """Gives the case of a function under te.fuse, against the function itself."""
    return replace(case(name, inputs, te.fuse(function), function), tolerance=tolerance)


def halves(*shape: int) -> Tensor:
    return values(*shape, dtype=torch.bfloat16)


def of_halves(*shapes: Sequence[int]) -> Callable[[], list[Tensor]]:
    return lambda: [halves(*shape) for shape in shapes]


def arrays(count: float) -> Callable[[Sequence[Tensor]], int]:
    """Gives the traffic of `count` arrays like the first input."""
    return lambda inputs: int(count * inputs[0].nbytes)


def traffic_of_tril(inputs: Sequence[Tensor]) -> int:
    """A square's lower triangle is read, and the whole result is written."""
    (x,) = inputs
    return x.nbytes + len(x) * (len(x) + 1) // 2 * x.itemsize


def float_cases(size: Size, dtype: torch.dtype) -> Iterator[Case]:
    def of(*shapes: Sequence[int]) -> Callable[[], list[Tensor]]:
        return lambda: [values(*shape, dtype=dtype) for shape in shapes]

    side, matrix = size.side, size.matrix()
    name, square, images = short_name(dtype), [side, side], [side // 32, 64, 64, side // 128]
    for kind, inputs in {
        "dense": of(matrix, matrix),
        "row": of(matrix, matrix[1:]),
        "column": of(matrix, [matrix[0], 1]),
        "channel": of(images, [64, 1, 1]),
    }.items():
        yield case(f"add {kind}/{name}", inputs, te.add, torch.add, copy=0.9)
    tril = case(f"tril/{name}", of(square), te.tril, torch.tril, copy=0.9)
    yield replace(tril, traffic=traffic_of_tril)
    yield case(
        f"add transposed/{name}",
        lambda: [*of(square)(), of(square)()[0].t()],
        te.add,
        torch.add,
    )
    if dtype != torch.float16:
        yield case(f"silu/{name}", of(matrix), te.silu, torch.nn.functional.silu)
        yield case(f"gelu/{name}", of(matrix), te.gelu, torch.nn.functional.gelu)
        yield case(
            f"add misaligned/{name}",
            lambda: [x[1:] for x in of([side**2], [side**2])()],
            te.add,
            torch.add,
        )


def octets(*shape: int) -> Tensor:
    return torch.randint(-128, 128, shape, dtype=torch.int8)


def per_tensor(function: Function) -> Function:
    def eager(*inputs: Tensor) -> Tensor:
        pairs = zip(inputs, (X, Y), strict=False)
        reals = [
            reference.dequantize_per_tensor(x, *parameters, *LIMITS) for x, parameters in pairs
        ]
        return reference.quantize_per_tensor(function(*reals), *OUT, *LIMITS)

    return eager


def per_channel(x: Tensor, y: Tensor, scale: Tensor, zero_point: Tensor) -> Tensor:
    x, y = (reference.dequantize_per_channel(q, scale, zero_point, 1, *LIMITS) for q in (x, y))
    return reference.quantize_per_tensor(x + y, *OUT, *LIMITS)


def int8_cases(size: Size) -> Iterator[Case]:
    side, (count, width) = size.side, size.matrix()
    yield case(
        "qadd per tensor",
        lambda: [octets(count, width), octets(count, width)],
        lambda x, y: te.qadd(x, *X, y, *Y, *OUT),
        per_tensor(torch.add),
        eager=5.0,
    )
    yield case(
        "qrelu per tensor",
        lambda: [octets(2 * count, width)],
        lambda x: te.qrelu(x, *X, *OUT),
        per_tensor(torch.relu),
        eager=5.0,
    )
    for layout, arrange, shape in [
        ("NCHW", Tensor.contiguous, [side // 128, 256, 64, side // 128]),
        ("channels-last", channels_last, [max(side**2 // 256**2, 1), 256, 16, 16]),
    ]:
        yield case(
            f"qadd per channel {layout}",
            lambda arrange=arrange, shape=shape: [
                arrange(octets(*shape)),
                arrange(octets(*shape)),
                torch.rand(256) / 20 + 0.02,
                torch.randint(-20, 20, [256]),
            ],
            lambda x, y, scale, zero: te.qadd(x, scale, zero, y, scale, zero, *OUT, axis=1),
            per_channel,
            eager=5.0,
        )


def int8_residual(x: Tensor, y: Tensor) -> Tensor:
    return te.quantize(torch.relu(te.dequantize(x, *X) + te.dequantize(y, *Y)), *OUT)


def fused_cases(size: Size) -> Iterator[Case]:
    side = size.side

    def rope_inputs() -> list[Tensor]:
        x, turned = (halves(1, side, side // 64, 64).transpose(1, 2) for _ in range(2))
        return [x, halves(1, 1, side, 64), turned, halves(1, 1, side, 64)]

    chains: dict[str, tuple[Function, Callable[[], list[Tensor]]]] = {
        "gelu chain": (gpt2_gelu, lambda: [values(side, side)]),
        "swiglu": (swiglu, of_halves(size.matrix(), size.matrix())),
        "rmsnorm tail": (
            rms_norm_tail,
            lambda: [values(side, side), values(side, 1).abs(), halves(side)],
        ),
        "rope": (rope, rope_inputs),
        "scores plus mask": (
            lambda x, mask: x * 0.125 + mask,
            lambda: [values(64, side // 8, side // 8), values(side // 8, side // 8)],
        ),
        "image normalisation": (
            normalised,
            lambda: [values(side, side, 3, dtype=torch.uint8), values(3), torch.rand(3) + 0.5],
        ),
    }
    for name, (chain, inputs) in chains.items():
        yield fused(f"fused {name}", chain, inputs)
    yield case(
        "fused int8 residual",
        lambda: [octets(2 * side, side), octets(2 * side, side)],
        te.fuse(int8_residual),
        per_tensor(lambda x, y: torch.relu(x + y)),
    )


def first_step(step: Function) -> Function:
    """Fixes the count of steps, since Inductor would compile again for each."""
    return lambda *tensors: step(*tensors, 1, flow_cases.LR)


def views_cases(size: Size) -> Iterator[Case]:
    count, width = size.matrix()
    for name, (function, make, _) in flow_cases.FUNCTIONS.items():
        tokens = size.side**2 // 768
        inputs = partial(make, tokens if "RoPE" in name else -(-tokens // 4), torch.bfloat16)
        yield fused(f"views {name}", function, inputs, 1e-2)

    def wide_heads() -> list[Tensor]:
        queries = halves(1, count, width // HEAD, HEAD).transpose(1, 2)
        return [queries, halves(1, 1, count, HEAD), halves(1, 1, count, HEAD)]

    yield fused(f"views RoPE of heads {HEAD}", flow_cases.rope, wide_heads, 1e-2)
    step = flow_cases.adamw_case(count, width)
    ours, eager = first_step(te.fuse(flow_cases.adamw)), first_step(flow_cases.adamw)
    yield replace(
        case("views AdamW step", step.inputs, ours, eager, **step.targets),
        rivals=step.rivals,
        # It reads four arrays, and writes all of them but the gradient.
        traffic=arrays(7),
    )


def cases(size: Size) -> Iterator[Case]:
    for dtype in (torch.float32, torch.float16, torch.bfloat16):
        yield from float_cases(size, dtype)
    for group in (int8_cases, fused_cases, views_cases):
        yield from group(size)
