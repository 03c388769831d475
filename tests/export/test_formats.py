"""The block formats and fp8 casts, exported."""

import numpy as np
import onnx
import pytest
import torch
from onnx.reference import ReferenceEvaluator
from torch.export import Dim, export

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.checks import INF, NAN
from tests.support.export_models import Lambda
from tests.support.format_oracle import COMPUTED, E4M3, E5M2, spread_values, values_of
from tests.support.onnx_runtime import run
from tests.support.tensorrt_setup import engines_recorded, needs_rtx

X = spread_values(6, 128)
X[0], X[1, 5] = 0, NAN


class Weights(torch.nn.Module):
    def __init__(self, format, block=None, **given):
        super().__init__()
        self.settings, self.keys = (format, block), given.keys() - {"scale"}
        data, scale = te.quantize_blocks(spread_values(6, 128, seed=1), format, block, **given)
        for name, value in {**given, "data": data, "scale": scale}.items():
            self.register_buffer(name, value)

    def forward(self, x):
        given = {key: getattr(self, key) for key in self.keys}
        return x * te.dequantize_blocks(self.data, self.scale, *self.settings, **given)


class Trained(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(spread_values(6, 128, seed=2))

    def forward(self, x):
        return x * te.fake_quantize_blocks(self.weight, "int4", 64)


def assert_equal(found, expected):
    for x, y in zip(found, expected, strict=True):
        assert (x.dtype, x.shape) == (y.dtype, y.shape)
        np.testing.assert_array_equal(values_of(x), values_of(y))


def to_onnx(model, args, path, **options):
    te.onnx.export(model.eval(), args, path, verbose=False, **options)
    onnx.checker.check_model(path, full_check=True)
    return onnx.load(path)


def layers_of(model, kind):
    return [node for node in model.graph.node if node.op_type == kind]


def fakes(x):
    found = [te.fake_quantize_blocks(x, format) for format in COMPUTED]
    blocks = [48, (4, 48), (-1, -1), (3, 1)]
    found += [te.fake_quantize_blocks(x, "int4", block) for block in blocks]
    found += [te.fake_quantize_blocks(x, "nvfp4", tensor_scale=0.037)]
    finite = te.where(x == x, x, 1)
    return [*found, te.fake_quantize_blocks(finite, "uint4", 32, scale=0.3, zero_point=5)]


def stored(x):
    x = te.where(x == x, x, 1)
    parts = [te.quantize_blocks(x, format, 32) for format in ("int8", "int4", "fp8_e4m3")]
    return [*sum(parts, ()), te.dequantize_blocks(*parts[1], "int4", 32, dtype=torch.float16)]


@pytest.mark.parametrize("wrap", [lambda f: f, te.fuse], ids=["plain", "fused"])
def test_saved_and_decomposed(wrap, tmp_path):
    scaled_by = "mxfp8" if torch.__version__ >= "2.14" else "fp8_e5m2"  # 2.11 cannot save E8M0

    def function(x):
        return [
            *stored(x)[1:],
            te.fake_quantize_blocks(x, "nvfp4"),
            te.dequantize_blocks(*te.quantize_blocks(x, scaled_by), scaled_by),
        ]

    torch.export.save(export(Lambda(wrap(function)), (X,)), tmp_path / "formats.pt2")
    loaded = torch.export.load(tmp_path / "formats.pt2")
    assert "elemwise.quantize_blocks" in loaded.graph_module.code
    decomposed = te.decompose(loaded)
    assert "elemwise" not in decomposed.graph_module.code
    for program in (loaded, decomposed):
        assert_equal(program.module()(X), function(X))


@pytest.mark.parametrize("opset", [None, 20])
def test_onnx_runtime(opset, tmp_path):
    def function(x):
        return [*fakes(x), *stored(x)]

    model = to_onnx(Lambda(function), (X,), path := tmp_path / "m.onnx", opset_version=opset)
    assert model.opset_import[0].version == (opset or 21)
    layers = layers_of(model, "QuantizeLinear")
    sizes = {x.i for node in layers for x in node.attribute if x.name == "block_size"}
    assert sizes >= {32, 48} if opset is None else not sizes
    for optimized in (False, True):
        assert_equal(run(path, [X], optimized), function(X))


def test_dynamic_sizes(tmp_path):
    def function(x):
        return [te.fake_quantize_blocks(x, "mxfp8"), *te.quantize_blocks(x[..., 8:], "int4", 32)]

    shapes = (({0: Dim("batch"), 1: Dim("tokens")},),)
    to_onnx(
        Lambda(function), (X.view(2, 3, -1),), path := tmp_path / "m.onnx", dynamic_shapes=shapes
    )
    assert_equal(run(path, [x := spread_values(3, 5, 128)]), function(x))


GIVEN = {"scale": torch.rand(6, 4) + 0.1, "zero_point": torch.arange(24).view(6, 4) % 16}


@pytest.mark.parametrize(
    ("module", "kind"),
    [
        (Weights("int8"), "INT8"),
        (Weights("int4", 48), "INT4"),
        (Weights("uint4", 32, **GIVEN), "UINT4"),
        (Weights("uint4", (3, 32), **{key: x[:2] for key, x in GIVEN.items()}), "UINT4"),
        (Weights("int8", scale=GIVEN["scale"][:, :1], zero_point=torch.tensor(-3)), "INT8"),
        (Weights("int4", 32, scale=torch.tensor(0.5), zero_point=torch.arange(4)), "INT4"),
        (Trained(), "INT4"),
        (Weights("int4", 32, **GIVEN), None),  # INT4 cannot hold these zero points
        (Weights("fp8_e4m3", (4, 64)), "FLOAT8E4M3FN"),
        (Weights("fp8_e5m2"), "FLOAT8E5M2"),
        (Weights("mxfp8"), "FLOAT8E4M3FN"),
        (Weights("mxfp4"), None),
        (Weights("nvfp4", tensor_scale=torch.tensor(0.037)), None),
    ],
)
def test_weights_keep_their_type(module, kind, tmp_path):
    model = to_onnx(module, (X,), path := tmp_path / "m.onnx")
    types = {x.name: onnx.TensorProto.DataType.Name(x.data_type) for x in model.graph.initializer}
    if kind:
        assert [types[x.input[0]] for x in layers_of(model, "DequantizeLinear")] == [kind]
    assert_equal(run(path, [X]), [module(X)])


def test_fp4_from_its_opset(tmp_path):
    """ONNX Runtime has no kernels for it, so ONNX's reference stands in."""
    weights = Weights("nvfp4", tensor_scale=torch.tensor(0.037))
    module = torch.nn.Sequential(
        weights, Lambda(lambda x: te.dequantize_blocks(*te.quantize_blocks(x, "mxfp4"), "mxfp4"))
    )
    model = to_onnx(module, (x := spread_values(6, 128),), tmp_path / "m.onnx")
    assert model.opset_import[0].version == 24
    assert onnx.TensorProto.FLOAT4E2M1 in {x.data_type for x in model.graph.initializer}
    (found,) = ReferenceEvaluator(model).run(None, {model.graph.input[0].name: x.numpy()})
    np.testing.assert_array_equal(found, module(x))
    with pytest.raises(torch.onnx.OnnxExporterError, match=r"opset_version of 2[34]"):
        to_onnx(module, (x,), tmp_path / "m.onnx", opset_version=21)


def test_casts(tmp_path):
    fused = te.fuse(lambda x: [(x * 2).to(E4M3), x.to(E5M2), x.to(E4M3).half()])
    x = torch.tensor([0.3, -1e-3, 460, 7e4, -INF, NAN])
    to_onnx(Lambda(fused), (x,), path := tmp_path / "m.onnx")
    assert_equal(run(path, [x]), fused(x))


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: te.fake_quantize_blocks(x, "fp8_e5m2"), "no float8_e5m2"),
        (lambda x: te.quantize_blocks(x, "mxfp8"), "only in weights"),
        (lambda x: te.quantize_blocks(x, "nvfp4"), "only in weights"),
        (lambda x: te.fake_quantize_blocks(x, "int8", (2, -1)), "must have a fixed size"),
    ],
)
def test_the_support_report_gives_reasons(function, reason):
    program = export(Lambda(function), (X,), dynamic_shapes=(({0: Dim.AUTO},),))
    assert reason in te.tensorrt_support(program).nodes[-1].reason


