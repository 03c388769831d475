"""Dynamic int8 runs on ONNX Runtime's integer kernels, with eager's codes."""

from collections import Counter

import pytest
import torch
import torch.ao.quantization.fx._decomposed
import torch.nn.functional as F
from torch.export import Dim

import torch_elemwise as te
import torch_elemwise.onnx
from benchmarks import networks
from tests.support.export_models import Lambda
from tests.support.onnx_runtime import kernel_types, node_types, run
from torch_elemwise._export.onnx import dynamic
from torch_elemwise._runtime.packed_kernels import has_int8_kernels, int8_sums_saturate

pt2e = torch.ops.quantized_decomposed
RANGES = [(0, 255, torch.uint8), (0, 127, torch.uint8), (-128, 127, torch.int8)]


def samples():
    """Among them are ties, and ranges so narrow that the least scale counts."""
    x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(0))
    ties = (torch.arange(x.numel()) % 511 / 2 - 100).view_as(x)
    return [x, x[:, :4] * 1e-3, x.abs() + 5, -x.abs() - 5, x * 0, x * 1e30, ties]


def test_the_codes_and_their_parameters_are_exact(tmp_path):
    """This fails if what te.optimize inlines is not what the patterns match."""

    def function(x):
        results = []
        for least, most, dtype in RANGES:
            chosen = pt2e.choose_qparams.tensor(x, least, most, 2.0**-12, dtype)
            results += [pt2e.quantize_per_tensor.tensor(x, *chosen, least, most, dtype), *chosen]
        return results

    shapes, path = (({1: Dim("tokens", min=2)},),), tmp_path / "model.onnx"
    exported = torch.export.export(Lambda(function), (samples()[0],), dynamic_shapes=shapes)
    module, given = te.optimize(exported)[0], (samples()[0],)
    te.onnx.export(torch.export.export(module, given, dynamic_shapes=shapes[0]), (), path)
    types = Counter(node_types(path))
    assert (types["QuantizeLinear"], types["Round"]) == (2 * len(RANGES), 0)
    for x in samples():
        torch.testing.assert_close(run(path, [x]), function(x), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("style", "freeze"), [("x86", False), ("x86", True), ("xnnpack", False)], ids=str
)
def test_an_optimized_linear_layer_is_one_integer_kernel(style, freeze, tmp_path):
    torch.manual_seed(0)
    x, path = samples()[0], tmp_path / "model.onnx"
    if freeze and not has_int8_kernels():
        pytest.skip("freezing makes the weights float32 here")
    # It does so too where the sums of the full range would saturate.
    options = {"reduce_range": int8_sums_saturate()} if freeze else {}
    with torch.no_grad():
        layer = torch.nn.Linear(64, 8).eval()
        model = networks.quantized(layer, x, style, is_dynamic=True, **options)
        module = te.optimize(torch.export.export(model, (x,)), freeze=freeze)[0]
        table = te.onnx.translation_table()
        torch.onnx.export(module, (x,), path, custom_translation_table=table, verbose=False)
        assert "MatMulInteger" in node_types(path)
        assert "MatMulIntegerToFloat" in kernel_types(path)
        for given in (x, x * 1e-3, x.abs() + 1):
            torch.testing.assert_close(run(path, [given])[0], model(given))


def test_a_norm_after_an_integer_layer_is_not_fused_with_its_sum(tmp_path):
    def function(x, *, codes):
        scale = x.abs().max() / 127
        y = F.linear(te.dequantize(te.quantize(x, scale), scale), te.dequantize(codes, 2.0**-7))
        weight = codes[0].float()
        return F.layer_norm(F.dropout(y, training=False) + x, (64,), weight / 64, weight / 32, 0.1)

    x, path = samples()[0], tmp_path / "model.onnx"
    model = Lambda(function, codes=(x.view(-1, 64).repeat(4, 1)[:64] * 20).char())
    te.onnx.export(model, (x,), path, verbose=False)
    assert "LayerNormalization" in kernel_types(path)
    torch.testing.assert_close(run(path, [x])[0], model(x))


@pytest.mark.parametrize("stored", [*dict.fromkeys([torch.uint8, dynamic.weight_dtype()])], ids=str)
def test_a_fused_quantizer_before_a_linear_layer(stored, tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic, "weight_dtype", lambda: stored)

    @te.fuse
    def faked(x, scale):
        return te.dequantize(te.quantize(x, scale), scale)

    def function(x, shift, *, codes, scales, zero_points):
        weight = te.dequantize(codes, scales, zero_points, axis=0)
        by_token, whole = x.abs().amax(-1, True) / 127, x.abs().max() / 127
        shifted = te.dequantize(te.quantize(x, whole * 2, 128, torch.uint8), whole * 2, shift)
        return [
            F.linear(faked(x, by_token), weight),
            F.linear(faked(x, whole), te.dequantize(codes, 2.0**-9), scales),
            F.linear(shifted, weight),
            # An integer product takes none of these three.
            F.linear(faked(x, x.abs().amax((0, 1)) / 127), weight),
            F.linear(faked(x, whole), te.dequantize(codes, scales.repeat(8))),
            F.linear(x, weight),
        ]

    generator, path = torch.Generator().manual_seed(0), tmp_path / "model.onnx"
    codes = torch.randint(-128, 128, (8, 64), dtype=torch.int8, generator=generator)
    scales = 2.0 ** -(8 + torch.arange(8) % 3)
    model = Lambda(function, codes=codes, scales=scales, zero_points=torch.arange(8) - 4).eval()
    given = samples()[0], torch.tensor(120)
    te.onnx.export(model, given, path, verbose=False)
    assert node_types(path).count("MatMulInteger") == 3
    for optimized in (False, True):
        torch.testing.assert_close(run(path, given, optimized), model(*given))
    assert run(path, [given[0], torch.tensor(256)])[2].isnan().all()
