"""The elementwise and triangle cases."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Case, Function, channels_last, short_name, values
from torch_elemwise._ir.table import OPS

f16, bf16, f32, f64 = torch.float16, torch.bfloat16, torch.float32, torch.float64
FLOATS = [f32, f64, f16, bf16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SIZE = 2**19
ODD_SIZE = 524_309

# Where it is neither torch.<name> nor F.<name>.
EAGER: dict[str, Function] = {
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "add_relu": lambda x, y: torch.add(x, y).relu_(),
    "add_sigmoid": lambda x, y: torch.add(x, y).sigmoid_(),
    "add_tanh": lambda x, y: torch.add(x, y).tanh_(),
    "add_hardswish": lambda x, y: F.hardswish(x + y, inplace=True),
    "mul_add": lambda x, y, z: torch.addcmul(z, x, y),
}
DIVIDING = ("div", "reciprocal", "sqrt")
FLOAT32_TARGETS = {"exp": 1.7, "sigmoid": 1.7, "silu": 1.7, "tanh": 3, "gelu_tanh": 3.5}


def eager_op(name: str) -> Function:
    return EAGER.get(name) or getattr(torch, name, None) or getattr(F, name)


def op_inputs(name: str, dtype: torch.dtype, size: int = ODD_SIZE) -> list[Tensor]:
    inputs = [values(size, dtype=dtype) for _ in range(OPS[name].arity)]
    if name in ("sqrt", "rsqrt", "log", "log1p", "log2", "log10", "acosh", "pow"):
        inputs[0] = inputs[0].abs() + 1
    if name in ("asin", "acos", "atanh", "erfinv"):
        inputs[0] = inputs[0].tanh()
    if name.endswith("_shift") or (name == "pow" and dtype in INTEGERS):
        inputs[1] %= 6
    if name == "where":
        inputs[0] = values(size, dtype=torch.bool)
    return inputs


def every_op_and_dtype() -> Iterator[Case]:
    for name, op in OPS.items():
        if op.family in ("triangle", "conversion") or op.family.startswith("quant"):
            continue
        dtypes = FLOATS * (op.family != "bits") + INTEGERS * (op.domain != "float")
        if op.family == "logic" or name in ("add", "mul", "eq", "where"):
            dtypes.append(torch.bool)
        for dtype in dtypes:
            target = FLOAT32_TARGETS.get(name) if dtype == f32 else None
            # Halves are converted, and a test such as isinf never reads integers.
            is_read_as_it_is = dtype in (f32, f64) or (dtype not in FLOATS and op.family != "test")
            yield Case(
                f"op/{name}/{short_name(dtype)}",
                partial(op_inputs, name, dtype),
                getattr(te, name),
                eager_op(name),
                {"eager": target or (0.95 if op.version == 1 else 1)},
                headline=name in ("add", "tanh") and dtype == f32,
                memory_bound=op.is_cheap and name not in DIVIDING and is_read_as_it_is,
            )


def casts() -> Iterator[Case]:
    u8, i32, i64 = torch.uint8, torch.int32, torch.int64
    pairs = [(f32, other) for other in (f16, bf16, f64, u8, i32, i64, torch.bool)]
    for source, target in [*pairs, *(pair[::-1] for pair in pairs), (i64, i32), (f16, bf16)]:
        yield Case(
            f"cast/{short_name(source)} to {short_name(target)}",
            lambda dtype=source: [(torch.rand(SIZE) * 100).floor().to(dtype)],
            lambda x, dtype=target: te.cast(x, dtype),
            lambda x, dtype=target: x.to(dtype),
        )


def call(
    title: str,
    name: str,
    inputs: Callable[[], Sequence[Tensor]],
    *numbers: float,
    target: float = 0.95,
    **options: bool,
) -> Case:
    ours, eager = getattr(te, name), eager_op(name)
    return Case(
        title,
        inputs,
        (lambda *tensors: ours(*tensors, *numbers)) if numbers else ours,
        (lambda *tensors: eager(*tensors, *numbers)) if numbers else eager,
        {"eager": target},
        **options,
    )


def shaped(*shapes: Sequence[int], dtype: torch.dtype = f32) -> Callable[[], list[Tensor]]:
    return lambda: [values(*shape, dtype=dtype) for shape in shapes]


def numbers_and_mixed_dtypes() -> Iterator[Case]:
    for dtype in (f32, bf16):
        rows = [("mul", 0.3), ("div", 0.3), ("gt", 0.5), ("clamp", 0.0, 6.0)]
        for name, *numbers in [*rows, *(("pow", power) for power in (2, 3, 0.5, -1, -0.5, 1.7))]:
            yield call(
                f"number/{name} {' '.join(map(str, numbers))}/{short_name(dtype)}",
                name,
                lambda dtype=dtype: [values(SIZE, dtype=dtype).abs() + 0.125],
                *numbers,
            )
    yield Case("number/1 - x/float32", shaped([SIZE]), lambda x: te.sub(1, x), lambda x: 1 - x)
    for pair in [(f32, f16), (f32, torch.int64), (torch.int32, torch.int64), (bf16, torch.bool)]:
        yield call(
            f"mixed/{' * '.join(map(short_name, pair))}",
            "mul",
            lambda pair=pair: [values(SIZE, dtype=dtype) for dtype in pair],
        )


def layouts() -> Iterator[Case]:
    for inner in (2, 3, 4, 8, 24, 49, 197, 1024):
        rows, target = SIZE // inner, 3 if inner <= 8 else 0.95
        for kind, other in [("row", [inner]), ("column", [rows, 1])]:
            yield call(
                f"broadcast/{kind} of (N,{inner})",
                "add",
                shaped([rows, inner], other),
                target=target,
                headline=(kind, inner) == ("row", 3),
            )
    yield call("broadcast/outer product", "mul", shaped([700, 1], [750]))
    yield call("broadcast/one-element tensor", "mul", shaped([SIZE], [1]))
    yield call(
        "broadcast/(N,3,3) with (N,1,3)",
        "mul",
        shaped([SIZE // 9, 3, 3], [SIZE // 9, 1, 3]),
        target=3,
    )
    for shape, other in [
        ([37, 113, 59], [113, 1]),
        ([37, 113, 59], [37, 1, 59]),
        ([5, 67, 29, 31], [67, 1, 1]),
        ([7, 11, 13, 17, 19], [7, 1, 13, 1, 19]),
    ]:
        title = " with ".join("x".join(map(str, sizes)) for sizes in (shape, other))
        yield call(f"broadcast/{title}", "mul", shaped(shape, other))
    for side in (724, 1000, 1024):
        for dtype in (f32, bf16):
            yield call(
                f"transposed/{side}x{side}/{short_name(dtype)}",
                "add",
                lambda n=side, d=dtype: [values(n, n, dtype=d), values(n, n, dtype=d).t()],
                target=2,
                headline=(side, dtype) == (1000, f32),
            )
    yield call(
        "transposed/NCHW with channels-last",
        "add",
        lambda: [values(1, 256, 56, 56), channels_last(values(1, 256, 56, 56))],
        target=2,
    )
    for step in (2, 5):
        yield call(
            f"strided/every {step}", "add", lambda s=step: [values(2**18), values(2**18 * s)[::s]]
        )
    yield call("strided/3 of 4 channels", "mul", lambda: [values(2**17, 4)[:, :3]], 2.0)
    yield Case(
        "in place/(N,197) += row",
        shaped([SIZE // 197, 197], [197]),
        lambda x, y: te.add(x, y, out=x),
        lambda x, y: x.add_(y),
    )


def triangles() -> Iterator[Case]:
    shapes = [([1024, 1024], f32), ([701, 643], f32), ([32, 128, 128], f32), ([2**15, 4, 4], f32)]
    for shape, dtype in [*shapes, ([1024, 1024], bf16), ([1024, 1024], torch.bool)]:
        for name in ("tril", "triu"):
            yield call(
                f"triangle/{name} {'x'.join(map(str, shape))}/{short_name(dtype)}",
                name,
                shaped(shape, dtype=dtype),
                target=2.5,
                headline=(name, shape[0], dtype) == ("tril", 1024, f32),
            )
    yield call("triangle/tril transposed", "tril", lambda: [values(1000, 1000).t()], target=2.5)


def sizes() -> Iterator[Case]:
    yield call("size/add, 64 MiB", "add", shaped([2**24], [2**24]), target=2.5)
    yield call("size/neg, 256 MiB", "neg", shaped([2**26]), target=2.5)
    out = torch.empty(2**24)
    yield Case(
        "size/add with out=, 64 MiB",
        shaped([2**24], [2**24]),
        partial(te.add, out=out),
        torch.add,
        {"eager out=": 0.95},
        rivals={"eager out=": lambda inputs: partial(torch.add, *inputs, out=out)},
        memory_bound=True,
    )
    # From a size that no second thread helps to ten times the usual one.
    for name in ("add", "sigmoid"):
        for size in (1_009, 10_007, 50_021, 131_101, 1_048_583, 5_242_883):
            inputs, is_large = partial(op_inputs, name, f32, size), size > 2**17
            yield call(
                f"size/{name}, {size} elements",
                name,
                inputs,
                memory_bound=is_large and name == "add",
            )
    yield call("size/te.add, 16 elements", "add", shaped([16], [16]), target=0.8)
    yield Case(
        "size/torch.ops add, 16 elements",
        shaped([16], [16]),
        torch.ops.elemwise.add,
        torch.ops.aten.add,
        {"eager": 0.9},
        compiled=False,
    )


def heads() -> Tensor:
    return values(1, 128, 9, 64, dtype=bf16).transpose(1, 2)


def model_shapes() -> Iterator[Case]:
    """From distilgpt2, SmolLM2-135M and ResNet-50, at decode and prefill."""
    for tokens in (1, 128):
        yield call(f"model/GELU T={tokens}", "gelu_tanh", shaped([1, tokens, 3072]))
        yield call(f"model/SwiGLU silu T={tokens}", "silu", shaped([1, tokens, 1536], dtype=bf16))
        yield call(
            f"model/RMSNorm scale T={tokens}", "mul", shaped([1, tokens, 576], [1, tokens, 1])
        )
        for width, dtype in [(768, f32), (576, bf16)]:
            shape = [1, tokens, width]
            yield call(
                f"model/residual {short_name(dtype)} T={tokens}",
                "add",
                shaped(shape, shape, dtype=dtype),
            )
    yield call("model/RoPE product", "mul", lambda: [heads(), values(1, 1, 128, 64, dtype=bf16)])
    yield call("model/RoPE half slice", "neg", lambda: [heads()[..., 32:]])
    for shape in ([1, 256, 56, 56], [1, 2048, 7, 7]):
        title = f"model/add and ReLU {'x'.join(map(str, shape))}"
        yield call(title, "add_relu", shaped(shape, shape))
        yield call(
            f"{title} channels-last",
            "add_relu",
            lambda s=shape: [channels_last(values(*s)) for _ in "xy"],
        )
    yield call(
        "model/mask by comparison", "le", shaped([1, 1, 1, 128], [1, 1, 128, 1], dtype=torch.int64)
    )
    yield Case(
        "model/scaled scores plus mask",
        shaped([1, 12, 128, 128], [1, 1, 128, 128]),
        lambda scores, mask: te.mul_add(scores, 0.125, mask),
        lambda scores, mask: torch.add(mask, scores, alpha=0.125),
    )
    yield Case(
        "model/causal mask",
        lambda: [values(1, 12, 128, 128), torch.ones(128, 128, dtype=torch.bool).triu(1)],
        lambda scores, _: te.tril(scores, fill=-math.inf),
        lambda scores, future: scores.masked_fill(future, -math.inf),
        {"eager": 2.5},
    )
    yield Case(
        "model/image normalisation",
        lambda: [values(8, 224, 224, 3, dtype=torch.uint8), values(3), values(3)],
        te.mul_add,
        EAGER["mul_add"],
        {"eager": 3},
    )


def cases() -> Iterator[Case]:
    for group in (
        every_op_and_dtype,
        casts,
        numbers_and_mixed_dtypes,
        layouts,
        triangles,
        sizes,
        model_shapes,
    ):
        yield from group()
