"""Casts and block formats against an exact oracle, and against torchao."""

import numpy as np
import pytest
import torch

import torch_elemwise as te
from tests.support import format_oracle as oracle
from tests.support import on_device
from tests.support.checks import INF, NAN, NO_GPU, assert_same_bits
from tests.support.format_oracle import (
    COMPUTED,
    E2M1,
    E4M3,
    E5M2,
    E8M0,
    FORMATS,
    assert_same,
    every_half,
    spread_values,
    values_of,
)

on_gpu = [pytest.mark.cuda, pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)]


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=on_gpu)])
def place(request):
    return request.param


def moved(x, place):
    if not isinstance(x, torch.Tensor):
        return x
    return x.view(torch.uint8).to(place).view(x.dtype) if x.itemsize == 1 else x.to(place)


def check(x, format, block=None, place="cpu", **given):
    levels, scales, reals = oracle.quantized(x, format, block, **given)
    x, given = x.to(place), {key: moved(value, place) for key, value in given.items()}
    data, scale = te.quantize_blocks(x, format, block, **given)
    assert data.dtype == FORMATS[format][0]
    if "scale" not in given:
        assert (scale.dtype, scale.shape) == (FORMATS[format][2], scales.shape)
    assert_same(np.broadcast_to(values_of(scale), scales.shape), scales)
    matters = ~np.isnan(reals) | ("scale" in given)
    assert_same(oracle.levels_of(data, format)[matters], levels[matters])
    others = {key: value for key, value in given.items() if key != "scale"}
    assert_same(values_of(te.dequantize_blocks(data, scale, format, block, **others)), reals)
    faked = te.fake_quantize_blocks(x, format, block, **given)
    assert faked.dtype == x.dtype
    assert_same(values_of(faked), values_of(torch.from_numpy(reals).to(x.dtype)))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_casts_of_every_half_and_every_code(dtype, place):
    sizes = torch.from_numpy(oracle.SIZES[dtype]).float()
    ties = (sizes[1:] + sizes[:-1]) / 2
    near = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)])
    for x in (every_half(torch.bfloat16), every_half(torch.float16), torch.cat([near, -near])):
        expected = oracle.decoded(oracle.encoded(values_of(x), dtype, dtype == E5M2), dtype)
        assert_same(values_of(te.cast(x.to(place), dtype)), expected)
    codes = torch.arange(256).byte().to(place).view(dtype)
    for wide in (torch.float32, torch.bfloat16, torch.float16, torch.float64):
        assert_same(values_of(te.cast(codes, wide)), oracle.decoded(range(256), dtype))


@pytest.mark.cuda
@pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)
@pytest.mark.parametrize("elements", [0, on_device.LARGE], ids=["one at a time", "in pairs"])
@pytest.mark.parametrize("index", [0, 1])
@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
def test_casts_on_each_gpu_give_the_cpus_codes(dtype, index, elements):
    """The first simulated GPU converts in hardware, and the second has none for it."""
    if index >= torch.cuda.device_count():
        pytest.skip("needs two GPUs")
    sizes = torch.from_numpy(oracle.SIZES[dtype]).float()
    past = 2 * sizes[-1:] - sizes[-2:-1]  # the next size, if there were one
    ties = (sizes + torch.cat([sizes[1:], past])) / 2
    near = [ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0)]
    x = torch.cat([sizes, past, *near, torch.tensor([1e-45, 1e-38, 3.4e38, INF, NAN])])
    # Each value comes in both halves of a pair, and beside values of every kind.
    x = torch.cat([x, -x])
    x = torch.cat([x, x[:1], x, x[torch.randperm(len(x))]])
    codes = torch.arange(256).byte()
    codes = torch.cat([codes, codes[:1], codes]).view(dtype)
    with on_device.as_if_of(elements):
        for wide in (torch.float32, torch.bfloat16, torch.float16):
            # A GPU keeps no sign when it widens float16's NaN.
            given = (x.where(x == x, NAN) if wide == torch.float16 else x).to(wide)
            encoded = te.cast(moved(given, f"cuda:{index}"), dtype)
            assert same_bytes(moved(encoded, "cpu"), te.cast(given, dtype))
            decoded = te.cast(moved(codes, f"cuda:{index}"), wide)
            assert_same_bits(decoded, te.cast(codes, wide))


