"""Each way in which the CUDA back end divides a loop among threads and launches."""

import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from tests.support.checks import (
    INF,
    NAN,
    NO_GPU,
    assert_same_bits,
    edge_values,
    random_values,
    short_name,
)
from tests.support.gpu_layouts import (
    BF16,
    F16,
    F32,
    F64,
    SEEDS,
    any_shape,
    codes_as_bytes,
    in_any_layout,
    integers,
    laid_out,
    on_gpu,
)
from tests.support.on_device import HUGE, LARGE, Mirror, generated_sources

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


def broadcast_shape(shape, rng):
    return [rng.choice([1, size]) for size in shape]


def check_bits(function, *given, elements=0):
    """The results have the CPU's bits. So has each operand, and the gaps in it."""
    results, memory = on_gpu(function, *given, elements=elements)
    on_cpu = Mirror("cpu")
    expected = tree_leaves(function(*map(on_cpu, given)))
    for result, wanted in zip(results, expected, strict=True):
        assert_same_bits(result, codes_as_bytes(wanted))
    for found, (_, wanted) in zip(memory, on_cpu.storages.values(), strict=True):
        assert torch.equal(found, wanted)


def values(*shape, dtype=F32, seed=0):
    return random_values(dtype, math.prod(shape), seed).view(shape)


# Elementwise programs


@pytest.mark.parametrize("elements", [0, LARGE, HUGE])
@pytest.mark.parametrize("seed", SEEDS)
def test_elementwise_in_any_layout(seed, elements):
    rng = random.Random(seed * 3 + elements)
    shape = any_shape(rng)
    dtypes = rng.choices([torch.bool, torch.int8, torch.int64, F16, BF16, F32, F64], k=2)
    x = values(*shape, dtype=dtypes[0], seed=seed)
    y = values(*rng.choice([shape, broadcast_shape(shape, rng)]), dtype=dtypes[1], seed=seed + 1)
    x, y = in_any_layout(x, rng), in_any_layout(y, rng)
    check_bits(te.mul, x, y, elements=elements)
    # NaNs differ in their bytes, so the memory that is compared gets none.
    out = in_any_layout(torch.zeros(shape, dtype=torch.bool), rng)
    check_bits(lambda x, y, out: te.lt(x, y, out=out), x, y, out, elements=elements)


@pytest.mark.parametrize(
    ("shape", "order", "dtypes"),
    [
        ((40, 48), (1, 0), (BF16, BF16)),
        ((37, 19), (1, 0), (F32, F32)),
        ((32, 3, 24), (2, 1, 0), (torch.int8, F64)),
        ((2, 18, 16), (0, 2, 1), (F64, torch.int8)),
    ],
)
def test_transposed_operands(shape, order, dtypes):
    x, y, z = (values(*shape, dtype=dtype, seed=i) for i, dtype in enumerate((F16, *dtypes)))
    fused = te.fuse(lambda x, y, z: x * y - z)
    check_bits(fused, x, laid_out(y, order), laid_out(z, order), elements=LARGE)


@pytest.mark.parametrize("shape", [(300, 8), (300, 7), (3, 1024), (140, 131)])
def test_many_broadcast_operands(shape):
    rows, columns = shape
    given = [torch.randn(x) for x in (shape, columns, columns, (rows, 1), (rows, 1))]
    check_bits(te.fuse(lambda x, a, b, c, d: (x * a + b) * c + d), *given, elements=LARGE)


