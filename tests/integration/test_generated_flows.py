"""Random functions with views, cat and writes do what eager PyTorch does, by every route.

ELEMWISE_MODELS multiplies the number of functions.
"""

import os
import random
import re
from collections import Counter
from functools import partial

import pytest
import torch
from torch.overrides import BaseTorchFunctionMode

import torch_elemwise as te
from tests.support.fallbacks import fusing_at_any_cost, in_segments
from tests.support.generated_flows import arguments, function_of, source
from tests.support.graphs import Of
from tests.support.routes import fused, fused_and_compiled, through_the_backend

SCALE = int(os.environ.get("ELEMWISE_MODELS", "1"))
# The manual allows these, and nothing is written then.
ALLOWED = "shares memory|share memory|single memory location|through detach|detached tensor"


def _share_memory(x, y):
    return x.untyped_storage().data_ptr() == y.untyped_storage().data_ptr()


def observe(function, seed, wants, overlap):
    leaves = arguments(seed, wants, overlap)
    # As leaves, those that need a gradient could not be written to.
    given = [x * 1 if w and not overlap else x for x, w in zip(leaves, [*wants, 0], strict=True)]
    before = [x.detach().clone() for x in given[:3]]
    torch.manual_seed(seed)
    try:
        results = function(*given)
    except Exception as error:
        error.wrote = not all(map(torch.equal, given, before))
        raise
    tensors = [*results, *given[:3]]
    filled = [x for x in tensors if x.numel()]
    seen = {
        "values": [x.detach().clone() for x in tensors],
        "requires_grad": [x.requires_grad for x in tensors],
        "aliases": [[_share_memory(x, y) for x in filled] for y in filled],
        "versions": [x._version > 0 or torch.equal(x, y) for x, y in zip(given, before)],  # noqa: B905
    }
    seen["strides"] = [
        [s for n, s in zip(x.shape, x.stride(), strict=True) if n > 1] for x in filled
    ]
    wanted = [x for x, w in zip(leaves, wants, strict=False) if w]

    def gradients(of_results):
        found, options = [], {"retain_graph": True, "materialize_grads": True}
        for x in (x for x in tensors if x.requires_grad):
            seed = torch.arange(x.numel()).view(x.shape).remainder(5).to(x.dtype)
            found += torch.autograd.grad(x, wanted, seed, **options)
            if of_results:
                others = [y for y in results if y.requires_grad] or wanted
                found += torch.autograd.grad(x, others, seed, **options)
        return found

    return seen, gradients


def compare(ours, plain, seed, call, of_results, may_refuse=True):
    rng = random.Random(seed * 3 + call)
    overlap = call == 2 and rng.random() < 0.5
    wants = tuple(call == 1 and rng.random() < 0.7 for _ in range(3))
    try:
        expected, gradients = observe(plain, seed, wants, overlap)
    except RuntimeError:
        return "eager raises"
    try:
        found, our_gradients = observe(ours, seed, wants, overlap)
    except RuntimeError as error:
        if error.wrote or not may_refuse or not re.search(ALLOWED, str(error)):
            raise
        return "refused"
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)
    try:
        expected = gradients(of_results)
    except RuntimeError:  # PyTorch has saved a tensor that was then written to
        return "agrees, with no gradient to compare"
    torch.testing.assert_close(our_gradients(of_results), expected, rtol=0, atol=0)
    return "agrees"


def under(context, function):
    def run(*given):
        with context():
            return function(*given)

    return run


def with_its_python_at_each_call(function):
    calls = []
    return te.fuse(lambda *given: (calls.append(0), function(*given))[1])


def through_pytorchs_views(function):
    return under(BaseTorchFunctionMode, te.fuse(function))


def optimized(function):
    modules = {}

    def run(x, y, z, s):
        if not modules:
            examples = tuple([torch.empty_strided(t.shape, t.stride()).copy_(t) for t in (x, y, z)])
            program = torch.export.export(Of(lambda *given: function(*given, s)), examples)
            modules["only"] = te.optimize(program)[0]
        return modules["only"](x, y, z)

    return run


@pytest.mark.parametrize(
    ("way", "count"),
    [
        (fused, 400),
        (with_its_python_at_each_call, 100),
        (through_pytorchs_views, 150),
        (fused_and_compiled, 12),
        (optimized, 40),
        (through_the_backend, 8),
    ],
)
def test_generated_flows(way, count):
    # torch.compile does not link one result to another, with or without our ops.
    outcomes, of_results = Counter(), way not in (fused_and_compiled, through_the_backend)
    for seed in range(count * SCALE):
        text = source(seed, has_writes=seed % 3 != 0)
        plain = function_of(text)
        ours = way(plain)
        for call in (0, 1, 2):
            try:
                outcomes[compare(ours, plain, seed, call, of_results)] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}, call {call}:\n{text}") from error
    print(way.__name__, dict(outcomes))
    assert outcomes["agrees"] >= 0.7 * outcomes.total()


@pytest.mark.parametrize(
    ("way", "count"), [(in_segments, 300), (partial(te.fuse, fallback=True), 100)]
)
def test_generated_flows_with_other_ops(way, count):
    outcomes = Counter()
    for seed in range(count * SCALE):
        text = source(seed, has_writes=seed % 3 != 0, has_others=seed % 5 != 0)
        plain = function_of(text)
        ours = way(plain)
        for call in (0, 1, 2):
            try:
                with fusing_at_any_cost():
                    outcomes[compare(ours, plain, seed, call, True, may_refuse=False)] += 1
            except Exception as error:
                raise AssertionError(f"seed {seed}, call {call}:\n{text}") from error
    assert outcomes["agrees"] >= 0.7 * outcomes.total()
