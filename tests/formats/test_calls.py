"""The ops of the block formats with errors, gradients, fusion, compilers and transforms."""

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_elemwise as te
from tests.support.checks import NO_GPU, allocated_by
from tests.support.format_oracle import (
    COMPUTED,
    E4M3,
    assert_same,
    levels_of,
    spread_values,
    values_of,
)
from tests.support.row_functions import rms_norm
from torch_elemwise._runtime.plans import plan_of

X = spread_values(4, 64)


def assert_all_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        assert_same(values_of(x), values_of(y))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: te.quantize_blocks(X, "fp4"), "'fp4', but must be one of 'int8', .*'nvfp4'"),
        (lambda: te.quantize_blocks(X, "int8", 0), "block is 0, but must be a positive length"),
        (lambda: te.quantize_blocks(X, "int8", 2.5), "block is 2.5, but must be"),
        (lambda: te.quantize_blocks(X, "int8", (2, 2, 2)), "3 lengths, but must have at most 2"),
        (lambda: te.quantize_blocks(X[:, :7], "int4"), "is 7, but must be even"),
        (lambda: te.quantize_blocks(X.int(), "int8"), "int32, but must be float16"),
        (lambda: te.quantize_blocks(X[0, 0], "int8"), "at least one dimension"),
        (lambda: te.quantize_blocks(X, "uint4"), "scale must be given"),
        (lambda: te.quantize_blocks(X, "int8", 32, scale=X[:, :3]), r"must have \[4, 2\]"),
        (lambda: te.quantize_blocks(X, "int8", scale=0.0), "quantize_blocks: .*positive"),
        (lambda: te.quantize_blocks(X, "int8", zero_point=1), "needs a given scale"),
        (lambda: te.quantize_blocks(X, "int4", scale=1.0, zero_point=8), "between -8 and 7"),
        (lambda: te.quantize_blocks(X, "mxfp8", scale=1.0, zero_point=1), "takes no zero_point"),
        (lambda: te.quantize_blocks(X, "mxfp4", tensor_scale=2.0), "only nvfp4"),
        (lambda: te.dequantize_blocks(X.byte(), 1.0, "int8"), "must be torch.int8"),
        (lambda: te.dequantize_blocks(X.char(), 1.0, "int8", dtype=E4M3), "must be float16"),
        (lambda: te.add(X.to(E4M3), 1), "float8_e4m3fn"),
        (lambda: te.fuse(lambda x: x.to(E4M3) * 2)(X), "8_e4m3fn"),
    ],
)
def test_errors_give_the_expected_value(call, message):
    with pytest.raises((ValueError, TypeError, RuntimeError), match=message):
        call()


def test_a_given_scale_is_returned_as_a_copy():
    scale = torch.rand(4, 1).half() + 1
    kept = te.quantize_blocks(X, "int8", scale=scale)[1]
    assert kept.equal(scale)
    assert kept.data_ptr() != scale.data_ptr()


@pytest.mark.parametrize("format", COMPUTED)
def test_a_computed_scale_is_straight_through(format):
    x = X.clone().requires_grad_()
    assert torch.autograd.grad(te.fake_quantize_blocks(x, format), x, X)[0].equal(X)
    assert not any(part.requires_grad for part in te.quantize_blocks(x, format))


@pytest.mark.parametrize(
    ("format", "inside", "outside"),
    [
        ("int4", [-8.5, 7.49], [-8.51, 7.5]),
        ("mxfp4", [6.9, -6.0], [7.0, -9.0]),
        ("fp8_e4m3", [464, -464], [465, -1e9]),
    ],
)
def test_a_given_scale_has_the_lsq_gradient(format, inside, outside):
    steps = torch.tensor([[*inside, 1.3, -0.7, *outside]])
    x, scale = (steps / 4).requires_grad_(), torch.tensor([[0.25]], requires_grad=True)
    seed = torch.arange(1.0, 7)[None]
    result = te.fake_quantize_blocks(x, format, -1, scale=scale)
    of_x, of_scale = torch.autograd.grad(result, (x, scale), seed)
    is_inside = torch.arange(6) < 4
    assert of_x.equal(seed * is_inside)
    torch.testing.assert_close(of_scale.sum(), (seed * (result * 4 - steps * is_inside)).sum())