@pytest.mark.parametrize("dtype", [E4M3, E5M2], ids=str)
@pytest.mark.parametrize("length", [1, 7, 31, 64, 100, 1000])
def test_casts_in_fused_functions(dtype, length):
    def function(x, codes):
        narrow = (x * 3).to(dtype)
        return narrow, narrow.float() + codes.float(), codes.float() * 2

    x = every_half(torch.bfloat16)[:: 2**16 // length][:length].float()
    codes = (torch.arange(length) * 37 % 256).byte().view(dtype)
    rounded = oracle.decoded(oracle.encoded(values_of(x * 3), dtype, dtype == E5M2), dtype)
    narrow, total, doubled = te.fuse(function)(x, codes)
    assert_same(values_of(narrow), rounded)
    with np.errstate(invalid="ignore"):
        assert_same(values_of(total), (rounded + values_of(codes)).astype(np.float32))
    assert_same(values_of(doubled), values_of(codes) * 2)


@pytest.mark.parametrize("format", FORMATS)
def test_every_bfloat16_beside_a_given_scale(format):
    x = every_half(torch.bfloat16).view(8, -1)
    scale = torch.tensor([1, 0.3, 2**-126, 2**100, 1, 7, 0.01, 1e-3]).view(8, 1)
    zero_point = {"zero_point": 3} if format in oracle.LEAST else {}
    check(x, format, -1, scale=1.0)
    check(x.t().contiguous().view(8, -1), format, -1, scale=scale, **zero_point)


@pytest.mark.parametrize("format", COMPUTED)
def test_every_bfloat16_with_a_computed_scale(format):
    x = every_half(torch.bfloat16)
    check(x.view(-1, 256), format, 32)
    check(x[torch.randperm(len(x), generator=torch.Generator().manual_seed(0))], format, 16)


@pytest.mark.parametrize("format", FORMATS)
def test_every_code_at_every_stored_scale(format):
    dtype, _, scale_dtype, _ = FORMATS[format]
    data = torch.arange(256).byte().expand(256, -1).contiguous().view(dtype)
    scale = torch.arange(256).byte().view(256, 1)
    scale = scale / 7 if scale_dtype == torch.float32 else scale.view(scale_dtype)
    with np.errstate(all="ignore"):
        expected = (oracle.levels_of(data, format) * values_of(scale)).astype(np.float32)
    for wide in (torch.float32, torch.bfloat16):
        found = te.dequantize_blocks(data, scale, format, -1, dtype=wide)
        assert_same(values_of(found), values_of(torch.from_numpy(expected).to(wide)))


@pytest.mark.parametrize("format", COMPUTED)
def test_special_blocks(format, place):
    x = spread_values(8, 64)
    x[0], x[1], x[2, 3], x[3, 40], x[4, 0] = 0, -0.0, NAN, INF, 3e38
    x[5] *= 1e-42
    check(x, format, 32 if place == "cuda" else 16, place)


@pytest.mark.parametrize("format", COMPUTED)
@pytest.mark.parametrize(
    ("shape", "block"),
    [
        ((4,), None),
        ((3, 2, 96), None),
        ((5, 70), 32),
        ((5, 70), 7),
        ((5, 70), 1),
        ((3, 10), 128),
        ((2, 70_000), -1),
        ((130, 200), (128, 128)),
        ((2, 9, 12), (-1, -1)),
        ((2, 9, 12), (2, 4, 6)),
        ((8, 6), (4, 1)),
    ],
    ids=str,
)
def test_blocks_of_any_shape(format, shape, block):
    check(spread_values(*shape), format, block)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64], ids=str)
def test_other_dtypes_and_layouts(dtype, set_threads):
    set_threads(2)
    x = spread_values(96, 1024).to(dtype)
    for format in ("int4", "fp8_e4m3", "nvfp4"):
        for view in (x, x.t(), x[::3, 2:130], x[:1].expand(3, -1)):
            check(view, format, 32)


def test_given_parameters(place):
    x, generator = spread_values(6, 70), torch.Generator().manual_seed(0)
    scale = torch.rand(6, 3, generator=generator) + 0.1
    zero_point = torch.randint(8, (6, 3), generator=generator)
    check(x, "uint4", 32, place, scale=scale.half(), zero_point=zero_point.byte())
    check(x, "nvfp4", 32, place, tensor_scale=torch.tensor(0.037))
    if place == "cpu":
        check(x, "int8", 32, scale=scale[0], zero_point=zero_point[:, :1] - 100)
        check(x, "int4", 32, scale=0.3, zero_point=-8)
        check(x, "mxfp4", 32, scale=(zero_point + 124).byte().view(E8M0))
        check(x, "nvfp4", 32, scale=scale.to(E4M3), tensor_scale=3.0)
        check(x * 0, "nvfp4", tensor_scale=torch.tensor(0.0))


@pytest.mark.parametrize("format", COMPUTED)
def test_nothing(format):
    for shape in [(0, 32), (3, 0)]:
        data, scale = te.quantize_blocks(torch.ones(shape), format)
        assert te.dequantize_blocks(data, scale, format).shape == shape


def test_the_logarithm_is_not_rounded():
    x = torch.full((32,), 2.0**20).nextafter(torch.zeros(()))
    assert values_of(te.quantize_blocks(x, "mxfp8")[1]) == 2**11


def same_bytes(x, y):
    return x.view(torch.uint8).flatten().equal(y.view(torch.uint8).flatten())


@pytest.mark.parametrize(("format", "dtype"), [("mxfp8", E4M3), ("mxfp4", E2M1)])
def test_mx_is_torchaos(format, dtype):
    mx = pytest.importorskip("torchao.prototype.mx_formats.mx_tensor")
    x = spread_values(64, 256)
    scale, data = mx.to_mx(x, dtype, 32, mx.ScaleCalculationMode.FLOOR)
    assert all(map(same_bytes, te.quantize_blocks(x, format), (data, scale)))


@pytest.mark.parametrize("tensor_scale", [None, torch.tensor(0.037)])
def test_nvfp4_is_torchaos(tensor_scale):
    nv = pytest.importorskip("torchao.prototype.mx_formats.nvfp4_tensor")
    x = spread_values(64, 256)
    scale, data = nv.nvfp4_quantize(x, 16, tensor_scale)
    ours = te.quantize_blocks(x, "nvfp4", tensor_scale=tensor_scale)
    assert all(map(same_bytes, ours, (data, scale)))


@pytest.mark.parametrize(("format", "dtype"), [("fp8_e4m3", E4M3), ("fp8_e5m2", E5M2)])
@pytest.mark.parametrize("block", [(1, 256), (1, 128), (32, 128)])
def test_fp8_is_torchaos(format, dtype, block):
    ao = pytest.importorskip("torchao.quantization.quant_primitives")
    x = spread_values(64, 256)
    scale = ao._choose_scale_float8(x, list(block), dtype)
    data = ao._quantize_affine_float8(x, scale, dtype)
    assert all(map(same_bytes, te.quantize_blocks(x, format, block), (data, scale)))
    expected = ao._dequantize_affine_float8(data, scale)
    assert te.dequantize_blocks(data, scale, format, block).equal(expected)
