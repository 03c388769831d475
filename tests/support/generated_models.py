"""Seeded random modules, written as Python source, with aliases, writes, casts and state.

Their values lie on a coarse grid, so that many of them fall on kinks and bounds.
"""

import random

import torch
import torch.nn.functional as F
from torch import nn

OPS = [
    *("{a} + {b}", "{a} - {b}", "({a} * {b}).clamp(-4, 4)", "{a} * {n}", "{n} - {a}", "-{a}"),
    *("torch.maximum({a}, {b})", "torch.where({a}.gt({b}), {a}, {n})", "{a}.abs()", "F.relu({a})"),
    *("{a}.clamp(min={b})", "{a}.clamp_max({n})", "F.hardtanh({a})", "F.leaky_relu({a}, 0.5)"),
    *("torch.add({a}, {b}, alpha=2)", "{a}.masked_fill({b} > 0, 1)", "({a} > 0) * {b}"),
    *("{a}.round()", "{a} * self.weight", "{a} + self.average", "{a}.detach()", "{a}.clone()"),
]
CASTS = ["{a}.to({a}.dtype)", "{a}.float()", "{a}.double()", "{a}.bfloat16()", "{a}.int()"]
CASTS += ["{a}.type_as({b})", "{a}.contiguous()", "{a}"]
WRITES = ["{a} += {b}", "{a} *= {n}", "{a}.clamp_(-2, 2)", "F.relu({a}, inplace=True)"]
WRITES += ["{a}.masked_fill_({b} < 0, 2)", "{a}.sub_({b}, alpha=2)"]
# A graph holds no Python, so these are not for te.optimize.
PYTHON = [
    "self.gain = 1 - self.gain / 2",
    "self.log.append(s)",
    "self.last = {a}",
    "{a} = {a} * 2 if flag is True and isinstance({b}, torch.Tensor) else {a} - 1",
    "{a} = {a} + 1 if s > 0.5 else {a}",
    "{a} = {a} * 2 if torch.is_autocast_enabled('cpu') else {a}",
    "with torch.no_grad(): {a} = {a} * {b}",
]


def _source(rng, has_python, rounds_by_hand):
    names, lines = ["h", "x", "y"], []
    numbers = ["0.5", "2", "-1", *(["s", "(1 - s)", "self.gain"] if has_python else [])]
    weights = [10, 3, 3, rng.choice([0, 2]) * has_python]
    for _ in range(rng.randint(3, 12)):
        (kind,) = rng.choices([OPS, CASTS, WRITES, PYTHON], weights)
        # Most writes are to what the function has computed: a leaf would refuse them.
        a = rng.choice(names[3:] if kind is WRITES and names[3:] else names[-4:])
        line = rng.choice(kind).format(a=a, b=rng.choice(names), n=rng.choice(numbers))
        if kind is OPS or kind is CASTS:
            names.append(a := f"v{len(names)}")
            line = f"{a} = {line}"
        if kind is not WRITES or names[3:]:
            lines += [line, f"{a} = {a}.to({a}.dtype)"] if rounds_by_hand else [line]
    results = dict.fromkeys([names[-1], *rng.sample(names, 2)])
    lines.append(f"return {', '.join(results)},")
    return "def body(self, h, x, y, s, flag):\n" + "".join(f"    {line}\n" for line in lines)


def _grid(generator, *shape):
    return torch.randint(-8, 9, shape, generator=generator) / 4


def model_class(seed, has_python, rounds_by_hand=False):
    """`rounds_by_hand` casts each value to its own dtype, as te.fuse needs to round a half."""
    scope = {"torch": torch, "F": F, "__name__": __name__}
    source = _source(random.Random(seed), has_python, rounds_by_hand)
    exec(source, scope)

    class Model(nn.Module):
        body = scope["body"]

        def __init__(self):
            super().__init__()
            generator = torch.Generator().manual_seed(seed)
            self.matrix = nn.Parameter(_grid(generator, 4, 4).round(), requires_grad=seed % 3 != 0)
            self.weight = nn.Parameter(_grid(generator, 4), requires_grad=seed % 2 == 0)
            self.register_buffer("average", _grid(generator, 4, 4))
            self.gain, self.log, self.last, self.source = 0.5, [], None, source

        def forward(self, x, y, s=0.25, flag=True):
            results = self.body(F.linear(x, self.matrix), x, y, s, flag)
            self.average.copy_((self.average * 0.5 + x.detach()).round())
            return results

    return Model


def calls(seed, varies_python):
    """Three of (a function that makes the arguments, whether autocast is on)."""
    rng = random.Random(-seed)
    y_shape, y_dtype = (
        rng.choice([(4, 4), (4,), (4, 1)]),
        rng.choice([torch.float32, torch.bfloat16]),
    )
    for call in range(3):
        wants = [rng.random() < 0.5 for _ in range(2)]
        is_turned, extra = call and rng.random() < 0.4, ()
        if varies_python:
            extra = rng.choice([0.25, 0.75, 1.0]), rng.random() < 0.7

        def arguments(call=call, wants=wants, is_turned=is_turned, extra=extra):
            generator = torch.Generator().manual_seed(3 * seed + call)
            x, y = _grid(generator, 4, 4), _grid(generator, *y_shape).to(y_dtype)
            x = x.t() if is_turned else x
            return x.requires_grad_(wants[0]), y.requires_grad_(wants[1]), *extra

        yield arguments, call != 0 and rng.random() < 0.3