@pytest.mark.parametrize("rank", [5, 13])
def test_dimensions_that_cannot_be_joined(rank):
    x, y = torch.randn([2] * rank), torch.randn([2, 1] * (rank // 2) + [2])
    for elements in (0, LARGE):
        check_bits(te.add, laid_out(x, gap=1), y, elements=elements)


@pytest.mark.parametrize("layout", [{}, {"offset": 1}, {"gap": 3}])
def test_a_table_of_bytes(layout):
    q = laid_out(values(37, 100, dtype=torch.int8), **layout)
    check_bits(te.qgelu, q, torch.tensor([0.02]), 19, 0.05, 5, elements=LARGE)


def test_calls_that_differ_only_in_alignment_strides_or_numbers():
    x = torch.randn(6, 64)
    for layout, number in [({}, 2), ({"offset": 1}, 2), ({"gap": 2}, 2), ({"gap": 4}, 2), ({}, 3)]:
        check_bits(te.mul, laid_out(x, **layout), number, elements=LARGE)


@pytest.mark.parametrize("dtype", [F32, BF16], ids=short_name)
def test_a_row_is_divided_by_one_value_exactly(dtype):
    divisors = torch.cat([edge_values(dtype), values(60, dtype=dtype, seed=1)])[:, None]
    # A rare dividend sends its whole run to the divider, so some rows have one value throughout.
    x = torch.cat([edge_values(dtype).repeat_interleave(8), values(400, dtype=dtype)])
    x = x.expand(len(divisors), -1).contiguous()
    (result,), _ = on_gpu(te.div, x, divisors, elements=LARGE)
    assert_same_bits(result, (x.double() / divisors.double()).float().to(dtype))


def test_quotients_at_the_ends_of_the_range():
    exponents = torch.arange(-149.0, 128, 3, dtype=F64)
    divisors = ((1 + torch.rand(len(exponents), dtype=F64)) * 2**exponents).float()[:, None]
    quotients = torch.tensor([-150.0, -149, -140, -127, -126, -100, 0, 126, 127], dtype=F64)
    quotients = (2**quotients).repeat_interleave(16)
    x = (divisors * quotients * (1 + torch.rand(len(divisors), len(quotients)))).float()
    (result,), _ = on_gpu(te.div, x, -divisors, elements=LARGE)
    assert_same_bits(result, (x.double() / -divisors.double()).float())


@pytest.mark.parametrize("dtype", [torch.int8, torch.int32], ids=short_name)
@pytest.mark.parametrize("axis", [0, 1])
def test_huge_zero_points(dtype, axis):
    near = [sign * 2**bits + i for sign in (1, -1) for bits in (21, 24, 32, 62) for i in (-1, 0, 1)]
    zero_points = torch.tensor([0, 1, -5, 100, *near, 2**63 - 1, -(2**63), 7, -7])
    count = len(zero_points)
    scales = torch.full((count,), 0.5)
    x = (torch.randn(count, count) * 40 - zero_points.unsqueeze(1 - axis) / 2).float()

    def function(x, q, scales, zero_points):
        return (
            te.quantize(x, scales, zero_points, dtype, axis=axis),
            te.dequantize(q, scales, zero_points, axis=axis),
        )

    check_bits(function, x, values(count, count, dtype=dtype), scales, zero_points, elements=LARGE)


@pytest.mark.parametrize("elements", [0, LARGE])
@pytest.mark.parametrize(
    ("rows", "columns", "dtype"),
    [(1, 37, F32), (37, 1, F32), (1, 1, torch.int8), (19, 131, BF16), (40, 64, torch.int8)],
)
def test_triangles(rows, columns, dtype, elements):
    diagonals = torch.tensor([0, -1, 5, -(2**63), 2**63 - 1, 2**32, 1 - rows, columns - 1])
    x = torch.randint(1, 100, (len(diagonals), rows, columns)).to(dtype)
    out = laid_out(torch.zeros_like(x), offset=1, gap=1)

    def function(x, turned, diagonals, out):
        return (
            te.triu(x, diagonals, fill=-1),
            te.triu(x[:1, :1].expand(x.shape), diagonals),
            te.tril(turned, diagonals, out=out),
            te.tril(x, -1, out=x),
        )

    check_bits(function, x, laid_out(x, (0, 2, 1)), diagonals, out, elements=elements)


# Reductions


def pairwise(x):
    """The sum of each row of a matrix, in the order that CUDA promises."""
    x = F.pad(x, (0, 2 ** (x.shape[-1] - 1).bit_length() - x.shape[-1]))
    while x.shape[-1] > 1:
        x = x[:, 0::2] + x[:, 1::2]
    return x[:, 0] + 0


def check_sums(x, elements=0):
    """Each sum covers all dimensions but the first. The second round reads the first."""
    dims, dtype = tuple(range(1, x.dim())), torch.promote_types(x.dtype, F32)

    @te.fuse
    def function(x):
        total = x.to(dtype).sum(dims, keepdim=True)
        return total, (x.to(dtype) - total).sum(dims), x.amax(dims)

    (first, second, largest), _ = on_gpu(function, x, elements=elements)
    rows = x.flatten(1).to(dtype)
    assert_same_bits(first.flatten(), pairwise(rows))
    assert_same_bits(second, pairwise(rows - pairwise(rows)[:, None]))
    assert_same_bits(largest, x.amax(dims))


SIDE_BY_SIDE = {"order": (1, 0)}
ROWS = {
    "of 2": ((70, 2), F32, {}),
    "of 3": ((70, 3), F32, {}),
    "of 4 in two lanes": ((70, 4), F64, {}),
    "of 4 side by side": ((70, 4), BF16, SIDE_BY_SIDE),
    "short": ((150, 24), BF16, {}),
    "in a warp": ((5, 700), F32, {}),
    "in a block": ((3, 5001), F16, {"offset": 1}),
    "in a block, with a step": ((3, 3000), F64, {"step": 2}),
    "streamed": ((2, 40_003), F32, {}),
    "in parts": ((1, 140_001), F64, {}),
    "side by side": ((37, 21), F32, SIDE_BY_SIDE),
    "side by side in a block": ((40, 300), BF16, SIDE_BY_SIDE),
    "side by side in 4 parts": ((9, 4000), F32, SIDE_BY_SIDE),
    "side by side in many parts": ((8, 9001), F32, SIDE_BY_SIDE),
    "of several dimensions": ((3, 5, 7, 3), F32, {"gap": 1}),
    "of several dimensions, in packets": ((3, 50, 24), BF16, {"gap": 8}),
    "of several dimensions, turned": ((3, 6, 170), F32, {"order": (0, 2, 1)}),
    "turned, in pieces": ((3, 10, 48), F32, {"order": (2, 0, 1)}),
    "turned, in one piece": ((5, 3, 64), BF16, {"order": (0, 2, 1)}),
    "side by side, four to a thread": ((132, 700), BF16, SIDE_BY_SIDE),
}


@pytest.mark.parametrize("elements", [0, HUGE])
@pytest.mark.parametrize("name", ROWS)
def test_a_sum_is_pairwise(name, elements):
    shape, dtype, layout = ROWS[name]
    check_sums(laid_out(torch.randn(shape, dtype=dtype), **layout), elements)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_sum_is_pairwise_in_any_layout(seed):
    rng = random.Random(seed)
    shape = [rng.choice([1, 3, 9, 40]), *any_shape(rng, rng.choice([40, 400, 2000]))]
    x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
    x = in_any_layout(x.to(rng.choice([BF16, F32, F64])), rng)
    check_sums(x, rng.choice([0, LARGE, HUGE]))


@pytest.mark.parametrize("length", [4, 64, 77])
def test_a_sum_of_negative_zeros(length):
    check_sums(torch.full((3, length), -0.0))


@pytest.mark.parametrize("dtype", [torch.bool, torch.int8, torch.int64, F16], ids=short_name)
def test_the_end_of_a_row_adds_nothing(dtype):
    fused = te.fuse(lambda x: (x.amax(-1), x.amin(-1), (x != 0).sum(-1)))
    check_bits(fused, edge_values(dtype)[:, None].repeat(1, 37))


def test_many_reductions_of_long_rows():
    """Their partial results do not all fit in shared memory."""
    fused = te.fuse(lambda x: sum((x + i).square().sum(0) for i in range(20)))
    check_bits(fused, integers(700, 33, dtype=F64))


def test_a_program_so_long_that_a_thread_takes_one_element():
    def function(x):
        for _ in range(70):
            x = x.tanh()
        return x, x.amax(-1)

    check_bits(te.fuse(function), torch.randn(1, 9000))


# Gradients


def gradients(function, create_graph=False):
    def of(upstream, *given):
        given = [x.detach().requires_grad_() for x in given]
        return torch.autograd.grad(function(*given), given, upstream, create_graph=create_graph)

    return of


def check_exact_gradients(x, *others, elements=0):
    def function(x, *others):
        return sum(x * other for other in others)

    given = integers(*x.shape, dtype=x.dtype), x, *others
    results, _ = on_gpu(gradients(te.fuse(function)), *given, elements=elements)
    expected = gradients(function)(*[x.double() for x in given])
    for result, wanted in zip(results, expected, strict=True):
        torch.testing.assert_close(result, wanted.to(x.dtype), rtol=0, atol=0)


BROADCASTS = {
    "a row": ((70, 200), [(200,)], F32),
    "a row, over many slices": ((3000, 6), [(6,)], F16),
    "a column": ((70, 200), [(70, 1)], F16),
    "a long column": ((2, 140_000), [(2, 1)], F64),
    "a scalar": ((70, 200), [(1,)], BF16),
    "channels": ((5, 6, 7, 9), [(6, 1, 1)], F32),
    "a row, a column and a scalar": ((70, 201), [(201,), (70, 1), (1,)], F64),
    "long rows and their columns": ((3, 20_000), [(20_000,), (3, 1)], F32),
    "rows of 2 and their columns": ((300, 2), [(2,), (300, 1)], F32),
    "each dimension": ((6, 10, 40), [(1, 10, 40), (6, 1, 40), (6, 10, 1)], F16),
}


@pytest.mark.parametrize("name", BROADCASTS)
def test_gradients_of_broadcast_operands(name):
    shape, others, dtype = BROADCASTS[name]
    check_exact_gradients(*[integers(*x, dtype=dtype) for x in (shape, *others)])


@pytest.mark.parametrize("seed", SEEDS)
def test_gradients_of_any_broadcast(seed):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    shape, dtype = any_shape(rng), rng.choice([F16, F32, F64])
    shapes = [shape, *[broadcast_shape(shape, rng) for _ in range(rng.randint(1, 3))]]
    given = [in_any_layout(integers(*x, dtype=dtype), rng) for x in shapes]
    check_exact_gradients(*given, elements=rng.choice([0, LARGE, HUGE]))


def layer_norm(x, w, b):
    return F.layer_norm(x, w.shape, w, b)


def group_norm(x, w, b):
    return F.group_norm(x, 2, w, b)


def scaled_by_blocks(x, w, b):
    blocks = (x * w).unflatten(-1, (-1, 16))
    return (blocks / blocks.abs().amax(-1, keepdim=True)).flatten(-2) + b


NORMS = {
    "short rows": (layer_norm, (90, 20), {}),
    "rows of 4": (layer_norm, (90, 4), {}),
    "rows in a block": (layer_norm, (11, 1500), {}),
    "long rows": (layer_norm, (3, 9000), {}),
    "rows side by side": (layer_norm, (40, 50), SIDE_BY_SIDE),
    "groups": (group_norm, (3, 8, 5, 6), {}),
    "groups with channels last": (group_norm, (3, 8, 5, 6), {"order": (0, 2, 3, 1)}),
    "groups with channels last, in pieces": (group_norm, (3, 10, 4, 12), {"order": (0, 2, 3, 1)}),
    "channels last, with a result that is so too": (
        lambda x, w, b: (
            (x - x.mean((1, 2, 3), keepdim=True))
            / x.std((1, 2, 3), keepdim=True)
            * w[:, None, None]
            + b[:, None, None]
        ),
        (3, 10, 4, 12),
        {"order": (0, 2, 3, 1)},
    ),
    "blocks": (scaled_by_blocks, (20, 96), {}),
}


@pytest.mark.parametrize("elements", [0, LARGE])
def test_rows_in_two_layouts_keep_their_sums(elements):
    x, y = torch.randn(40, 577), laid_out(torch.randn(40, 577), **SIDE_BY_SIDE)
    (found,), _ = on_gpu(
        te.fuse(lambda x, y: x - (x * y).sum(-1, keepdim=True)), x, y, elements=elements
    )
    assert_same_bits(found, x - pairwise(x * y)[:, None])
    check_bits(
        te.fuse(lambda x, y: y.sub_((x * y).amax(-1, keepdim=True))), x, y, elements=elements
    )


@pytest.mark.parametrize("elements", [0, LARGE])
@pytest.mark.parametrize("name", NORMS)
def test_gradients_of_norms(name, elements):
    function, shape, layout = NORMS[name]
    given = [laid_out(torch.randn(shape, dtype=F64), **layout) for _ in range(2)]
    given += torch.randn(2, shape[1], dtype=F64)
    results, _ = on_gpu(gradients(te.fuse(function)), *given, elements=elements)
    torch.testing.assert_close(results, gradients(function)(*given), rtol=1e-10, atol=1e-10)


@pytest.mark.parametrize("length", [96, 9600])
def test_sums_of_columns_beside_blocks(length):
    """A backward pass that is recorded finds the blocks' scales again."""

    @te.fuse
    def function(x, w, b):
        return te.fake_quantize_blocks(x * w / x.square().sum(-1, keepdim=True), "int8", 16) * b

    given = integers(9, length), integers(9, length), integers(length) + 4, integers(length)
    recorded = gradients(function, create_graph=True)
    for result, wanted in zip(on_gpu(recorded, *given)[0], recorded(*given), strict=True):
        torch.testing.assert_close(result, wanted, rtol=0, atol=1e-5 * wanted.abs().max().item())


# Block formats

BLOCKS = [
    ("mxfp8", None, (5, 96), {}),
    ("mxfp4", None, (40, 64), SIDE_BY_SIDE),
    ("nvfp4", None, (5, 48), {"offset": 1}),
    ("int4", 256, (3, 512), {}),
    ("int4", 2, (5, 6), {}),
    ("int4", 6, (5, 20), {"gap": 2}),
    ("int4", None, (2, 40_000), {}),
    ("int4", None, (8, 5000), SIDE_BY_SIDE),
    ("int4", (32, 1), (64, 40), {}),
    ("int8", (4, 1, 1), (8, 3, 20), {}),
    ("fp8_e4m3", (16, 32), (40, 80), {}),
    ("fp8_e5m2", (-1, -1), (300, 1000), {}),
]


@pytest.mark.parametrize(("name", "block", "shape", "layout"), BLOCKS)
def test_block_formats(name, block, shape, layout):
    def function(x):
        data, scale = te.quantize_blocks(x, name, block)
        return data, scale, te.dequantize_blocks(data, scale, name, block)

    check_bits(function, laid_out(torch.randn(shape, dtype=BF16), **layout), elements=LARGE)


@pytest.mark.parametrize("length", [96, 4096, 40_960])
def test_blocks_within_a_reduced_row(length):
    fused = te.fuse(lambda x: te.quantize_blocks(x / x.square().sum(-1, keepdim=True), "mxfp4"))
    check_bits(fused, integers(2, length))


def test_blocks_that_are_not_finite():
    x = torch.randn(4, 64)
    x[0, 3], x[1, 63], x[2, :32] = NAN, -INF, 0
    check_bits(te.fake_quantize_blocks, x, "mxfp8")


# Writes to inputs. All sums here are exact, so they have the CPU's bits.


@pytest.mark.parametrize(
    ("shape", "layout"),
    [
        ((70, 4), {}),
        ((3, 3000), {}),
        ((2, 40_000), {}),
        ((1, 300_000), {}),
        ((8, 5000), SIDE_BY_SIDE),
    ],
)
def test_state_for_each_row(shape, layout):
    def function(x, state):
        new = state + x.sum(-1, keepdim=True)
        x *= new - 2 * state
        return x, state.copy_(new)

    check_bits(te.fuse(function), laid_out(integers(*shape), **layout), integers(shape[0], 1))


@pytest.mark.parametrize(
    ("shape", "order"),
    [((3, 5, 32), None), ((2, 160, 256), None), ((8, 600, 8), (1, 2, 0)), ((1, 2100, 256), None)],
)
def test_state_for_each_block(shape, order):
    def function(x, state):
        new = state + x.amax(-1, keepdim=True) + x.sum((1, 2), keepdim=True)
        x *= new
        return x, state.copy_(new)

    given = integers(*shape), integers(*shape[:2], 1)
    check_bits(te.fuse(function), *[laid_out(x, order) for x in given])


@pytest.mark.parametrize("count", [100, 2000, 5500])
@pytest.mark.parametrize("sharers", [2, 3])
def test_state_that_a_few_positions_share(sharers, count):
    """Three positions may lie in different warps, and all must read the old state."""

    def function(x, state):
        square = x.square()
        result = square * state
        return result, state.mul_(square.sum((1, 2), keepdim=True))

    check_bits(te.fuse(function), integers(2, count, sharers) + 4, integers(2, count, 1) + 4)


def test_state_for_blocks_that_are_longer_than_those_of_the_result():
    """The launch that writes has only the short blocks, and a warp holds half of a long one."""

    def function(x, a, b, c, state):
        terms = x / x.amax((2, 3), keepdim=True)
        for _ in range(20):  # too costly for one launch
            terms = terms.tanh()
        new = state + terms.amax((1, 2, 3), keepdim=True)
        return x * new * (a + b + c) / x.amax(-1, keepdim=True), state.copy_(new)

    given = [torch.rand(1, 512, 8, 16, dtype=F64) for _ in range(4)]
    check_bits(te.fuse(function), *given, torch.rand(1, 512, 1, 1, dtype=F64))


def test_one_state_takes_the_old_value_of_another():
    def function(x, first, second):
        total = x.sum((1, 2), keepdim=True)
        old, largest = first + total, x.amax(-1, keepdim=True)
        return x * old * largest, first.copy_(largest), second.copy_(old)

    given = integers(8, 600, 8), integers(8, 600, 1), integers(8, 600, 1)
    check_bits(te.fuse(function), *[laid_out(x, (1, 2, 0)) for x in given])


@pytest.mark.parametrize(("first", "elements"), [(3, 0), (2**31 - 20_004, HUGE)])
def test_one_position_of_a_row_that_is_read_again(first, elements):
    @te.fuse
    def marked(x, target):
        # In the second case, the positions wrap around within a run.
        is_target = torch.arange(first, first + x.shape[1], device=x.device).int() == target
        picked = torch.where(is_target, x, 0).sum(-1, keepdim=True)
        x.copy_(torch.where(is_target, x - 7, x - picked))
        return picked

    # The first and the last lie outside the row.
    places = torch.tensor([-1, 0, 7, 8, 20_003, 20_004, 40_002, 40_003])[:, None]
    x = laid_out(integers(len(places), 40_003, dtype=BF16), gap=5)
    with generated_sources() as sources:
        check_bits(marked, x, (places + first).int(), elements=elements)
    assert ("pick<" in "".join(sources)) == (elements == 0)
