"""Makes tensors in odd layouts, and calls functions on their copies on a GPU."""

import math
import os

import torch
from torch.utils._pytree import tree_leaves

from tests.support.on_device import Mirror, as_if_of

# Nearly every random case compiles a kernel, so there are few.
SEEDS = range(max(int(os.environ.get("ELEMWISE_EXAMPLES", "400")) // 10, 1))
F16, BF16, F32, F64 = torch.float16, torch.bfloat16, torch.float32, torch.float64


def laid_out(x, order=None, offset=0, gap=0, step=1):
    """Copies `x` into memory where `order` lists the dimensions from the outermost in."""
    strides, extent = [0] * x.dim(), step
    for dim in reversed(order or range(x.dim())):
        strides[dim] = extent
        extent = extent * x.shape[dim] + gap
    return x.new_zeros(offset + extent).as_strided(x.shape, strides, offset).copy_(x)


def in_any_layout(x, rng):
    order = rng.sample(range(x.dim()), x.dim()) if rng.random() < 0.5 else None
    offset, gap, step = (rng.choice(x) for x in ([0, 0, 1, 2, 4], [0, 0, 1, 8], [1, 1, 1, 2]))
    return laid_out(x, order, offset, gap, step)


def any_shape(rng, most=12_000):
    while True:
        shape = rng.choices([1, 2, 3, 4, 7, 8, 16, 24, 33, 130, 256, 1001], k=rng.randint(1, 5))
        if most // 20 < math.prod(shape) <= most:
            return shape


def codes_as_bytes(x):
    return x.view(torch.uint8) if x.is_floating_point() and x.itemsize == 1 else x


def on_gpu(function, *given, elements=0):
    """Gives the results, and then all the memory of the operands, as the call left it."""
    mirror = Mirror("cuda")
    with as_if_of(elements):
        results = tree_leaves(function(*map(mirror, given)))
    memory = [copy.cpu() for _, copy in mirror.storages.values()]
    return [codes_as_bytes(x).cpu() for x in results], memory


def integers(*shape, dtype=F32):
    """Sums of these are exact, in any order."""
    return torch.randint(-3, 4, shape).to(dtype)
