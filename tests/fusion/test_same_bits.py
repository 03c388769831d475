"""Scans, look-ups and flips give the same bits in any layout, batch and number of threads."""

import random
import re

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support.against_eager import function_of
from tests.support.checks import assert_same_bits
from tests.support.machine_code import assert_same_both_ways, guarded, needs_generator
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.plans import plan_of

pytestmark = pytest.mark.kernels
SCANS = ["x.cumsum(1)", "x.cumprod(1)", "x.logcumsumexp(1)", "x.cummin(1)[0]", "x.prod(1)"]
# There is one of each size.
DTYPES = [torch.uint8, torch.bfloat16, torch.float32, torch.float64]


def near_one(*shape, dtype=torch.float32):
    return (1 + torch.randn(shape) / 16).to(dtype)


def layouts_of(x):
    """Gives a matrix with dense columns, with gaps between elements, and with gaps between rows."""
    return [x.T.contiguous().T, torch.stack([x, x], -1)[..., 0], F.pad(x, (3, 0))[:, 3:]]


def with_gradient(fused, x, seed, *others):
    result = fused(leaf := x.detach().requires_grad_(), *others)
    return result.detach().cpu(), torch.autograd.grad(result, leaf, seed)[0].cpu()


@pytest.mark.parametrize("text", SCANS)
def test_a_row_of_a_scan_depends_on_its_values_alone(text, device):
    fused, x = te.fuse(function_of(text)), near_one(19, 70).to(device)
    expected = fused(x).cpu()
    for same in layouts_of(x):
        assert_same_bits(fused(same).cpu(), expected)
    for rows in (slice(7, 8), slice(2, 5)):
        assert_same_bits(fused(x[rows]).cpu(), expected[rows])


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("shape", [(1, 3001), (2, 65), (37, 131), (700, 3)])
def test_sums_and_products_have_the_bits_of_pytorchs(shape, dtype):
    """Float64 holds some sums of such different terms exactly, and rounds the others."""
    spread = torch.randn(shape) * 2.0 ** torch.randint(-16, 16, shape)
    for text, x in ("x.cumsum(1)", spread.to(dtype)), ("x.cumprod(1)", near_one(*shape).to(dtype)):
        function = function_of(text)
        for same in (guarded(x, at_end=False), guarded(x, at_end=True), *layouts_of(x)):
            assert_same_bits(te.fuse(function)(same), function(x))


@pytest.mark.cpu_only
@pytest.mark.parametrize("shape", [(3, 9000), (700, 130)])
@pytest.mark.parametrize("text", SCANS)
def test_scans_and_their_gradients_on_any_number_of_threads(text, shape, set_threads):
    fused, x = te.fuse(function_of(text)), near_one(*shape)
    seed = torch.randn_like(fused(x))
    set_threads(1)
    expected = with_gradient(fused, x, seed)
    for threads, same in zip((2, 3), (x, x.T.contiguous().T), strict=True):
        set_threads(threads)
        for ours, wanted in zip(with_gradient(fused, same, seed), expected, strict=True):
            assert_same_bits(ours, wanted)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("text", "table", "chosen"),
    [
        ("F.embedding(i, x)", (11, 40), (50, 60)),
        ("F.embedding(i, x)", (11, 701), (10, 15)),
        ("x.index_select(1, i)", (90, 11), (400,)),
        ("x.gather(0, i)", (11, 300), (120, 300)),
    ],
)
def test_gradients_of_look_ups_on_any_number_of_threads(text, table, chosen, set_threads):
    fused, x, i = te.fuse(function_of(text)), torch.randn(table), torch.randint(11, chosen)
    seed = torch.randn_like(fused(x, i))
    set_threads(1)
    expected = with_gradient(function_of(text), x, seed, i)
    first = with_gradient(fused, x, seed, i)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)
    for threads, same in (
        (2, seed),
        (3, seed),
        (3, seed.transpose(0, 1).contiguous().transpose(0, 1)),
    ):
        set_threads(threads)
        for ours, wanted in zip(with_gradient(fused, x, same, i), first, strict=True):
            assert_same_bits(ours, wanted)


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", [jit.Mode.NEVER, jit.Mode.ALWAYS])
@pytest.mark.parametrize("dtype", DTYPES)
def test_flips_stay_within_their_tensors(dtype, mode):
    rng, dims = random.Random(0), [(3,), (1,), (2,), (1, 3), (1, 2, 3)]
    functions = {text: te.fuse(function_of(text)) for text in [f"x.flip({x}) * 2" for x in dims]}
    for _ in range(40):
        text, width = rng.choice(list(functions)), rng.choice([5, 16, 37, 131])
        x = (torch.rand(2, rng.choice([2, 3, 4, 7, 16]), 3, width) * 100).to(dtype)
        if rng.randrange(2):
            x = x.contiguous(memory_format=torch.channels_last)
        with jit.using(mode):
            found = functions[text](guarded(x, at_end=bool(rng.randrange(2))))
        assert_same_bits(found, function_of(text)(x))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "text",
    [
        "(x.flip(1) * x).sum(1)",
        "x.flip(0, 1).amax(0) + x.flip(0).amin(0)",
        "x.flip(1).float().softmax(1)",
        "x.tril(2).flip(1) + x",
        "x.flip(1).T.contiguous() + 1",
        "x.flip(1).argmax(1)",
    ],
)
@pytest.mark.parametrize("shape", [(9, 21), (40, 1100)])
def test_rows_and_positions_that_run_backwards(text, shape):
    function, x = function_of(text), torch.randint(-9, 9, shape).bfloat16()
    fused = te.fuse(function)
    torch.testing.assert_close(fused(x), function(x))
    assert_same_both_ways(fused, x.requires_grad_())


@needs_generator
@pytest.mark.cpu_only
def test_generated_code_reads_a_flipped_row_where_it_lies():
    with jit.using(jit.Mode.ALWAYS):
        plan = plan_of(te.fuse(lambda x: x.flip(1) * 2), torch.randn(9, 100))
    assert re.search(r"generated for .*\[operand 1 reversed\]", plan)


@pytest.mark.cpu_only
def test_passes_that_come_again_keep_their_own_constants():
    """Both functions share their generated code, and the edge of the roll runs in tiles."""
    functions = [function_of(f"x.roll(1, 1) * {factor} + x") for factor in (3.0, 5.0)]
    fused = [te.fuse(function) for function in functions]
    with jit.using(jit.Mode.ALWAYS):
        for _ in range(4):
            x = torch.randint(-9, 9, (5, 42)).float()
            for ours, function in zip(fused, functions, strict=True):
                assert_same_bits(ours(x), function(x))


@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("width", "count"), [(1, 1), (3, 50), (40, 2000), (2100, 40)])
def test_the_gradient_of_an_embedding_of_halves_is_rounded_once(width, count, dtype, set_threads):
    fused, i = te.fuse(function_of("F.embedding(i, x)")), torch.randint(9, (count,)) * 2
    x, seed = torch.randn(20, width).to(dtype), torch.randn(count, width).to(dtype)
    expected = with_gradient(fused, x.float(), seed.float(), i)[1].to(dtype)
    for threads in (1, 3):
        set_threads(threads)
        assert_same_bits(with_gradient(fused, x, seed, i)[1], expected)
