"""te.fuse on functions with views, cat and writes: an optimizer step, RoPE and gates."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor

import torch_elemwise as te
from benchmarks.case import Case, Function, Runner, short_name, values

LR, BETA1, BETA2, EPS, DECAY = 1e-3, 0.9, 0.999, 1e-8, 0.01


def adamw(p: Tensor, grad: Tensor, mean: Tensor, square: Tensor, step: int, lr: float) -> Tensor:
    p.mul_(1 - lr * DECAY)
    mean.lerp_(grad, 1 - BETA1)
    square.mul_(BETA2).addcmul_(grad, grad, value=1 - BETA2)
    denominator = (square.sqrt() / (1 - BETA2**step) ** 0.5).add_(EPS)
    return p.addcdiv_(mean, denominator, value=-lr / (1 - BETA1**step))


def rope(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = q.shape[-1] // 2
    return q * cos + torch.cat((-q[..., half:], q[..., :half]), dim=-1) * sin


def interleaved_rope(q: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return q * cos + torch.stack((-q[..., 1::2], q[..., ::2]), dim=-1).flatten(-2) * sin


def chunked_swiglu(x: Tensor) -> Tensor:
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def lstm_gates(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    keep, forget, new, show = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + keep.sigmoid() * new.tanh()
    return show.sigmoid() * cell.tanh(), cell


def rope_inputs(tokens: int, dtype: torch.dtype) -> list[Tensor]:
    q = values(1, tokens, 12, 64, dtype=dtype).transpose(1, 2)
    return [q, *[values(1, 1, tokens, 64, dtype=dtype) for _ in ("cos", "sin")]]


# Each with its inputs for a number of tokens and a dtype, and how many of those need a gradient.
FUNCTIONS: dict[str, tuple[Function, Callable[[int, torch.dtype], list[Tensor]], int]] = {
    "RoPE": (rope, rope_inputs, 1),
    "interleaved RoPE": (interleaved_rope, rope_inputs, 1),
    "chunked SwiGLU": (chunked_swiglu, lambda t, dtype: [values(1, t, 2 * 1536, dtype=dtype)], 1),
    "LSTM gates": (
        lstm_gates,
        lambda t, dtype: [values(t, n * 768, dtype=dtype) for n in (4, 1)],
        2,
    ),
}


def with_gradients(
    function: Function, inputs: Callable[[], list[Tensor]], count: int
) -> list[Tensor]:
    tensors = inputs()
    result = function(*tensors)
    gradient = torch.randn_like(result[0] if isinstance(result, tuple) else result)
    return [gradient, *[x.requires_grad_(i < count) for i, x in enumerate(tensors)]]


class Stepping:
    """Calls an optimizer's step with a count that goes up at each call, as in training."""

    def __init__(self, step: Function) -> None:
        self.step, self.count = step, 0

    def __call__(self, *tensors: Tensor) -> Tensor:
        self.count += 1
        return self.step(*tensors, self.count, LR)


def pytorchs_adamw(inputs: Sequence[Tensor], is_fused: bool) -> Runner:
    p, p.grad, mean, square = inputs
    optimizer = torch.optim.AdamW([p], LR, (BETA1, BETA2), EPS, DECAY, fused=is_fused)
    step = torch.zeros((), device=p.device if is_fused else "cpu")
    optimizer.state[p] = {"step": step, "exp_avg": mean, "exp_avg_sq": square}
    return lambda: optimizer.step() or p


def adamw_case(*shape: int) -> Case:
    ours, eager = Stepping(te.fuse(adamw)), Stepping(adamw)

    def inputs() -> list[Tensor]:
        ours.count = eager.count = 0  # an earlier timing has left them apart
        return [*[values(*shape) for _ in range(3)], values(*shape).abs()]

    return Case(
        f"views/AdamW step {'x'.join(map(str, shape))}",
        inputs,
        ours,
        eager,
        {"AdamW": 2.5, "AdamW(fused=True)": 1},
        compiled=False,
        rivals={
            "AdamW": partial(pytorchs_adamw, is_fused=False),
            "AdamW(fused=True)": partial(pytorchs_adamw, is_fused=True),
        },
    )


def cases() -> Iterator[Case]:
    for shape in ([768], [768, 768], [4096, 4096]):
        yield adamw_case(*shape)
    targets = {"eager": 0.9, "inductor": 0.9}
    for name, (function, make, count) in FUNCTIONS.items():
        for dtype, tokens in itertools.product((torch.float32, torch.bfloat16), (1, 128, 1000)):
            title, inputs = f"{name} T={tokens}/{short_name(dtype)}", partial(make, tokens, dtype)
            case = partial(Case, ours=te.fuse(function), eager=function, targets=targets)
            tolerance = 1e-5 if dtype == torch.float32 else 1e-2
            yield case(f"views/{title}", inputs, tolerance=tolerance)
            trained = partial(with_gradients, function, inputs, count)
            yield case(f"views/train {title}", trained, tolerance=tolerance, trains=True)
