"""ONNX files: checked, run in ONNX Runtime, and built by TensorRT-RTX."""

import pytest
import torch

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support import export_models as models
from tests.support.export_cases import TENSORRT_GROUPS, WIDE_BITS, WITHOUT_TENSORRT, exported_parts
from tests.support.export_checks import assert_agree
from tests.support.export_models import Lambda, assert_equal
from tests.support.onnx_runtime import HAS_FAULTY_FLOATS, node_types, run
from tests.support.tensorrt_setup import build_from_onnx, needs_rtx

both_ways = pytest.mark.parametrize("optimized", [False, True], ids=["plain", "optimized"])


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    """Exports each model once."""
    folder = tmp_path_factory.mktemp("onnx")

    def write(name, model, args=(), **options):
        path = folder / f"{name}.onnx"
        if not path.exists():
            # The largest group covers optimize=False, since optimizing it takes the longest.
            optimize = not name.startswith("integers")
            te.onnx.export(model, args, path, verbose=False, optimize=optimize, **options)
            assert node_types(path)
        return path

    return write


@both_ways
@pytest.mark.parametrize("group", [*TENSORRT_GROUPS, WITHOUT_TENSORRT])
def test_onnx_runtime_agrees_with_eager(group, optimized, written):
    if HAS_FAULTY_FLOATS and group in ("floats", "int16 and float64"):
        pytest.skip("this ONNX Runtime has faults of its own")
    for i, (calls, inputs, exported) in enumerate(exported_parts(group)):
        assert_agree(calls, run(written(f"{group} {i}", exported), inputs, optimized))


@needs_rtx
@pytest.mark.parametrize("group", [x for x in TENSORRT_GROUPS if x != WIDE_BITS])
def test_tensorrt_builds_the_file(group, written):
    for i, (calls, inputs, exported) in enumerate(exported_parts(group)):
        network = build_from_onnx(written(f"{group} {i}", exported))
        assert_agree(calls, network(*inputs), tensorrt=True)


@pytest.fixture
def dynamic_file(written):
    inputs = models.dynamic_inputs(2, 4, 5)
    return written("dynamic", models.dynamic_model, inputs, dynamic_shapes=models.DYNAMIC_SHAPES)


@both_ways
def test_dynamic_shapes(dynamic_file, optimized):
    for shape in models.OTHER_SHAPES:
        inputs = models.dynamic_inputs(*shape)
        torch.testing.assert_close(
            run(dynamic_file, inputs, optimized), models.dynamic_model(*inputs)
        )


@needs_rtx
def test_tensorrt_builds_dynamic_shapes(dynamic_file):
    corners = [models.dynamic_inputs(size, size, size) for size in (1, 8, 64)]
    ranges = [[x.shape for x in same_input] for same_input in zip(*corners, strict=True)]
    assert "FILL" in build_from_onnx(dynamic_file, ranges).kinds


@both_ways
def test_symmetric_int8_becomes_qdq_nodes(written, optimized):
    model, inputs = models.QuantizedBlock(), models.block_input()
    path = written("block", model, inputs)
    assert node_types(path).count("QuantizeLinear") >= 3
    assert_equal(run(path, inputs, optimized), model(*inputs))


@pytest.mark.parametrize("of_weights", [True, False], ids=["weights", "activations"])
def test_only_weights_become_qdq_nodes_by_channel(of_weights, written):
    def function(x, *, weight, scales):
        return [x + te.fake_quantize(weight.t() if of_weights else weight * x, scales, axis=0)]

    inputs = models.block_input()
    model = Lambda(function, weight=inputs[0] / 3, scales=2.0 ** -(torch.arange(96) % 3))
    path = written(f"by channel {of_weights}", model, inputs)
    types = node_types(path)
    assert types.count("QuantizeLinear") == types.count("DequantizeLinear") == of_weights
    assert_equal(run(path, inputs), model(*inputs))


@needs_rtx
def test_tensorrt_builds_quantized_weights(written):
    model, inputs = models.QuantizedBlock(), models.block_input()
    assert_equal(build_from_onnx(written("block", model, inputs))(*inputs), model(*inputs))


def test_the_table_serves_a_users_own_call_at_an_older_opset(tmp_path):
    model = Lambda(lambda x: (te.add(x, 1e-9), te.gelu(x), torch.where(x > 0, x, 0.1)))
    x, path = torch.tensor([0.0, 20.0]), tmp_path / "model.onnx"
    table = te.onnx.translation_table(18)
    torch.onnx.export(model, (x,), path, opset_version=18, custom_translation_table=table)
    assert "Gelu" not in node_types(path)
    assert_equal(run(path, [x]), model(x))


def test_keywords_reach_the_exporter(tmp_path):
    from onnxscript import opset18

    x, path = torch.tensor([0.0, 20.0]), tmp_path / "model.onnx"
    program = te.onnx.export(
        Lambda(lambda x: te.gelu_tanh(te.neg(x))),
        (x,),
        str(path),
        opset_version=23,
        input_names=["pixels"],
        optimize=False,
        custom_translation_table={torch.ops.elemwise.neg.default: lambda x: opset18.Abs(x)},
    )
    assert [value.name for value in program.model.graph.inputs] == ["pixels"]
    assert node_types(path) == ["Abs", "Gelu", "Constant", "Greater", "Where"]
    assert {file.name for file in tmp_path.iterdir()} <= {"model.onnx", "model.onnx.data"}


def test_a_failed_export_leaves_existing_files_alone(tmp_path, monkeypatch):
    def fill_the_disk(model, args, path, **options):
        path.with_suffix(".onnx.data").write_text("half of the weights")
        raise OSError("No space left on device")

    before = {tmp_path / "model.onnx": "graph", tmp_path / "model.onnx.data": "weights"}
    for file, text in before.items():
        file.write_text(text)
    monkeypatch.setattr(torch.onnx, "export", fill_the_disk)
    with pytest.raises(OSError, match="No space"):
        te.onnx.export(Lambda(te.neg), (torch.ones(1),), tmp_path / "model.onnx")
    assert {file: file.read_text() for file in tmp_path.iterdir()} == before


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("missing/model.onnx", {}, FileNotFoundError, "there is no folder .*missing"),
        (".", {}, IsADirectoryError, "which is a folder"),
        ("model.onnx", {"dynamo": False}, ValueError, "dynamo=False"),
    ],
)
def test_bad_arguments(name, options, error, message, tmp_path):
    with pytest.raises(error, match=message):
        te.onnx.export(Lambda(te.neg), (torch.ones(1),), tmp_path / name, **options)
    assert not list(tmp_path.iterdir())
