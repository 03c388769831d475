"""Matrix products in fused functions, against eager PyTorch and against float64."""

import itertools
import random

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
from tests.support import against_eager
from tests.support.against_eager import in_some_layout, strides_of
from tests.support.checks import INF, NAN, allocated_by, assert_same_bits
from tests.support.format_oracle import FORMATS
from tests.support.graphs import Of
from tests.support.routes import on_every_route
from torch_elemwise._execute.function import PlannedFunction
from torch_elemwise._ir import products
from torch_elemwise._runtime import processor
from torch_elemwise._runtime.plans import plan_of

FLOATS = [torch.float32, torch.float16, torch.bfloat16]
OURS = "a product of few rows"


@pytest.fixture(autouse=True)
def _our_kernel_takes_any_weight(monkeypatch):
    """Lets small products test it. test_product_routes.py tests the rule itself."""
    monkeypatch.setattr(products, "_range_of_ours", lambda *_: products._Range(8, 0))


def function_of(text):
    return eval(f"lambda x, w, b=None: {text}", {"torch": torch, "F": F, "te": te})


def derivatives(result, leaves, order):
    found, generator = [], torch.Generator().manual_seed(1)
    for remaining in range(order, 0, -1):
        seed = torch.randn(result.shape, generator=generator).to(result)
        gradients = torch.autograd.grad(
            result, leaves, seed, create_graph=remaining > 1, materialize_grads=True
        )
        found += gradients
        result = sum(x.square().sum() for x in gradients)
    return found


def check(text, *inputs, order=1, tolerance=None):
    """Says whether eager gave a result. If it raises, the fused function must raise too."""
    function = function_of(text)
    fused, label = te.fuse(function), f"{text} on {[(x.shape, x.stride()) for x in inputs]}"
    inputs = [x.detach().requires_grad_(order > 0 and x.is_floating_point()) for x in inputs]
    try:
        expected = function(*inputs)
    except against_eager.ERRORS:
        with pytest.raises(RuntimeError):
            pytest.fail(f"{label} gave {fused(*inputs)}")
        return False
    results = fused(*inputs), expected
    assert not expected.numel() or strides_of(results[0]) == strides_of(expected), label
    leaves = [x for x in inputs if x.requires_grad]
    ours, its = ([x, *derivatives(x, leaves, order * x.requires_grad)] for x in results)
    for found, wanted in zip(ours, its, strict=True):
        close = {"equal_nan": True, "msg": lambda text: f"{label}: {text}"}
        if tolerance and wanted.numel():
            close |= {"rtol": tolerance, "atol": tolerance * wanted.abs().max().item()}
        torch.testing.assert_close(found, wanted, **close)
    return True


def assert_accurate(found, x, weight, bias=0.0):
    """Allows one rounding of the result, and a few in float32 of the size of its terms."""
    x, weight = x.double(), weight.double()
    exact, size = x @ weight + bias, x.abs() @ weight.abs() + abs(bias)
    limits = torch.finfo(found.dtype)
    allowed = limits.eps / 2 * (exact.abs() + limits.tiny) + 2**-22 * size
    assert found.shape == exact.shape
    assert ((found.double() - exact).abs() <= allowed).all()


def random_call(rng):
    m, k, n = (rng.choice([0, 1, 1, 2, 3, 5, 9, 11]) for _ in range(3))
    batches = [(), (), (1,), (2,), (3, 1), (3, 2), (0,)]
    x = rng.choice([(k,), (m, k), (*rng.choice(batches), m, k)])
    k += rng.random() < 0.1
    kind = rng.randrange(5)
    if kind == 0:
        bias = rng.choice([(n,), (1,), (), *[(m, n), (m, 1)] * (len(x) == 2), (n + 2,)])
        return "F.linear(x, w, b)", x, (n, k), bias
    if kind == 1:
        return "F.linear(x, w)", x, rng.choice([(n, k), (n, k), (k,), (1, n, k)])
    if kind == 2:
        factors = rng.choice(["", "alpha=2", "beta=0", "alpha=0, beta=-1", "alpha=-3, beta=2"])
        bias = rng.choice([(n,), (), (m, n), (m, 1), (1, m, n)])
        return f"torch.addmm(b, x, w, {factors})", rng.choice([x, x[-2:]]), (k, n), bias
    w = rng.choice([(k,), (k, n), (*rng.choice(batches), k, n), (*x[:-2], k, n)])
    if kind == 3:
        return rng.choice(["x.mm(w)", "torch.bmm(x, w)"]), x, w
    return rng.choice(["x @ w", "torch.linalg.matmul(x, w)", "w.__rmatmul__(x)"]), x, w


