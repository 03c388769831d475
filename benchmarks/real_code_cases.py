"""Code from other packages, unchanged, that `te.fuse` runs with `fallback=True`.

A case takes a size and something that wraps a function, such as `te.fuse`. It gives a runner, which
makes one call on state of its own and gives all that the call has changed.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import diffusers
import torch
import torch.nn.functional as F
from torch import Tensor, distributions, nn
from torchvision import tv_tensors
from torchvision.transforms import v2
from transformers.loss.loss_utils import ForCausalLMLoss

from benchmarks.case import Runner

Wrap = Callable[[Any], Any]


class RealCode(NamedTuple):
    make: Callable[[Any, Wrap], Runner]
    small: Any
    large: Any


def scheduler_step(name: str, shape: tuple[int, ...], wrap: Wrap) -> Runner:
    scheduler = getattr(diffusers, name)()
    scheduler.set_timesteps(20)
    scheduler.is_scale_input_called = True  # or Euler's warns
    step, noise, sample = wrap(scheduler.step), torch.randn(shape), torch.randn(shape)
    timesteps = itertools.cycle(enumerate(scheduler.timesteps))

    def run() -> list[Tensor]:
        index, timestep = next(timesteps)
        if index == 0:
            scheduler.set_timesteps(20)
        return list(step(noise, timestep, sample).values())

    return run


def with_gradients(function: Callable[..., Tensor], *inputs: Any) -> Runner:
    leaves = [x for x in inputs if isinstance(x, Tensor) and x.requires_grad]

    def run() -> list[Tensor]:
        result = function(*inputs)
        return [result, *torch.autograd.grad(result, leaves, result.detach())]

    return run


def causal_loss(dtype: torch.dtype, size: tuple[int, int], wrap: Wrap) -> Runner:
    length, vocabulary = size
    logits = torch.randn(2, length, vocabulary).to(dtype).requires_grad_()
    labels = torch.randint(vocabulary, (2, length))
    return with_gradients(wrap(ForCausalLMLoss), logits, labels, vocabulary)


def _normalizing() -> list[nn.Module]:
    mean, deviation = [0.485, 0.456, 0.406], [0.229, 0.224, 0.225]
    return [v2.ToDtype(torch.float32, scale=True), v2.Normalize(mean, deviation)]


def _augmenting() -> list[nn.Module]:
    to_float, normalize = _normalizing()
    colors = v2.ColorJitter(brightness=0.4, contrast=0.4, saturation=0.4)
    return [v2.RandomHorizontalFlip(1.0), to_float, colors, normalize]


def transforms(make: Callable[[], list[nn.Module]], shape: tuple[int, ...], wrap: Wrap) -> Runner:
    image = tv_tensors.Image(torch.randint(256, shape, dtype=torch.uint8))
    boxes = tv_tensors.BoundingBoxes([[1, 2, 9, 12]], format="XYXY", canvas_size=shape[-2:])
    return partial(wrap(v2.Compose(make())), image, boxes)


def _normal_policy(mean: Tensor, log_deviation: Tensor, action: Tensor) -> Tensor:
    policy = distributions.Normal(mean, log_deviation.exp(), validate_args=True)
    return policy.log_prob(action) + 0.01 * policy.entropy()


def _beta_divergence(a: Tensor, b: Tensor, c: Tensor) -> Tensor:
    first = distributions.Beta(F.softplus(a), F.softplus(b), validate_args=True)
    return distributions.kl_divergence(first, distributions.Beta(c.exp(), 2.0, validate_args=True))


def distribution(function: Any, shape: tuple[int, ...], wrap: Wrap) -> Runner:
    first, second, third = torch.randn(3, *shape)
    return with_gradients(wrap(function), first.requires_grad_(), second.requires_grad_(), third)


def _parameters(width: int) -> list[nn.Parameter]:
    """Gives those of two layers of a transformer, with gradients."""
    layers = nn.Sequential(*[nn.TransformerEncoderLayer(width, 2, 4 * width) for _ in range(2)])
    for parameter in layers.parameters():
        parameter.grad = torch.randn_like(parameter)
    return list(layers.parameters())


def clipping(width: int, wrap: Wrap) -> Runner:
    parameters, clip = _parameters(width), wrap(nn.utils.clip_grad_norm_)
    return lambda: [clip(parameters, 1.0), *[x.grad for x in parameters]]


def optimizer_step(name: str, options: dict[str, Any], width: int, wrap: Wrap) -> Runner:
    parameters = _parameters(width)
    step = wrap(getattr(torch.optim, name)(parameters, **options).step)
    return lambda: step() or parameters


class RoundThrough(torch.autograd.Function):
    """Rounds, and passes the gradient on as it is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        return x.round()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        return gradient


def _fake_quantize(x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
    return (RoundThrough.apply(x / scale + zero).clamp(0, 255) - zero) * scale


def straight_through(shape: tuple[int, int], wrap: Wrap) -> Runner:
    x, scale = torch.randn(shape, requires_grad=True), torch.full((shape[0], 1), 2**-5)
    return with_gradients(wrap(_fake_quantize), x, scale.requires_grad_(), torch.tensor(128.0))


_LATENTS = (1, 4, 64, 64), (4, 16, 128, 128)
_IMAGES = (3, 224, 224), (16, 3, 224, 224)
_ACTIONS = (256, 8), (4096, 128)
_WIDTHS = 64, 512
_SCHEDULERS = {
    "DDIM": "DDIMScheduler",
    "DDPM": "DDPMScheduler",
    "Euler": "EulerDiscreteScheduler",
    "DPM-Solver++": "DPMSolverMultistepScheduler",
}
_OPTIMIZERS: dict[str, dict[str, Any]] = {"AdamW": {}, "SGD": {"momentum": 0.9}, "RMSprop": {}}

CASES: dict[str, RealCode] = {
    **{key: RealCode(partial(scheduler_step, x), *_LATENTS) for key, x in _SCHEDULERS.items()},
    "causal loss": RealCode(partial(causal_loss, torch.float32), (16, 1000), (128, 32000)),
    "causal loss, bfloat16": RealCode(
        partial(causal_loss, torch.bfloat16), (16, 1000), (128, 32000)
    ),
    "normalize": RealCode(partial(transforms, _normalizing), *_IMAGES),
    "augment": RealCode(partial(transforms, _augmenting), *_IMAGES),
    "Normal": RealCode(partial(distribution, _normal_policy), *_ACTIONS),
    "Beta": RealCode(partial(distribution, _beta_divergence), *_ACTIONS),
    "clip_grad_norm_": RealCode(clipping, *_WIDTHS),
    **{
        name + ", foreach" * foreach: RealCode(
            partial(optimizer_step, name, options | {"foreach": foreach}), *_WIDTHS
        )
        for name, options in _OPTIMIZERS.items()
        for foreach in (False, True)
    },
    "straight-through": RealCode(straight_through, (64, 256), (1024, 2048)),
}
