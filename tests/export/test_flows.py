"""Fused functions with views, cat and writes, through export to ATen, ONNX and TensorRT."""

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
import torch_elemwise.onnx
from benchmarks.flow_cases import FUNCTIONS, adamw
from tests.support.graphs import Of
from tests.support.onnx_runtime import run
from tests.support.tensorrt_setup import engines_recorded, needs_rtx

# The dimension of each input that counts tokens.
TOKENS = {"RoPE": 2, "interleaved RoPE": 2, "chunked SwiGLU": 1, "LSTM gates": 0}


def exported(name, strict=False):
    function, make, _ = FUNCTIONS[name]
    inputs = tuple(make(5, torch.float32))
    shapes = (({TOKENS[name]: Dim("tokens", min=2, max=64)},) * len(inputs),)
    fused = te.fuse(function)
    # Dynamo in torch 2.11 takes a fused function for a method even where an instance holds it.
    module = Of(fused if torch.__version__ >= "2.14" else lambda *given: fused(*given))
    return torch.export.export(module, inputs, dynamic_shapes=shapes, strict=strict)


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_to_aten_with_dynamic_shapes(name, strict):
    function, make, _ = FUNCTIONS[name]
    program, inputs = exported(name, strict), make(9, torch.float32)
    assert "elemwise.fused" in str(program.graph)
    torch.testing.assert_close(
        program.module()(*inputs), te.fuse(function)(*inputs), rtol=0, atol=0
    )
    plain = te.decompose(program)
    assert "elemwise" not in str(plain.graph)
    torch.testing.assert_close(plain.module()(*inputs), function(*inputs))


@pytest.mark.parametrize("strict", [False, True])
def test_writes_are_exported(strict):
    step, inputs = te.fuse(adamw), torch.randn(4, 30).abs().unbind()
    ours, theirs, examples = (tuple(x.clone() for x in inputs) for _ in range(3))
    program = torch.export.export(Of(lambda *x: step(*x, 3, 0.1) + 0), examples, strict=strict)
    te.decompose(program).module()(*ours)
    adamw(*theirs, 3, 0.1)
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize("name", FUNCTIONS)
def test_to_onnx(name, tmp_path):
    function, make, _ = FUNCTIONS[name]
    te.onnx.export(exported(name), (), tmp_path / "model.onnx", verbose=False)
    inputs = make(9, torch.float32)
    torch.testing.assert_close(run(tmp_path / "model.onnx", inputs), tree_leaves(function(*inputs)))


@needs_rtx
@pytest.mark.parametrize("name", FUNCTIONS)
def test_to_tensorrt(name, tmp_path):
    function, make, _ = FUNCTIONS[name]
    inputs = tuple(x.contiguous() for x in make(5, torch.float32))
    with engines_recorded() as networks:
        te.tensorrt.export_engine(Of(te.fuse(function)), inputs, tmp_path / "model.engine")
    (network,) = networks
    torch.testing.assert_close(list(network(*inputs)), tree_leaves(function(*inputs)))


def test_an_assignment_adds_no_guard():
    def function(x):
        hidden = x * 2
        hidden[::2] = 0
        hidden[-1] += 1
        return hidden

    shapes = (({0: Dim("rows", min=4, max=99)},),)
    program = torch.export.export(Of(te.fuse(function)), (torch.ones(6, 3),), dynamic_shapes=shapes)
    for x in (torch.randn(4, 3), torch.randn(7, 3)):
        assert torch.equal(program.module()(x), function(x))