def test_each_gives_pytorchs_result_and_gradients_or_its_error():
    rng, ran = random.Random(0), 0
    for _ in range(500):
        text, *shapes = random_call(rng)
        dtype = rng.choice([torch.float32] * 4 + [torch.float64, torch.int8, torch.int64])
        inputs = [in_some_layout(rng, shape, dtype) for shape in shapes]
        ran += check(text, *inputs, tolerance=1e-5 * dtype.is_floating_point)
    assert 250 < ran < 450


AMONG_OTHER_OPS = [
    "F.gelu(F.linear(x.sin(), w, b)) * x[:, :1]",
    "F.linear(F.silu(F.linear(x, w)), w.T) + x",
    "torch.addmm(b, x, w.T, alpha=0.25, beta=-1.5).tanh()",
    "(x.flip(0, 1) @ w.flip(1).T).flip(1).square()",
    "torch.cat([x @ w.T, x[:, :2]], 1).square()",
    "torch.stack([x @ w.T, F.linear(x, w, b).exp()], -1)",
    "(x[:1].expand(x.shape) @ w[:1].expand(6, 4).T).T.contiguous().square()",
    "(x.view(-1, 2, 2) @ x.view(-1, 2, 2).mT).softmax(-1)",
    "(x.view(-1, 1, 1, 4) @ w.view(3, 4, 2)).cos()",
    "(w @ x[0]).sin() @ b",
    "(w @ x.view(-1, 4, 1)).square() + (w[None] @ x.view(-1, 1, 4).mT).sin()",
]


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [3, 12])
@pytest.mark.parametrize("text", AMONG_OTHER_OPS)
def test_among_other_ops_up_to_second_derivatives(text, rows, device):
    inputs = [torch.randn(shape).to(device) for shape in [(rows, 4), (6, 4), (6,)]]
    assert check(text, *inputs, order=2, tolerance=2e-5)


def test_third_derivatives():
    inputs = [torch.randn(shape, dtype=torch.float64) for shape in [(2, 3, 4), (5, 4), (5,)]]
    assert check("F.linear(x, w, b).sin()", *inputs, order=3, tolerance=1e-10)


# Rows of x, terms and outputs. The last three are cut into slabs or into panels.
SIZES = [
    (1, 1, 1),
    (1, 576, 40),
    (2, 130, 67),
    (3, 33, 200),
    (4, 256, 3),
    (5, 7, 129),
    (8, 300, 19),
]
SIZES += [(6, 1400, 1330), (1, 33000, 2), (2, 3, 9000)]


@pytest.mark.kernels
@pytest.mark.cpu_only
@pytest.mark.parametrize("stored", [None, torch.float32, torch.float16, torch.int8, torch.uint8])
@pytest.mark.parametrize("dtype", FLOATS)
def test_few_rows_are_accurate_in_each_layout(dtype, stored):
    fused = te.fuse(lambda x, w, b: F.linear(x, w.to(x.dtype), b))
    for m, k, n in SIZES:
        x, b = torch.randn(m, k).to(dtype), torch.randn(n).to(dtype)
        w = (torch.rand(n, k) * 9 - 4 * (stored != torch.uint8)).to(stored or dtype)
        with_gaps = torch.stack([w, w], -1)[..., 0]
        for weight in (w, w.T.contiguous().T, *[with_gaps] * (k < 200)):
            assert_accurate(fused(x, weight, b), x, w.to(dtype).T, b.double())
    assert (
        str(fused).count(OURS) == str(fused).count("pass 1 of 1") == str(fused).count("pass ") > 0
    )


