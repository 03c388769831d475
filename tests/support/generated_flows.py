"""Seeded random functions with views, cat and writes, written as Python source.

Each line is tried on tensors as it is written, so that its shapes fit. Values stay small whole
numbers, so every way of computing them gives the same bits.
"""

import math
import random

import torch

from tests.support.custom_gradients import Reversed, Rounded

SHAPES = [(4, 6), (2, 3, 4), (12,), (2, 1, 6), (2, 4, 2, 2), (6, 4), (1, 4)]
OPS = ["{a} + {b}", "{a} - {b}", "({a} * {b}).clamp(-9, 9)", "-{a}", "{a} * 2", "{a}.abs() - s"]
OPS += ["torch.where({a}.gt(0), {a}, {b})", "{a}.relu()", "{a}.clone()", "{a}.double()"]
OPS += ["{a}.contiguous()", "{a}.detach()", "{a}.float()", "torch.zeros_like({a})"]
WRITES = ["{a} += {b}", "{a}.mul_(-1)", "{a}.copy_({b})", "{a}.clamp_(-2, s)", "{a}.zero_()"]
WRITES += ["{a}[{i}] = {b}", "{a}[{i}] = 3", "{a}[{i}] -= 1", "{a}[{a} > 1] = -1", "{a}.fill_(s)"]
WRITES += ["{a}[{i}] = {b}[{i}] * 2", "{a}.lerp_({b}, 1.0)"]
# Only `fallback=True` takes these.
OTHER_OPS = ["{a}.sort(stable=True).values", "{a} - {b}.median()", "{a} + {b}.sum().item()"]
OTHER_OPS += ["{a} if {b}.sum() > 0 else -{a}", "{a}[{a} > 0]", "{a}[[0, -1]]", "{a}.diagonal()"]
OTHER_OPS += ["Rounded.apply({a})", "Reversed.apply({a})", "{a} + torch.randint_like({b}, 3)"]
OTHER_OPS += ["{a}.unfold(0, 1, 2)", "{a}.to(torch.complex64).real + 0", "hooked({a} * 1)"]
OTHER_WRITES = ["{a}[[0]] = 2", "{a}.index_fill_(0, torch.tensor([0]), s)", "{a}.random_(3)"]
OTHER_WRITES += ["{a}.detach().numpy()[...] += 1", "{a}.unsqueeze_(0).squeeze_(0)"]


def hooked(x):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient if gradient is None else gradient * 2)
    return x


NAMES = {"torch": torch, "Rounded": Rounded, "Reversed": Reversed, "hooked": hooked}


def _index(rng, shape):
    items = []
    for size in shape[: rng.randint(1, max(len(shape), 1))]:
        ends = [rng.choice(["", rng.randint(-size - 1, size + 1)]) for _ in range(2)]
        sliced = "{}:{}:{}".format(*ends, rng.choice(["", "", 2, 3]))
        items += [
            rng.choice([sliced, ":", ":", "::2", "1::2", rng.randint(-size, max(size - 1, 0))])
        ]
        items += ["None"] * (rng.random() < 0.1)
    return ", ".join(map(str, items or ["..."]))


def _factors(rng, count):
    shape = []
    while count > 1 and len(shape) < 3:
        shape.append(rng.choice([n for n in range(1, count + 1) if count % n == 0]))
        count //= shape[-1]
    return (*shape, rng.choice([count, -1]))