def test_the_scale_of_dequantize_has_its_true_gradient():
    data, scale = te.quantize_blocks(X, "int4", 24)
    result = te.dequantize_blocks(data, scale.requires_grad_(), "int4", 24)
    products = torch.from_numpy(levels_of(data, "int4")).float() * X
    expected = torch.stack([part.sum(1) for part in products.split(24, 1)], 1)
    torch.testing.assert_close(torch.autograd.grad(result, scale, X)[0], expected)


@pytest.mark.parametrize("format", COMPUTED)
@pytest.mark.parametrize("block", [None, 100, (128, 128)], ids=str)
def test_only_the_results_are_allocated(format, block):
    x = spread_values(256, 512)
    data, scale = te.quantize_blocks(x, format, block)
    te.dequantize_blocks(data, scale, format, block)  # whose plan keeps a few bytes
    assert allocated_by(lambda: te.quantize_blocks(x, format, block)) == data.nbytes + scale.nbytes
    assert allocated_by(lambda: te.dequantize_blocks(data, scale, format, block)) == x.nbytes


FEEDERS = {"norm": rms_norm, "gate": lambda x, w: F.silu(x) * w}


@pytest.mark.parametrize("format", COMPUTED)
@pytest.mark.parametrize("feeder", FEEDERS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_anything_feeds_any_format_in_one_pass(format, feeder, dtype):
    x, w = spread_values(70, 256).to(dtype), spread_values(256).to(dtype)
    for block in (None, 128):
        fused = te.fuse(lambda x, w, n=block: te.quantize_blocks(FEEDERS[feeder](x, w), format, n))
        expected = te.quantize_blocks(te.fuse(FEEDERS[feeder])(x, w), format, block)
        assert_all_same(fused(x, w), expected)
        assert "pass 1 of 1" in str(fused)


@pytest.mark.cuda
@pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)
@pytest.mark.parametrize(("format", "width"), [("fp8_e4m3", 96), ("nvfp4", 96), ("mxfp8", 2048)])
def test_a_norm_and_a_format_are_one_kernel(format, width):
    x, w = spread_values(5, width).cuda(), spread_values(width).cuda()
    fused = te.fuse(lambda x, w: te.quantize_blocks(rms_norm(x, w), format))
    assert plan_of(fused, x, w).count("kernel from NVRTC") == 1
    assert_all_same(fused(x, w), te.quantize_blocks(te.fuse(rms_norm)(x, w), format))


def round_trips(x, scale):
    data, computed = te.quantize_blocks(x * 2, "nvfp4", tensor_scale=scale)
    back = te.dequantize_blocks(data, computed, "nvfp4", tensor_scale=scale)
    return data, computed, back, te.fake_quantize_blocks(x, "int4", 24, scale=scale, zero_point=1)


@pytest.mark.parametrize("is_fused", [False, True])
@pytest.mark.parametrize("backend", [None, "aot_eager", "elemwise"])
def test_numbers_and_shapes_may_change(is_fused, backend):
    torch.compiler.reset()
    function = te.fuse(round_trips) if is_fused else round_trips
    if backend:
        function = torch.compile(function, backend=backend, fullgraph=True)
    for rows, scale in [(4, 0.5), (4, 0.25), (7, 3.0), (9, 0.1)]:
        x = spread_values(rows, 64)
        assert_all_same(function(x, scale), round_trips(x, scale))


def test_inductor_forward_and_backward():
    def function(x):
        data, scale = te.quantize_blocks(x, "mxfp4")
        return te.fake_quantize_blocks(x + 1, "mxfp8") * te.dequantize_blocks(data, scale, "mxfp4")

    torch.compiler.reset()
    x = X.clone().requires_grad_()
    results = [torch.compile(function, fullgraph=True)(x), function(x)]
    assert_all_same(*[(y, *torch.autograd.grad(y, x, X)) for y in results])


def test_fakes_vmap_and_schemas():
    expected = te.quantize_blocks(X, "int4", 24)
    assert_all_same(torch.ops.elemwise.quantize_blocks.default(X, "int4", 24), expected)
    assert_all_same(torch.vmap(lambda x: te.quantize_blocks(x, "int4", 24))(X), expected)
    with FakeTensorMode() as mode:
        fakes = te.quantize_blocks(mode.from_tensor(X), "int4", 24)
    for made in (fakes, te.quantize_blocks(X.to("meta"), "int4", 24)):
        assert [(x.shape, x.dtype) for x in made] == [(x.shape, x.dtype) for x in expected]
    traced = torch.fx.symbolic_trace(lambda x: te.quantize_blocks(x, "int4", 24))
    assert_all_same(traced(X), expected)