def quantized(format, shape, block):
    """Gives the data and the keywords of a matrix whose blocks have scales of several sizes."""
    real = torch.randn(shape) * 2.0 ** torch.randint(-3, 3, shape)
    options = {"tensor_scale": torch.tensor(0.3)} if format == "nvfp4" else {}
    if format == "uint4":
        scale = te.quantize_blocks(real, "int4", block)[1].bfloat16()
        options = {"scale": scale, "zero_point": torch.randint(5, 11, scale.shape).byte()}
    data, scale = te.quantize_blocks(real, format, block, **options)
    return data, options | {"scale": scale}


@pytest.mark.kernels
@pytest.mark.cpu_only
@pytest.mark.parametrize("block", [None, 128, 24, 5, (3, 32), (-1, 1), (-1, -1)], ids=str)
@pytest.mark.parametrize("format", FORMATS)
def test_each_format_is_read_as_it_is_stored(format, block):
    def weight(data, options):
        return te.dequantize_blocks(data, format=format, block=block, **options)

    along = te.fuse(lambda x, data, options: F.linear(x, weight(data, options)))
    down = te.fuse(lambda x, data, options: x @ weight(data, options))
    large = [(8, (530, 1100))] * (block in (None, 24))
    for rows, shape in [(1, (41, 576)), (2, (9, 134)), (3, (21, 350)), *large]:
        data, options = quantized(format, shape, block)
        real = weight(data, options)
        for fused, matrix in ((along, real.T), (down, real)):
            x = torch.randn(rows, len(matrix))
            assert_accurate(fused(x, data, options), x, matrix)
    assert all(f"{OURS} in float32, with scaled" in str(x) for x in (along, down))


SCALED = [
    "w.to(x.dtype) * b[:, None]",
    "b[:24] * w.to(x.dtype)",
    "(w.to(x.dtype) - 3) * 0.125",
    "((w.T.float() - b.round()) * b).to(x.dtype).T",
    "te.dequantize_blocks(w, 0.25, 'int8', zero_point=-3, dtype=x.dtype)",
    "te.dequantize_blocks(w.T.contiguous().T, b[:, None], 'int8', dtype=x.dtype)",
    "te.dequantize_blocks(w.view(torch.uint8)[:, ::2], b[0].abs(), 'int4', dtype=x.dtype)",
    "te.dequantize_blocks(w.byte()[:, 12:], b[:3], 'uint4', 8, zero_point=8).to(x.dtype)",
    "(w & 63).view(torch.float8_e4m3fn).to(x.dtype) * b[:, None]",
    "te.dequantize_blocks(w.flip(0, 1), b.flip(0)[:, None], 'int8', dtype=x.dtype)",
]


@pytest.mark.kernels
@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("text", SCALED)
def test_other_ways_to_write_a_scaled_weight(text, dtype):
    w, b = torch.randint(-128, 128, (40, 24), dtype=torch.int8), torch.randn(40).to(dtype)
    real = function_of(text)(torch.empty(0), w, b.float())
    for product, matrix in ((f"F.linear(x, {text})", real.T), (f"x @ ({text})", real)):
        fused, x = te.fuse(function_of(product)), torch.randn(2, len(matrix)).to(dtype)
        assert_accurate(fused(x, w, b), x, matrix)
        assert "with scaled" in str(fused)


def test_a_rounding_that_a_wider_product_would_show_is_kept():
    x, w = torch.randn(2, 64), torch.randint(-128, 128, (8, 64), dtype=torch.int8)
    for text in ("(w * b).bfloat16().float()", "b.half().float()", "b.half().bfloat16().float()"):
        b = torch.rand(8, 1 if "w" in text else 64)
        found = te.fuse(function_of(f"F.linear(x, {text})"))(x, w, b)
        assert_accurate(found, x, function_of(text)(x, w, b).T)


