"""torch-tensorrt with our converters: engines are built, and their networks are evaluated."""

import warnings

import pytest
import torch

import torch_elemwise as te
from tests.support import export_models as models
from tests.support.as_a_user import ROOT, run_examples
from tests.support.export_cases import TENSORRT_GROUPS, exported_group
from tests.support.export_checks import assert_agree
from tests.support.export_models import Lambda, assert_equal
from tests.support.tensorrt_setup import engines_recorded, needs_rtx

pytestmark = needs_rtx
x = torch.tensor([[-1.5, 0.0, 2.0]])


@pytest.fixture
def networks():
    with engines_recorded() as recorded:
        yield recorded


@pytest.fixture
def network_of(networks, tmp_path):
    def build(model, args, **settings):
        te.tensorrt.export_engine(model, args, tmp_path / "model.engine", **settings)
        assert (tmp_path / "model.engine").stat().st_size > 1000
        (network,) = networks
        return network

    return build


@pytest.mark.parametrize("group", TENSORRT_GROUPS)
def test_what_the_report_accepts_builds_and_agrees_with_eager(group, network_of):
    calls, inputs, exported = exported_group(group)
    network = network_of(exported, inputs)
    assert not any("PLUGIN" in kind for kind in network.kinds)
    assert_agree(calls, network(*inputs), tensorrt=True, signed_zeros=True)


def test_the_engines_own_source_divides(network_of, tmp_path):
    """The network cannot show whether TensorRT's optimizer sees through a disguised divisor."""
    network_of(Lambda(lambda x: te.add(te.div(x, 0.3), x)), (x,))
    assert b"= __myln_div___myln_float" in (tmp_path / "model.engine").read_bytes()


def test_only_a_divisor_that_could_be_inverted_inexactly_costs_layers(network_of):
    model = Lambda(lambda x, y: (te.div(x, 8), te.div(x, y), te.div(3, x), te.div(x, 0.3)))
    assert network_of(model, (x, x + 1)).kinds.count("SELECT") == 1


def test_gelu_of_float16_stays_one_layer_that_can_be_fused(network_of):
    kinds = network_of(Lambda(te.gelu), (x.half(),)).kinds
    assert kinds == ["CAST", "ACTIVATION", "CAST"]


def test_dynamic_shapes_and_diagonals(network_of):
    example = models.dynamic_inputs(2, 4, 5)
    network = network_of(models.dynamic_model, example, dynamic_shapes=models.DYNAMIC_SHAPES)
    for shape in models.OTHER_SHAPES:
        inputs = models.dynamic_inputs(*shape)
        torch.testing.assert_close(network(*inputs), models.dynamic_model(*inputs))


def test_input_specs_and_keyword_inputs(network_of):
    import torch_tensorrt

    class Model(torch.nn.Module):
        def forward(self, x, *, bias):
            return te.triu(te.add(x, bias))

    rows = torch_tensorrt.Input(min_shape=(1, 3), opt_shape=(4, 3), max_shape=(8, 3), name="x")
    network = network_of(Model(), (rows,), kwarg_inputs={"bias": x})
    tall = torch.ones(7, 3)
    assert_equal(network(tall, x), [Model()(tall, bias=x)])


def test_symmetric_int8_weights_and_activations_become_qdq_layers(network_of):
    model, inputs = models.QuantizedBlock(), models.block_input()
    network = network_of(model, inputs)
    assert (network.kinds.count("QUANTIZE"), network.kinds.count("DEQUANTIZE")) == (3, 5)
    assert_equal(network(*inputs), model(*inputs))


def test_a_quantized_convolution_builds(network_of):
    def residual(q, *, weight, scales):
        filters = te.fake_quantize(weight, scales, axis=0, quant_min=-127)
        hidden = torch.conv2d(te.dequantize(q, 0.05), filters, padding=1)
        return te.qadd_relu(hidden, 1.0, 0, q, 0.05, 0, 0.1, 0)

    model = Lambda(residual, weight=torch.randn(8, 8, 3, 3), scales=torch.full((8,), 0.03))
    kinds = network_of(model, (torch.ones(1, 8, 6, 6, dtype=torch.int8),)).kinds
    assert [kinds.count(kind) for kind in ("DEQUANTIZE", "CONVOLUTION", "QUANTIZE")] == [2, 1, 1]


def test_a_graph_of_one_op_compiles_without_a_warning(networks):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "These nodes stay")
        te.tensorrt.compile(Lambda(lambda x: te.sub(1, x)), (x,))
    (network,) = networks
    assert_equal(network(x), [1 - x])


@pytest.mark.parametrize("fast", [True, False], ids=["fast partitioner", "global partitioner"])
def test_compile_names_the_nodes_that_stay_in_pytorch(fast, networks):
    def function(x, wide):
        return te.mul(torch.lgamma(te.cast(te.exp(wide), x.dtype) + te.add(x, 3)), 0.5)

    inputs = (x, x.double())
    with pytest.warns(UserWarning, match="stay in PyTorch") as caught:
        compiled = te.tensorrt.compile(Lambda(function), inputs, use_fast_partitioner=fast)
    (message,) = [str(w.message) for w in caught if "stay in PyTorch" in str(w.message)]
    assert message.splitlines()[1:] == [
        "  exp (elemwise.exp): TensorRT has no float64; use float32",
        "  cast (elemwise.cast): TensorRT has no float64; use float32",
        "  lgamma (lgamma.default)",
    ]
    engines = [module for name, module in compiled.named_children() if "_run_on_acc" in name]
    for engine, network in zip(engines, networks, strict=True):
        engine.forward = lambda *inputs, network=network: network(*inputs)[0]
    torch.testing.assert_close(compiled(*inputs), function(*inputs))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda x: te.cast(x, torch.int16), r"cast \(elemwise.cast\).*no int16; use int32"),
        (lambda x: torch.lgamma(te.exp(x)), "whole model.*lgamma"),
    ],
    ids=["ours", "PyTorch's"],
)
def test_a_failed_export_names_the_node_and_keeps_the_file(function, message, networks, tmp_path):
    path = tmp_path / "model.engine"
    path.write_text("the last good engine")
    with pytest.raises(RuntimeError, match=f"(?s){message}"):
        te.tensorrt.export_engine(Lambda(function), (x,), path)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["the last good engine"]


def test_the_example_in_the_manual(networks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = run_examples(ROOT / "docs/guides/export.md", fence="py(?:thon)?")
    assert (tmp_path / "attend.engine").exists()
    assert [tuple(network.inputs[0].shape) for network in networks] == [(2, -1, -1)] * 2
    for network in networks:
        torch.testing.assert_close(network(*names["args"])[0], names["model"](*names["args"]))


def test_bad_arguments(networks, tmp_path):
    with pytest.raises(TypeError, match="args must be a tuple"):
        te.tensorrt.compile(Lambda(te.neg), x)
    exported = torch.export.export(Lambda(te.neg), (x,))
    with pytest.raises(ValueError, match="dynamic_shapes cannot go with an exported program"):
        te.tensorrt.compile(exported, (x,), dynamic_shapes=[None])
    with pytest.raises(ValueError, match="takes 1 inputs, but got 2"):
        te.tensorrt.export_engine(exported, (x, x), tmp_path / "model.engine")
