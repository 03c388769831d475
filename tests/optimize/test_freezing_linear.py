"""The kernels of a frozen linear layer, for float weights and for torchao's."""

import copy
import gc
import re

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export
from torchao import quantization as ao
from torchao.prototype.mx_formats.inference_workflow import NVFP4WeightOnlyConfig

import torch_elemwise as te
from tests.support.graphs import Of
from torch_elemwise._fusion.purity import prove
from torch_elemwise._optimize.freezing.linear_layers import LinearLayer
from torch_elemwise._runtime import packed_kernels, processor
from torch_elemwise._runtime.plans import plan_of

INPUTS, OUTPUTS = 256, 1030  # the last panel is not full
HAS_PANELS = torch.backends.cpu.get_cpu_capability() in ("AVX2", "AVX512")
ANY_LENGTH = [{1: Dim.AUTO}]


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def rows(count, dtype=torch.float32):
    return torch.randn(1, count, INPUTS, dtype=dtype)


def frozen(model, x, **options):
    module, report = te.optimize(export(model, (x,), **options), freeze=True)
    assert report._packed == 1, report
    return module


def assert_close(found, expected):
    tolerance = 1e-5 if expected.dtype == torch.float32 else 0.03
    torch.testing.assert_close(
        found, expected, rtol=tolerance, atol=tolerance, check_stride=True, equal_nan=True
    )


def assert_is_replayed(module, x):
    (layer,) = (part for part in module.modules() if isinstance(part, LinearLayer))
    _, doubt = prove((x, *layer._operands, layer.bias, layer._function), [])
    assert not doubt


def ops_of(module, x):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        module(x)
    return {event.name for event in profile.events()}