def view_of(rng, shape):
    """The source of a view or a cat of `{a}`, which has that shape. It may well be invalid."""
    rank = len(shape)
    d, e = (rng.randint(-rank - (rng.random() < 0.05), max(rank - 1, 0)) for _ in range(2))
    size, n = shape[d] if -rank <= d < rank else 1, rng.randint(1, 3)
    return rng.choice(
        [
            *[f"{{a}}[{_index(rng, shape)}]", f"{{a}}[..., {_index(rng, shape[-1:] or [1])}]"] * 2,
            f"{{a}}.chunk({n}, {d})[{rng.choice([0, -1])}]",
            f"{{a}}.split({n}, dim={d})[-1]",
            f"torch.split({{a}}, [1, {size - 1}], {d})[1]",
            f"{{a}}.unbind({d})[-1]",
            f"{{a}}.select({d}, {rng.randint(-size, size)})",
            f"{{a}}.narrow({d}, {rng.randint(-size, size)}, {n})",
            f"{{a}}.view{_factors(rng, math.prod(shape))}",
            f"{{a}}.reshape({_factors(rng, math.prod(shape))})",
            f"{{a}}.flatten({d}, {e})",
            "{a}.flatten()",
            f"{{a}}.unflatten({d}, {_factors(rng, size)})",
            f"{{a}}.transpose({d}, {e})",
            f"{{a}}.permute({rng.sample(range(rank), rank)})",
            f"{{a}}.movedim({d}, {e})",
            rng.choice(["{a}.t()", "{a}.mT", "{a}.squeeze()", f"{{a}}.squeeze({d})"]),
            f"{{a}}.unsqueeze({d})",
            f"{{a}}.expand({[2, *[rng.choice([-1, x, 3 if x == 1 else x]) for x in shape]]})",
            rng.choice(["{a}.expand_as({b})", "torch.broadcast_tensors({a}, {b})[0]"]),
            f"{{a}}.repeat({[rng.randint(1, 2) for _ in range(rank + n // 3)]})",
            f"{{a}}.repeat_interleave({n}, {rng.choice([d, d, None])})",
            f"torch.cat([{{a}}, -{{a}}], {d})",
            f"torch.cat(({{a}}, {{b}}, {{a}}), dim={d})",
            f"torch.cat({{a}}.chunk(2, {d})[::-1], {d})",
            f"torch.stack([{{a}}, {{b}}], {d})",
            f"torch.stack([-{{a}}, {{a}}], -1).flatten({min(-rank, -1) if n == 1 else -2})",
        ]
    )


def arguments(seed, wants=(False, False, False), overlap=False):
    """Three tensors, some transposed or with gaps, and a number."""
    rng, generator = random.Random(seed), torch.Generator().manual_seed(seed)
    shape, tensors = rng.choice(SHAPES), []
    for own in (shape, shape, rng.choice([shape, shape[-1:], rng.choice(SHAPES)])):
        x = torch.randint(-4, 5, own, generator=generator).float()
        layout = rng.random()
        if layout < 0.2:
            x = x.transpose(0, -1).contiguous().transpose(0, -1)
        elif layout < 0.3:
            x = torch.stack([x, x], -1)[..., 1]
        tensors.append(x)
    tensors = [x.requires_grad_(w) for x, w in zip(tensors, wants, strict=True)]
    number = float(rng.randint(1, 3))
    if overlap:
        x = tensors[0]
        tensors[1] = rng.choice([x, x.view_as(x), x[:1].expand_as(x)])
    return *tensors, number


def source(seed, has_writes, has_others=False):
    rng = random.Random(seed)
    scope = dict(zip("xyzs", arguments(seed), strict=True)) | NAMES
    names, lines, wanted = ["x", "y", "z"], [], rng.randint(2, 10)
    while len(lines) < wanted:
        a, b = rng.choice([*names, *names[-2:] * 3]), rng.choice([*names, *names[-2:]])
        shape, name = tuple(scope[a].shape), f"v{len(names)}"
        (kind,) = rng.choices(["op", "view", "write"], [3, 5, 2 * has_writes])
        form = (
            view_of(rng, shape) if kind == "view" else rng.choice(OPS if kind == "op" else WRITES)
        )
        if has_others and rng.random() < 0.25:
            form = rng.choice(OTHER_WRITES if kind == "write" else OTHER_OPS)
        line = form.format(a=a, b=b, i=_index(rng, shape))
        line = line if kind == "write" else f"{name} = {line}"
        try:
            exec(line, scope)
        except (RuntimeError, IndexError, ValueError):
            continue
        if kind == "write" or scope[name].numel() <= 600:
            lines.append(line)
            names += [name] * (kind != "write")
    results = dict.fromkeys([names[-1], *rng.sample(names, 2)])
    body = "".join(f"    {line}\n" for line in (*lines, f"return {', '.join(results)},"))
    return "def function(x, y, z, s):\n" + body


def function_of(text):
    scope = NAMES | {"__name__": __name__}
    exec(text, scope)
    return scope["function"]
