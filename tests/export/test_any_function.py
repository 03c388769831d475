"""Fused functions with flips, pads, scans, look-ups and products, through every kind of export."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.graphs import Of
from tests.support.onnx_runtime import run
from tests.support.tensorrt_setup import engines_recorded, needs_rtx

TABLE = torch.linspace(-1, 1, 64).view(8, 8)


def stencil(x, index):
    padded = F.pad(x.tanh(), (1, 2, 1, 0), value=0.5)
    return padded.roll(4, 0) - padded.roll(-3, 1) + F.pad(padded[:, 1:-1], (1, 1), "replicate")


def mirrored(x, index):
    return F.pad((x * 2).flip(0).t(), (1, 1), "reflect").diff(dim=0)


def scans(x, index):
    return x.sin().cumsum(0) * x.cos().prod(1, keepdim=True) + torch.linalg.norm(x, 3, 1, True)


def look_ups(x, index):
    return F.embedding(index, x.t()[:, :2] * 2).sum(1, keepdim=True) * x[:, index[:1] - 8]


def classes(x, index):
    return F.one_hot(index, 8) * x.gather(1, index[:, None].expand(-1, 8))


def layer(x, index):
    return F.linear(x.sigmoid(), TABLE, TABLE[0]).relu() + x


each_function = pytest.mark.parametrize(
    "function", [stencil, mirrored, scans, look_ups, classes, layer]
)


def inputs_of(count):
    return torch.randn(count, 8), torch.randint(8, (count,))


def exported(function, strict=False):
    fused, shapes = te.fuse(function), (({0: Dim("rows", min=2, max=64)},) * 2,)
    module = Of(lambda *given: fused(*given))
    return torch.export.export(module, inputs_of(5), dynamic_shapes=shapes, strict=strict)


@each_function
@pytest.mark.parametrize("strict", [False, True])
def test_to_a_file_and_to_aten_with_dynamic_shapes(function, strict, tmp_path):
    torch.export.save(exported(function, strict), tmp_path / "model.pt2")
    program = torch.export.load(tmp_path / "model.pt2")
    assert "elemwise" in str(program.graph)
    plain = te.decompose(program)
    assert "elemwise" not in str(plain.graph)
    for inputs in map(inputs_of, (2, 11)):
        for each in (program, plain):
            torch.testing.assert_close(each.module()(*inputs), function(*inputs))


def test_an_index_with_no_dimensions():
    """PyTorch's strict export cannot take one."""

    def function(x, index):
        return x[:, index[0] - 8] * 2

    inputs = inputs_of(7)
    torch.testing.assert_close(exported(function).module()(*inputs), function(*inputs))


@each_function
def test_to_onnx(function, tmp_path):
    te.onnx.export(exported(function), (), tmp_path / "model.onnx", verbose=False)
    inputs = inputs_of(11)
    torch.testing.assert_close(run(tmp_path / "model.onnx", inputs), [function(*inputs)])


def test_each_kind_of_product_to_onnx(tmp_path):
    def layers(x, w, b):
        hidden = F.gelu(F.linear(x, w, b))
        scale = (hidden @ hidden.mT).sum() * (x @ w[0])[0, 0]
        return torch.addmm(b[:4], hidden[0], w, alpha=0.5) + scale

    inputs = torch.randn(2, 3, 4), torch.randn(6, 4), torch.randn(6)
    te.onnx.export(Of(te.fuse(layers)).eval(), inputs, tmp_path / "model.onnx", verbose=False)
    (found,) = run(tmp_path / "model.onnx", inputs)
    torch.testing.assert_close(found, layers(*inputs), rtol=1e-4, atol=1e-4)


@needs_rtx
@each_function
def test_tensorrt_builds_an_engine(function, tmp_path):
    with engines_recorded() as networks:
        te.tensorrt.export_engine(Of(te.fuse(function)), inputs_of(5), tmp_path / "model.engine")
    assert len(networks) == 1


@each_function
def test_under_torch_func(function):
    x, index = inputs_of(5)
    found, expected = (
        [
            jacobian(lambda x, run=run: run(x, index))(x)
            for jacobian in (torch.func.jacrev, torch.func.jacfwd)
        ]
        for run in (te.fuse(function), function)
    )
    torch.testing.assert_close(found, expected)