@pytest.mark.parametrize("format", FORMATS)
def test_the_weight_is_never_stored_in_float(format):
    data, options = quantized(format, (256, 512), None)

    @te.fuse
    def layer(x):
        for _ in range(12):  # so long a function stores each value that it reads twice
            weight = te.dequantize_blocks(data, format=format, **options)
            x = (F.linear(x, weight).tanh() @ weight).tanh()
        return x

    x = torch.randn(1, 2, 512, requires_grad=True)
    assert "decoded" not in plan_of(lambda: layer(x).sum().backward())
    assert allocated_by(lambda: layer(x).sum().backward()) < 256 * 512 * 4


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [2, 20])
def test_gradients_reach_the_scale_of_a_weight(rows, device):
    data, scale = te.quantize_blocks(torch.randn(6, 40), "int4", 16)
    inputs = torch.randn(rows, 40).to(device), data.to(device), scale.to(device)
    text = "F.linear(x, te.dequantize_blocks(w, b, 'int4', 16)).sin()"
    assert check(text, *inputs, order=2, tolerance=1e-4)


def test_a_scale_that_is_a_number_is_still_checked():
    fused = te.fuse(function_of("F.linear(x, te.dequantize_blocks(w, b, 'int8'))"))
    with pytest.raises((ValueError, RuntimeError), match="scale"):
        fused(torch.ones(1, 4), torch.ones(2, 4, dtype=torch.int8), torch.tensor(-1.0))


@pytest.mark.kernels
@pytest.mark.cpu_only
@pytest.mark.parametrize("format", [None, "int8", "int4", "fp8_e4m3", "fp8_e5m2"])
def test_nan_and_infinity_are_those_of_the_plain_formula(format):
    def weight(w, scale):
        return te.dequantize_blocks(w, scale, format) if format else w

    along = te.fuse(lambda x, w, scale: F.linear(x, weight(w, scale)))
    down = te.fuse(lambda x, w, scale: x @ weight(w, scale))
    for special, place in itertools.product([INF, NAN, 3e38], ["x", "weight", "scale"]):
        real = torch.randn(13, 38) / 100
        w, scale = te.quantize_blocks(real, format) if format else (real, torch.ones(13, 1))
        if place == "scale" and special != 3e38:
            scale[11] = special
        elif place == "weight" and w.is_floating_point():
            w[11, 37] = torch.tensor(special).to(w.dtype)
        real = weight(w, scale)
        for fused, matrix in ((along, real.T), (down, real)):
            x = torch.rand(3, len(matrix))
            x[1, -2] = special if place == "x" else 1
            expected = (x[:, :, None] * matrix).sum(1)
            torch.testing.assert_close(fused(x, w, scale), expected, equal_nan=True)


@pytest.mark.parametrize("shape", [(3000, 300), (3, 70000), (70000, 6)], ids=str)
def test_the_bits_do_not_depend_on_the_threads(shape, set_threads):
    data, scale = te.quantize_blocks(w := torch.randn(shape), "mxfp4")

    @te.fuse
    def products(x, y):
        real = te.dequantize_blocks(data, scale, "mxfp4")
        return F.linear(x, w), y @ w, F.linear(x, real), y @ real

    x, y, found = torch.randn(3, shape[1]), torch.randn(1, shape[0]), []
    for threads in (1, 2, 5):
        set_threads(threads)
        found.append(torch.cat([z.flatten() for z in products(x, y)]))
        assert_same_bits(found[-1], found[0])


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [1, 12])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_autocast(dtype, rows, device):
    x, w, b = (torch.randn(shape).to(device) for shape in [(rows, 16), (16, 16), (16,)])
    texts = ["F.linear(x, w, b)", "x.bfloat16() @ w", "x[None].bmm(w[None])", "b.addmm(x, w)"]
    with torch.autocast(device, dtype):
        for text in [*texts, "x.double() @ w.double()"]:
            assert check(text, x, w, b, tolerance=2 * torch.finfo(dtype).eps)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [2, 12])
