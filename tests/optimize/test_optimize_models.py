"""te.optimize on small, random-weight versions of the benchmark's models."""

import copy

import pytest
import torch
import transformers
from torch.export import Dim, export

import torch_elemwise as te
import torch_elemwise.onnx
from benchmarks import networks
from tests.support.graphs import Of, left, ours
from tests.support.onnx_runtime import run
from tests.support.tensorrt_setup import engines_recorded, needs_rtx
from torch_elemwise._optimize.moves import reduces

CONFIGS = {
    "gpt2": transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=99),
    "llama": transformers.LlamaConfig(
        num_hidden_layers=2,
        hidden_size=96,
        intermediate_size=160,
        num_attention_heads=3,
        num_key_value_heads=1,
        vocab_size=99,
        initializer_range=0.1,
    ),
}


@pytest.fixture(autouse=True)
def inference():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def distance(result, expected):
    return ((result.float() - expected).norm() / expected.norm()).item()


def language_model(name):
    return transformers.AutoModelForCausalLM.from_config(CONFIGS[name]).eval()


@pytest.mark.parametrize("name", CONFIGS)
def test_prefill_at_other_lengths(name):
    model, inputs = networks.prefill(language_model(name), torch.randint(99, (1, 9)))
    module, report = te.optimize(export(model, inputs, dynamic_shapes=[{1: Dim.AUTO}]))
    assert report.groups >= 2
    assert report.skipped.total() == len(left(module)) + sum(map(reduces, module.graph.nodes))
    assert not {"aten.tanh.default", "aten.silu.default", "aten.rsqrt.default"} & {*left(module)}
    for length in (9, 40):
        tokens = torch.randint(99, (1, length))
        assert distance(module(tokens), model(tokens)) < 1e-4


@pytest.mark.parametrize("name", CONFIGS)
def test_decode_with_a_cache(name):
    model, inputs = networks.decode(language_model(name), torch.randint(99, (1, 9)))
    module, _ = te.optimize(export(model, inputs))
    for result, expected in zip(module(*inputs), model(*inputs), strict=True):
        assert distance(result, expected) < 1e-4


def test_bfloat16_is_no_further_from_float32():
    model = networks.Logits(language_model("llama").bfloat16(), use_cache=False)
    tokens = torch.randint(99, (8, 32))
    module, _ = te.optimize(export(model, (tokens,)))
    truth = copy.deepcopy(model).float()(tokens)
    assert distance(module(tokens), truth) <= distance(model(tokens), truth)


def resnet():
    config = transformers.ResNetConfig(
        depths=[2, 1], hidden_sizes=[16, 32], embedding_size=8, num_labels=50
    )
    return networks.Logits(transformers.ResNetForImageClassification(config)), torch.randn(
        2, 3, 32, 32
    )


def test_resnet():
    model, image = resnet()
    module, _ = te.optimize(export(model, (image,)))
    # Each `hidden += residual` and each ReLU goes with the batch norm before it.
    assert not any(op in module.code for op in ("aten.add", "aten.relu"))
    assert distance(module(image), model(image)) < 1e-4


@pytest.mark.parametrize("style", ["x86", "xnnpack"])
def test_pt2e_resnet_is_identical(style):
    model, image = resnet()
    model = networks.quantized(model, image, style)
    module, _ = te.optimize(export(model, (image,)))
    assert left(module) == []
    assert module.code.count("qadd_relu") >= 3
    assert any(node.kwargs.get("axis") == 0 for node in ours(module))
    for x in (image, torch.randn_like(image) * 2):
        assert module(x).equal(model(x))


def optimized_llama():
    model, inputs = networks.prefill(language_model("llama"), torch.randint(99, (1, 9)))
    return te.optimize(export(model, inputs))[0], inputs, model(*inputs)


def test_the_result_exports_to_onnx(tmp_path):
    module, inputs, expected = optimized_llama()
    te.onnx.export(module, inputs, tmp_path / "model.onnx", verbose=False)
    assert distance(run(tmp_path / "model.onnx", inputs, True)[0], expected) < 1e-4


@needs_rtx
def test_the_result_exports_to_tensorrt(tmp_path):
    def function(x, y):
        return (x * y.sigmoid() + 1).relu(), x.erf()

    inputs = torch.randn(4, 5), torch.randn(5)
    module, _ = te.optimize(export(Of(function), inputs))
    assert len(ours(module)) == 2
    with engines_recorded() as recorded:
        te.tensorrt.export_engine(module, inputs, tmp_path / "model.engine")
    torch.testing.assert_close(recorded[0](*inputs), function(*inputs))
