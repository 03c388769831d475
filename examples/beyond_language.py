"""Work outside language models, each piece from its plain code: checked, and then timed.

python examples/beyond_language.py [--size 512] [--device cpu]
"""

import argparse
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.benchmark import Timer

import torch_elemwise as te


def wave_step(now: Tensor, before: Tensor) -> Tensor:
    around = now.roll(1, 0) + now.roll(-1, 0) + now.roll(1, 1) + now.roll(-1, 1)
    return 2 * now - before + 0.2 * (around - 4 * now)


def augment(pixels: Tensor, mean: Tensor, spread: Tensor) -> Tensor:
    shifted = F.pad(pixels.flip(-1), (4, 4, 4, 4), "reflect")[..., 3:-5, 6:-2]
    return (shifted / 255 - mean[:, None, None]) / spread[:, None, None]


def add_noise(images: Tensor, noise: Tensor, rates: Tensor, steps: Tensor) -> Tensor:
    kept = (1 - rates).cumprod(0)[steps, None, None]
    return kept.sqrt() * images + (1 - kept).sqrt() * noise


def advantages(rewards: Tensor, values: Tensor) -> Tensor:
    found, later = torch.zeros_like(rewards), 0
    for t in reversed(range(len(rewards))):
        later = rewards[t] + 0.99 * values[t + 1] - values[t] + 0.94 * later
        found[t] = later
    return found


def clip_outliers(x: Tensor) -> Tensor:
    """Leaves the quantile and the branch to PyTorch, and fuses the rest."""
    distance = (x - x.mean()).abs()
    limit = distance[::8, ::8].quantile(0.99)
    if limit == 0:
        return x
    return torch.where(distance > limit, x.mean() + limit * (x - x.mean()).sign(), x)


def microseconds(function: Callable[..., Any], inputs: list[Tensor]) -> float:
    timer = Timer("function(*inputs)", globals={"function": function, "inputs": inputs})
    return timer.blocked_autorange(min_run_time=0.2).median * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=512)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    size = options.size

    with torch.device(options.device):
        images, noise = torch.randn(2, 4, size, size)
        pixels = torch.randint(256, (3, size, size), dtype=torch.uint8)
        pieces: dict[Callable[..., Any], list[Tensor]] = {
            wave_step: [images[0], images[1]],
            augment: [pixels, torch.rand(3), torch.rand(3) + 0.2],
            add_noise: [images, noise, torch.linspace(1e-4, 0.02, 1000), torch.randint(1000, (4,))],
            advantages: [torch.rand(64, size), torch.rand(65, size)],
            clip_outliers: [images[0]],
        }
    print(f"{'function':15}{'eager, us':>12}{'fused, us':>12}")
    for function, inputs in pieces.items():
        fused = te.fuse(function, fallback=function is clip_outliers)
        torch.testing.assert_close(fused(*inputs), function(*inputs), rtol=1e-4, atol=1e-4)
        eager, ours = microseconds(function, inputs), microseconds(fused, inputs)
        print(f"{function.__name__:15}{eager:12.1f}{ours:12.1f}{eager / ours:7.1f}x")


if __name__ == "__main__":
    main()