def test_autocast_that_the_function_turns_on_or_off(rows, device):
    def function(x, w):
        with torch.autocast(device, enabled=False):
            exact = x @ w
        with torch.autocast(device, torch.float16):
            return exact, x @ w

    x, w = torch.randn(rows, 8).to(device), torch.randn(8, 5).to(device)
    for is_on in (False, True):
        with torch.autocast(device, torch.bfloat16, is_on):
            torch.testing.assert_close(te.fuse(function)(x, w), function(x, w))


@pytest.mark.kernels
@pytest.mark.parametrize("precision", ["highest", "high"])
@pytest.mark.parametrize("dtype", [*FLOATS, torch.float64])
def test_many_rows_run_in_pytorchs_kernel_with_its_settings(dtype, precision, device):
    x, w, b = (torch.randn(shape).to(device, dtype) for shape in [(4, 16, 64), (32, 64), (32,)])
    fused, before = te.fuse(function_of("F.linear(x, w, b)")), torch.get_float32_matmul_precision()
    fused(x, w, b)
    torch.set_float32_matmul_precision(precision)
    try:
        assert_same_bits(fused(x, w, b).cpu(), F.linear(x, w, b).cpu())
    finally:
        torch.set_float32_matmul_precision(before)
    assert "PyTorch's addmm" in str(fused)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [1, 3, 12])
@pytest.mark.parametrize("terms", [1, 4])
def test_a_product_may_replace_its_own_operand(rows, terms, device):
    def function(x, w, b):
        x.copy_(x @ w)
        b.copy_(torch.addmm(b, x, w))
        w[0] = x[0] @ w

    ours = [
        torch.randn(shape).to(device) for shape in [(rows, terms), (terms, terms), (rows, terms)]
    ]
    function(*(its := [x.clone() for x in ours]))
    te.fuse(function)(*ours)
    torch.testing.assert_close(ours, its)


@pytest.mark.kernels
@pytest.mark.parametrize("rows", [2, 12])
def test_a_result_is_rounded_into_a_part_of_another_tensor(rows, device):
    text = "torch.stack([(x @ w).bfloat16(), (x @ w.flip(1)).bfloat16()], 2).permute(1, 0, 2)"
    x, w = torch.randn(rows, 8).to(device), torch.randn(8, 21).to(device)
    assert check(text, x, w, order=0)


@pytest.mark.parametrize("rows", [2, 12])
def test_a_beta_of_zero_ignores_nan(rows):
    x, w, b = torch.randn(rows, 3), torch.randn(3, 4), torch.full((4,), NAN)
    assert check("torch.addmm(b, x, w, beta=0)", x, w, b, order=0)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x @ w", r"\[2, 3\] and \[4, 3\] cannot be multiplied"),
        ("F.linear(x, w.double())", "same dtype"),
        ("F.linear(x, w, x)", "do not broadcast"),
        ("x.bool() @ w.bool().T", "no product of torch.bool"),
        ("torch.addmm(w[:, 0], x, w.T, alpha=1e300)", "overflows"),
        ("x @ w[0, 0]", "at least one dimension"),
    ],
)
def test_an_error_names_its_cause(text, message):
    with pytest.raises(RuntimeError, match=message):
        te.fuse(function_of(text))(torch.ones(2, 3), torch.ones(4, 3))


def test_the_backward_pass_does_not_repeat_the_product():
    x, w = torch.randn(12, 5, requires_grad=True), torch.randn(11, 5, requires_grad=True)
    total = te.fuse(function_of("F.gelu(F.linear(x, w))"))(x, w).sum()
    assert plan_of(total.backward).count("product by PyTorch") == 2


