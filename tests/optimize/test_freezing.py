"""te.optimize(freeze=True)."""

import copy
import functools

import onnx
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.export import Dim, export

import torch_elemwise as te
import torch_elemwise.onnx
from benchmarks import networks
from tests.support.graphs import Of
from tests.support.onnx_runtime import run
from torch_elemwise._optimize.freezing.layers import FloatLayer, Int8Layer
from torch_elemwise._runtime import packed_kernels
from torch_elemwise._runtime.extension import _C

needs_int8 = pytest.mark.skipif(not packed_kernels.has_int8_kernels(), reason="needs x86-64")


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def normed(*arguments, **options):
    convolution = nn.Conv2d(*arguments, **options)
    norm = nn.BatchNorm2d(convolution.out_channels)
    for values in (norm.weight, norm.bias, norm.running_mean, norm.running_var):
        values.uniform_(0.5, 1.5)
    return nn.Sequential(convolution, norm)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(normed(3, 16, 3, 2, 1), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(
            normed(16, 32, 1, bias=False),
            nn.ReLU6(True),
            normed(32, 32, 3, padding=2, dilation=2, groups=32),
            nn.Hardswish(True),
            normed(32, 16, (1, 3), padding=(0, 1)),
        )
        self.head = nn.Linear(16 * 8 * 8, 300)
        self.eval()

    def forward(self, x):
        x = self.stem(x)
        y = self.block(x)
        y += x
        return self.head(y.relu_().view(x.shape[0], -1))


def layers(module, kind):
    return [x for x in module.modules() if isinstance(x, kind)]


def distance(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def test_a_float_network():
    model, x = Network(), torch.randn(2, 3, 32, 32)
    exported = export(model, (x,))
    before, weights = str(exported), copy.deepcopy(model.state_dict())
    module, report = te.optimize(exported, freeze=True)
    assert (report._packed, len(layers(module, FloatLayer))) == (5, 4)
    assert not any(op in module.code for op in ("batch_norm", "relu", "hardswish", "aten.add"))
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        assert distance(module(given), model(x)) < 1e-5
    assert str(exported) == before
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert te.optimize(exported)[1]._packed == 0


@pytest.mark.parametrize("activation", [nn.Identity(), F.relu, F.relu6, F.hardswish, F.silu])
@pytest.mark.parametrize("added", [None, (2, 3, 5, 5), (3, 1, 1)], ids=str)
def test_what_follows_a_convolution(activation, added):
    convolution = nn.Conv2d(3, 3, 1)
    model = Of(lambda x, y: activation(convolution(x) if added is None else y + convolution(x)))
    model.convolution, inputs = convolution, (torch.randn(2, 3, 5, 5) * 9, torch.randn(added or 1))
    module, report = te.optimize(export(model, inputs), freeze=True)
    assert report._packed == 1
    torch.testing.assert_close(module(*inputs), model(*inputs), check_stride=True)


@pytest.mark.skipif(_C.instruction_set() not in ("avx2", "avx512"), reason="needs AVX2")
@pytest.mark.parametrize("activation", [nn.Identity(), F.relu, F.relu6, F.hardswish])
def test_our_own_convolutions(activation):
    layers = nn.ModuleList(
        [normed(3, 24, 3, 2, 1), normed(24, 24, 5, padding=2, groups=24), normed(24, 24, 1)]
    )

    def forward(x):
        x = activation(layers[0](x))
        return activation(x + layers[2](activation(layers[1](x))))

    model, x = Of(forward), torch.randn(2, 3, 20, 30) * 9
    model.layers = layers.eval()
    shapes = [({0: Dim.AUTO, 2: Dim.AUTO, 3: Dim.AUTO},)]
    module, _ = te.optimize(export(model, (x,), dynamic_shapes=shapes), freeze=True)
    with torch.profiler.profile() as profile:
        module(x)
    assert [event.name for event in profile.events()].count("_elemwise::convolution") == 3
    x[1, 2, 0, 0] = torch.nan
    last = x.contiguous(memory_format=torch.channels_last)
    for given in (x, x, x[:, :, :7, :9].contiguous(), x[:1], last, x.mT, x.mT):
        torch.testing.assert_close(
            module(given), model(given), rtol=1e-5, atol=1e-4, equal_nan=True, check_stride=True
        )
    with torch.autocast("cpu"):
        assert module(x).dtype == model(x).dtype
    with torch.enable_grad():
        assert module(x.requires_grad_()).requires_grad


def test_weights_are_packed_again_for_other_threads(set_threads):
    model, x = nn.Conv2d(3, 4, 1), torch.randn(1, 3, 4, 4)
    (layer,) = layers(te.optimize(export(model, (x,)), freeze=True)[0], FloatLayer)
    first = layer.kernel()
    assert layer.kernel() is first
    set_threads(torch.get_num_threads() + 1)
    torch.testing.assert_close(layer(x), model(x))
    assert layer.kernel() is not first


def test_other_shapes_copies_exports_and_gradients():
    model, x = Network(), torch.randn(2, 3, 32, 32)
    module, _ = te.optimize(export(model, (x,), dynamic_shapes=[{0: Dim.AUTO}]), freeze=True)
    other = torch.randn(5, 3, 32, 32)
    again = export(module, (other,)).module()
    for form in (module, copy.deepcopy(module), again, torch.compile(module, backend="eager")):
        assert distance(form(other), model(other)) < 1e-5
    with torch.enable_grad():
        gradients = [torch.autograd.grad(f(x.requires_grad_()).sum(), x) for f in (module, model)]
    assert distance(gradients[0][0], gradients[1][0]) < 1e-4


class Stateful(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv2d(3, 4, 3), nn.Conv2d(3, 4, 3)
        self.register_buffer("total", torch.zeros(4))
        self.register_buffer("table", torch.rand(4))

    def forward(self, x):
        early = self.first(x)
        later = self.second(x * 2)
        flat = (active := later.sigmoid()).view(-1)
        flat[:5] = 0
        x.add_(1)
        self.total.add_(early.mean((0, 2, 3)))
        return early, active, later, self.total * 2, self.table.exp(), x.sum() * self.table.sqrt()


def test_writes_strides_and_returned_constants():
    model, x = Stateful(), torch.randn(2, 3, 6, 6)
    module, report = te.optimize(export(copy.deepcopy(model), (x.clone(),)), freeze=True)
    assert report._packed == 1
    assert report._folded >= 1
    for _ in range(3):
        found, expected = module(x.clone()), model(x.clone())
        torch.testing.assert_close(found, expected, check_stride=True)
        found[4].zero_()


def test_random_numbers_are_not_folded():
    module, _ = te.optimize(
        export(Of(lambda x: x + torch.rand(9)), (x := torch.ones(9),)), freeze=True
    )
    assert not module(x).equal(module(x))


def test_a_batch_norm_fuses_with_its_activation_without_freezing():
    model, x = nn.Sequential(normed(3, 8, 1), nn.Hardswish(True)).eval(), torch.randn(2, 3, 9, 9)
    module, report = te.optimize(export(model, (x,)))
    assert (report.groups, report.skipped.total()) == (1, 0)
    for given in (x, x.contiguous(memory_format=torch.channels_last)):
        torch.testing.assert_close(module(given), model(given), check_stride=True)
    torch.testing.assert_close(te.fuse(model[0][1])(y := model[0][0](x)), model[0][1](y))
    with pytest.raises(NotImplementedError, match="inference form"):
        te.fuse(lambda y: F.batch_norm(y, None, None, training=True))(y)


@functools.cache
def quantized(style, **options):
    model, x = Network(), torch.randn(2, 3, 32, 32)
    return export(networks.quantized(model, x, style, **options), (x,)), x


STYLES = [("x86", {}), ("x86", {"reduce_range": True}), ("xnnpack", {})]
STYLES += [(style, {"is_dynamic": True}) for style in ("x86", "xnnpack")]


def quantized_layers(style, options):
    """Of the network's five, XNNPACK's dynamic quantizer takes only the linear one."""
    return 1 if style == "xnnpack" and options.get("is_dynamic") else 5


@needs_int8
@pytest.mark.parametrize(("style", "options"), STYLES, ids=str)
def test_pt2e(style, options):
    exported, x = quantized(style, **options)
    module, report = te.optimize(exported, freeze=True)
    reasons = " ".join(reason for _, reason in report.skipped)
    if packed_kernels.int8_sums_saturate() and not options.get("reduce_range"):
        assert "would saturate" in reasons
        assert not layers(module, Int8Layer)
    else:
        assert len(layers(module, Int8Layer)) == quantized_layers(style, options), report
    assert distance(module(x), exported.module()(x)) < 0.02


@needs_int8
@pytest.mark.parametrize(("style", "options"), STYLES, ids=str)
def test_each_int8_layer_is_within_a_step(style, options):
    """With weights of 7 bits, which saturate on no processor."""
    exported, x = copy.deepcopy(quantized(style, **options))
    for weight in exported.state_dict.values():
        if weight.dtype == torch.int8 and weight.dim() > 1:
            weight.clamp_(-64, 64)
    module, report = te.optimize(exported, freeze=True)
    assert len(layers(module, Int8Layer)) == quantized_layers(style, options), report

    def compare(layer, inputs, result):
        steps = 1 if result.dtype == torch.uint8 else 1e-4
        torch.testing.assert_close(
            result.float(), layer.original(*inputs).float(), rtol=0, atol=steps
        )

    for layer in layers(module, Int8Layer):
        layer.register_forward_hook(compare)
    for given in (x, x * 3):
        assert distance(module(given), exported.module()(given)) < 0.02


def test_a_dynamic_model_exports_though_the_stock_one_does_not(tmp_path):
    exported, x = quantized("x86", is_dynamic=True)
    te.onnx.export(te.optimize(exported)[0], (x,), tmp_path / "ours.onnx", verbose=False)
    assert distance(run(tmp_path / "ours.onnx", [x])[0], exported.module()(x)) < 0.02


@pytest.mark.parametrize("freeze", [False, True])
@pytest.mark.parametrize("style", ["x86", "xnnpack"])
def test_onnx_keeps_the_pairs(style, freeze, tmp_path):
    exported, x = quantized(style)
    module = te.optimize(exported, freeze=freeze)[0]
    wrapped = nn.Sequential(module)
    te.onnx.export(wrapped if freeze else module, (x,), tmp_path / "ours.onnx", verbose=False)
    assert wrapped[0] is module
    torch.onnx.export(exported, (x,), tmp_path / "stock.onnx", verbose=False)
    ours, stock = (
        [node.op_type for node in onnx.load(tmp_path / f"{name}.onnx").graph.node]
        for name in ("ours", "stock")
    )
    assert ours == stock
    assert ours.count("QuantizeLinear") >= 5
    assert run(tmp_path / "ours.onnx", [x])[0].equal(run(tmp_path / "stock.onnx", [x])[0])
