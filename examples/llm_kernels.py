"""The row kernels of a language model, each from its plain formula: checked, and then timed.

python examples/llm_kernels.py [--tokens 128] [--device cpu]
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_elemwise as te


def rms_norm(x: Tensor, weight: Tensor) -> Tensor:
    wide = x.float()
    return weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def add_rms_norm(x: Tensor, residual: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    hidden = x + residual
    return rms_norm(hidden, weight), hidden


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    return (x - mean) * torch.rsqrt(variance + 1e-5) * weight + bias


def qk_norm_and_rope(q: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    q = rms_norm(q, weight).transpose(1, 2)
    first, second = q.chunk(2, -1)
    return q * cos + torch.cat((-second, first), -1) * sin


def causal_softmax(scores: Tensor) -> Tensor:
    is_visible = torch.ones_like(scores, dtype=torch.bool).tril()
    return torch.where(is_visible, scores * 0.125, -torch.inf).softmax(-1)


def cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    capped = torch.tanh(logits / 30) * 30
    return F.cross_entropy(capped, targets)


def rms_norm_to_fp8(x: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    return te.quantize_blocks(rms_norm(x, weight), "fp8_e4m3", 128)


def swiglu_to_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    gate, up = x.chunk(2, -1)
    return te.quantize_blocks(F.silu(gate) * up, "nvfp4")


def check(function: Callable[..., Any], found: Any, expected: Any) -> None:
    formats = {rms_norm_to_fp8: ("fp8_e4m3", 128), swiglu_to_nvfp4: ("nvfp4", 16)}
    if function not in formats:
        return torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)
    # A last bit of the norm or of the activation can move a value near a tie to the next code.
    found, expected = (te.dequantize_blocks(*x, *formats[function]) for x in (found, expected))
    assert torch.isclose(found, expected).float().mean() > 0.99


def microseconds(function: Callable[..., Any], inputs: list[Tensor]) -> float:
    timer = Timer("function(*inputs)", globals={"function": function, "inputs": inputs})
    return timer.blocked_autorange(min_run_time=0.2).median * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    tokens = options.tokens

    with torch.device(options.device):
        x, residual, weight, bias = *torch.randn(2, tokens, 768), *torch.randn(2, 768)
        angles = torch.randn(tokens, 64)
        kernels: dict[Callable[..., Any], list[Tensor]] = {
            rms_norm: [x, weight],
            add_rms_norm: [x, residual, weight],
            layer_norm: [x, weight, bias],
            qk_norm_and_rope: [x.view(1, tokens, 12, 64), weight[:64], angles.cos(), angles.sin()],
            causal_softmax: [torch.randn(12, tokens, tokens)],
            cross_entropy: [torch.randn(tokens, 32_000), torch.randint(32_000, (tokens,))],
            rms_norm_to_fp8: [x, weight],
            swiglu_to_nvfp4: [torch.randn(tokens, 3072)],
        }
    print(f"{'kernel':18}{'passes':>7}{'eager, us':>12}{'fused, us':>12}")
    for function, inputs in kernels.items():
        fused = te.fuse(function)
        check(function, fused(*inputs), function(*inputs))
        passes = str(fused).count("\npass ") or 1
        eager, ours = microseconds(function, inputs), microseconds(fused, inputs)
        print(f"{function.__name__:18}{passes:7}{eager:12.1f}{ours:12.1f}{eager / ours:7.1f}x")


if __name__ == "__main__":
    main()