@pytest.mark.parametrize("text", ["w @ x", "x.mT @ w[None]"])
def test_a_matrix_that_a_batch_shares_gets_one_gradient(text):
    x, w = torch.randn(50, 64, 2), torch.randn(64, 64, requires_grad=True)
    fused = te.fuse(function_of(text))
    fused(x, w).sum().backward()
    assert allocated_by(lambda: fused(x, w).sum().backward()) < 50 * w.nbytes / 4


@pytest.mark.parametrize("rows", [2, 12])
def test_an_uncounted_write_to_a_scale_leaves_the_gradient(rows):
    data, scale = te.quantize_blocks(torch.randn(6, 32), "int8")
    x, real = torch.randn(rows, 32, requires_grad=True), te.dequantize_blocks(data, scale, "int8")
    result = te.fuse(function_of("F.linear(x, te.dequantize_blocks(w, b, 'int8'))"))(x, data, scale)
    scale.data.zero_()
    result.sum().backward()
    torch.testing.assert_close(x.grad, real.sum(0).expand_as(x))


def test_one_plan_serves_few_rows_and_one_many(monkeypatch):
    monkeypatch.setattr(processor, "prefers_onednn", lambda: False)  # a third kernel has its plan
    plans, plan = [], PlannedFunction._plan
    function = function_of("F.linear(x, te.dequantize_blocks(w, b, 'int4', 16)).relu()")
    calls = []
    for i, rows in enumerate([2, 3, 8, 9, 30, 5, 77]):
        data, scale = te.quantize_blocks(torch.randn(100 + i, 176 + 32 * i), "int4", 16)
        inputs = torch.randn(rows, 176 + 32 * i), data, scale
        calls.append((inputs, function(*inputs)))
    monkeypatch.setattr(PlannedFunction, "_plan", lambda *args: plans.append(1) or plan(*args))
    fused = te.fuse(function)
    for inputs, expected in calls:
        torch.testing.assert_close(fused(*inputs), expected, rtol=1e-4, atol=1e-4)
    assert len(plans) == 2


def layers(x, w, b):
    hidden = F.gelu(F.linear(x, w, b))
    return (
        torch.addmm(b[:4], hidden[0], w, alpha=0.5) + (hidden @ hidden.mT).sum() * (x @ w[0])[0, 0]
    )


@on_every_route
def test_on_every_route(route):
    inputs = [torch.randn(shape, requires_grad=True) for shape in [(2, 3, 4), (6, 4), (6,)]]
    results = route(layers, *inputs)(*inputs), layers(*inputs)
    ours, its = ([x, *derivatives(x, inputs, 1)] for x in results)
    torch.testing.assert_close(ours, its, rtol=1e-4, atol=1e-4)


def test_under_transforms():
    x, w, b = torch.randn(5, 2, 3, 4), torch.randn(6, 4), torch.randn(6)
    found = []
    for function in (te.fuse(layers), layers):
        batched = torch.func.vmap(function, (0, None, None))(x, w, b)
        found.append(
            [batched, *[f(function, 1)(x[0], w, b) for f in (torch.func.jacfwd, torch.func.jacrev)]]
        )
    torch.testing.assert_close(*found, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_linear_and_the_weights_op_whole(strict):
    function = function_of("F.linear(x * 2, te.dequantize_blocks(w, b, 'int4', 16)).relu()")
    inputs = torch.randn(2, 3, 32), *te.quantize_blocks(torch.randn(6, 32), "int4", 16)
    shapes = (({1: torch.export.Dim("length")}, None, None),)
    fused = te.fuse(function)
    program = torch.export.export(
        Of(lambda *x: fused(*x)), inputs, dynamic_shapes=shapes, strict=strict
    )
    (linear,) = [x for x in program.graph.nodes if x.target is torch.ops.aten.linear.default]
    assert linear.args[1].target is torch.ops.elemwise.dequantize_blocks.default
    longer = torch.randn(2, 40, 32), *inputs[1:]
    torch.testing.assert_close(program.module()(*longer), function(*longer))
