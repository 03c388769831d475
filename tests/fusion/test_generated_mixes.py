"""Seeded random functions of flips, pads, scans, look-ups, products, views and writes.

Each is called at several sizes, so that a missing guard shows. Values stay small whole numbers, so
every way of computing them gives the same bits.
"""

import os
import random

import pytest
import torch

import torch_elemwise as te
from tests.support.against_eager import in_some_layout, strides_of
from tests.support.generated_flows import function_of

SCALE = int(os.environ.get("ELEMWISE_MODELS", "1"))
# Each keeps the shape, which is square. `i` is a row of indices, and `n` an integer.
VALUES = """{a}.flip({d}); {a}.flip(0, 1) - {b}; {a}.roll(n, {d}); {a}.roll(-1, {d}) + {b}
{a}.roll(2); pad({a}, (1, 2), value=2)[:, 2:-1]; pad({a}[None], (0, 1, 2, 0), 'reflect')[0, :-2, 1:]
pad({a}, (2, 0), 'replicate')[:, :-2]; pad({a}, (0, 2), 'circular')[:, 2:]; pad({a}, (-1, 1, 1, -1))
{a}.diff(1, {d}, {b}.narrow({d}, 0, 1)); {a}.cumsum({d}); {a}.clamp(-1, 1).cumprod({d})
{a}.cummax({d})[0]; {a}.cummin({d})[1] + {b}; {a}.clamp(-1, 1).prod({d}, True) * {b}; {a}[i]
{a}[:, i - len(i)]; {a}[i[0]] + {b}; {a}.index_select({d}, i.flip(0))
{a}.gather({d}, i.expand_as({b})); {a}.gather(1, i[:, None]) * {b}; ({a} @ {b}.t()).clamp(-9, 9)
{a}.t(); {a} + {b}; {a}.sum({d}) - {b}; {a}.flatten().flip(0).view_as({a}); {a}.detach()
{a}[0, i[1]] * {b}; {a}.amax({d}, True) + {b}"""
WRITES = "{a} += {b}; {a}.copy_({b}.flip({d})); {a}[1:] = {b}[:-1].cumsum(1); {a}[0] = {b}[i[0]]"


def source(rng):
    names, lines = ["x", "y"], []
    for _ in range(rng.randint(2, 7)):
        a, b = (rng.choice([*names, *names[-2:]]) for _ in range(2))
        if rng.random() < 0.2:
            forms = WRITES.split("; ")
            lines.append(rng.choice(forms).format(a=a, b=f"({b} * 1)", d=rng.randrange(2)))
            continue
        form = rng.choice(VALUES.replace("\n", "; ").split("; "))
        lines.append(f"v{len(names)} = {form.format(a=a, b=b, d=rng.randrange(2))}")
        names.append(f"v{len(names)}")
    lines.append(f"return {names[-1]}, {rng.choice(names)}")
    body = "".join(f"    {x}\n" for x in lines)
    return "from torch.nn.functional import pad\ndef function(x, y, i, n):\n" + body


def outcome(function, seed, size, has_gradients):
    rng = random.Random(seed + size)
    torch.manual_seed(seed + size)
    leaves = [
        in_some_layout(rng, (size, size)).round_().requires_grad_(has_gradients) for _ in "xy"
    ]
    given = [x * 1 for x in leaves] if has_gradients else leaves
    results = [*function(*given, torch.randint(size, (size,)), rng.randint(-9, 9)), *given]
    if wanted := [x for x in results if x.requires_grad]:
        seeds = [torch.randint(-2, 3, x.shape).double() for x in wanted]
        results += torch.autograd.grad(wanted, leaves, seeds, materialize_grads=True)
    return results


@pytest.mark.parametrize("has_gradients", [False, True])
def test_generated_mixes(has_gradients):
    compared = 0
    for seed in range(60 * SCALE):
        text = source(random.Random(seed))
        function = function_of(text)
        fused = te.fuse(function)
        for size in (5, 3, 19):
            try:
                expected = outcome(function, seed, size, has_gradients)
            except RuntimeError:  # a write has changed what the backward pass reads
                continue
            try:
                found = outcome(fused, seed, size, has_gradients)
            except NotImplementedError:
                assert "detach" in text, text
                continue
            torch.testing.assert_close(found, expected, msg=lambda x, text=text: f"{text}{x}")
            assert [*map(strides_of, found[:2])] == [*map(strides_of, expected[:2])], text
            compared += 1
    assert compared > 140 * SCALE