class Product(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.linear = function, nn.Linear(INPUTS, OUTPUTS)
        self.matrix = nn.Parameter(self.linear.weight.t().contiguous())

    def forward(self, x):
        return self.function(self, x)


FORMS = {
    "linear": lambda self, x: self.linear(x),
    "addmm": lambda self, x: torch.addmm(self.linear.bias, x[0], self.matrix),
    "mm": lambda self, x: x[0].mm(self.linear.weight.t()),
    "matmul": lambda self, x: x @ self.matrix,
    "written": lambda self, x: (y := self.linear(x)) + y[..., :1].mul_(2),
}


@pytest.mark.parametrize(
    ("form", "dtype"),
    [*[(x, torch.float32) for x in FORMS], ("linear", torch.bfloat16), ("addmm", torch.float16)],
    ids=str,
)
def test_any_number_of_rows(form, dtype):
    model = Product(FORMS[form]).to(dtype)
    module = frozen(model, rows(5, dtype), dynamic_shapes=ANY_LENGTH)
    assert " weights, rows 2" in plan_of(module, rows(2, dtype))
    for count in (2, 8, 20, 70, 300, 3):
        x = torch.randn(1, INPUTS, count, dtype=dtype).mT if count == 70 else rows(count, dtype)
        x[0, 1, 7] = torch.nan
        assert_close(module(x), model(x))


@pytest.mark.skipif(not (torch.backends.mkl.is_available() and HAS_PANELS), reason="needs AVX2")
@pytest.mark.parametrize(
    ("prefers_onednn", "shapes", "op"),
    [
        (False, None, "mkl::_mkl_linear"),
        (True, None, "_elemwise::panel_linear"),
        (False, ANY_LENGTH, "_elemwise::panel_linear"),
    ],
)
def test_many_rows_take_the_faster_packed_kernel(prefers_onednn, shapes, op, monkeypatch):
    monkeypatch.setattr(processor, "prefers_onednn", lambda: prefers_onednn)
    model, x = Product(FORMS["linear"]), rows(64)
    module = frozen(model, x, dynamic_shapes=shapes)
    assert op in ops_of(module, x)
    assert_close(module(x), model(x))


@pytest.mark.skipif(not HAS_PANELS, reason="needs AVX2")
def test_panels_start_at_seven_rows():
    module = frozen(Product(FORMS["linear"]), rows(5), dynamic_shapes=ANY_LENGTH)
    assert ["_elemwise::panel_linear" in ops_of(module, rows(n)) for n in (6, 7)] == [False, True]


@pytest.mark.parametrize("packing", [packed_kernels.panel_linear, packed_kernels.onednn_linear])
@pytest.mark.parametrize("threads", [1, 2, 5])
def test_a_packed_kernel_is_exact_at_the_edges_of_its_blocks(packing, threads, set_threads):
    set_threads(threads)
    for outputs, inputs, has_bias in [(1, 1, True), (64, 513, False), (191, 1100, True)]:
        weight, bias = torch.randint(-9, 9, (inputs, outputs)).float().t(), torch.ones(outputs)
        kernel = packing(weight, bias if has_bias else None, 128)
        for count in (0, 1, 7, 50, 193, 400):
            x = torch.randint(-9, 9, (count, inputs)).float()
            assert kernel(x).equal(x @ weight.t() + has_bias)


def test_the_panels_are_checked():
    kernel = packed_kernels.panel_linear(torch.ones(3, 4), None, 1)
    for x in (torch.ones(2, 5), torch.ones(2, 4).double(), torch.ones(())):
        with pytest.raises(RuntimeError, match="rows of 4 float32"):
            kernel(x)


def test_few_rows_need_no_copy_of_the_weight(monkeypatch):
    monkeypatch.delattr(packed_kernels, "linear_packing")
    model, x = Product(FORMS["addmm"]), rows(3)
    module = frozen(model, x)
    assert_close(module(x), model(x))
    (layer,) = (x for x in module.modules() if isinstance(x, LinearLayer))
    assert layer.weight.data_ptr() == model.matrix.data_ptr()


def test_a_number_of_rows_that_depends_on_values():
    linear = nn.Linear(INPUTS, OUTPUTS)
    model = Of(lambda x: linear(x[x[..., 0] > 0]))
    model.linear = linear
    module = frozen(model, x := rows(200))
    for given in (x, -x.abs(), x - 2):
        assert_close(module(given), model(given))


CONFIGS = {
    "int8": (ao.Int8WeightOnlyConfig, {}, "Int8"),
    "int8 groups": (ao.Int8WeightOnlyConfig, {"granularity": ao.PerGroup(32)}, "Int8"),
    "int4": (
        ao.IntxWeightOnlyConfig,
        {
            "weight_dtype": torch.int4,
            "granularity": ao.PerGroup(32),
            "mapping_type": ao.MappingType.ASYMMETRIC,
        },
        "Int8",
    ),
    "fp8": (ao.Float8WeightOnlyConfig, {}, "E4M3"),
    "nvfp4": (NVFP4WeightOnlyConfig, {}, "Nibbles"),
}


def quantized(name, dtype=torch.bfloat16):
    config, options, _ = CONFIGS[name]
    model = nn.Sequential(nn.Linear(INPUTS, 128, dtype=dtype))
    ao.quantize_(model, config(**options))
    return model


def float_matrices():
    tensors = (x for x in gc.get_objects() if type(x) is torch.Tensor)
    return sum(x.numel() == INPUTS * 128 and x.element_size() > 1 for x in tensors)


@pytest.mark.parametrize(
    ("name", "dtype"), [*[(x, torch.bfloat16) for x in CONFIGS], ("int4", torch.float32)], ids=str
)
def test_torchaos_weights_are_read_as_they_are_stored(name, dtype):
    model = quantized(name, dtype)
    before = float_matrices()
    module = frozen(model, rows(5, dtype), dynamic_shapes=ANY_LENGTH)
    assert re.search(f"product .* of .*{CONFIGS[name][2]}", plan_of(module, rows(2, dtype)))
    for x in (rows(2, dtype), rows(100, dtype)):
        assert_close(module(x), model(x))
    assert float_matrices() <= before
    assert_is_replayed(module, rows(2, dtype))


@pytest.mark.parametrize("name", ["int4", "nvfp4"])
def test_a_change_to_a_torchao_weight_is_refused(name):
    model, x = quantized(name), rows(2, torch.bfloat16)
    module, expected = frozen(model, x), model(x)
    apart = copy.deepcopy(module)
    with pytest.raises(RuntimeError, match=r"cannot load a new 0\.weight"):
        module.load_state_dict(quantized(name).state_dict(), assign=True)
    module.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    assert_close(module(x), expected)
    weight = module.get_parameter("0.weight")
    weight.qdata = weight.qdata.flip(0)
    with pytest.raises(RuntimeError, match="since freezing"):
        module(x)
    assert_close(apart(x), expected)
    apart.get_parameter("0.weight").qdata[-1].zero_()
    with pytest.raises(RuntimeError, match="since freezing"):
        apart(x)


@pytest.mark.parametrize("name", ["int8 groups", "nvfp4"])
def test_a_load_into_the_original_is_refused_though_it_keeps_the_first_elements(name):
    model, x = quantized(name), rows(2, torch.bfloat16)
    module, state = frozen(model, x), copy.deepcopy(model.state_dict())
    state["0.weight"].qdata[-1].zero_()
    model.load_state_dict(state)
    with pytest.raises(RuntimeError, match="since freezing"):
        module(x)


class Dequantizing(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function
        self.register_buffer("data", torch.randint(-99, 99, (256, 256), dtype=torch.int8))
        self.register_buffer("scale", torch.rand(256) / 999)

    def forward(self, x):
        return F.linear(x, self.function(self.data, self.scale))


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda data, scale: data.float() * scale, 1),
        (lambda data, scale: (data.float().t() * scale).t(), 1),
        (lambda data, scale: (data.t().float() * scale[:, None]).t(), 1),
        (lambda data, scale: (data * scale[0]).t(), 1),
        (lambda data, scale: data.float() * scale[0].double(), 1),
        (lambda data, scale: (data * scale).bfloat16().float(), 0),
        (lambda data, scale: (data - scale) * scale, 0),
    ],
)
def test_weights_that_a_model_dequantizes_itself(function, count):
    model, x = Dequantizing(function), rows(2)
    module, report = te.optimize(export(model, (x,)), freeze=True)
    assert report._packed == count
    assert_close(module(x), model(x))


@pytest.mark.parametrize("name", ["float", "fp8", "nvfp4"])
def test_gradients_autocast_and_export_see_the_replaced_ops(name):
    model = nn.Linear(INPUTS, OUTPUTS) if name == "float" else quantized(name)
    x = rows(2, torch.float32 if name == "float" else torch.bfloat16)
    module = frozen(model, x)
    assert_close(module(x), model(x))
    assert_close(export(module, (x,)).module()(x), model(x))
    with torch.autocast("cpu"):
        assert module(x).equal(model(x))
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x) for f in (module, model)]
    torch.testing.assert_close(*gradients)