def for_tensorrt(x):
    found = [te.fake_quantize_blocks(x, format, 48) for format in COMPUTED if format != "fp8_e5m2"]
    found += [te.fake_quantize_blocks(x, format, scale=0.25) for format in ("int8", "fp8_e4m3")]
    return [*found, te.dequantize_blocks(*te.quantize_blocks(x, "int4", 32), "int4", 32)]


@needs_rtx
@pytest.mark.parametrize(
    ("module", "layers"),
    [
        (Lambda(for_tensorrt), 5),
        (Weights("int8"), 1),
        (Weights("fp8_e4m3"), 1),
        (Weights("int4", 64), 1),
        (Weights("nvfp4", tensor_scale=torch.tensor(0.037)), 2),
        (Trained(), 1),
        (Weights("int4", 48), 0),
        (Weights("uint4", 32, **GIVEN), 0),
        (Weights("mxfp4"), 0),
    ],
)
def test_tensorrt(module, layers, tmp_path):
    program = export(module.eval(), (x := spread_values(6, 128),))
    assert te.tensorrt_support(program).supported
    with engines_recorded() as networks:
        te.tensorrt.export_engine(program, (x,), tmp_path / "m.engine")
    assert networks[0].kinds.count("DEQUANTIZE") == layers
    expected = module(x)
    assert_equal(networks[0](x), expected if isinstance(expected, list) else [expected])
