"""Functions with reductions under the compiler, and exported."""

import onnx
import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.checks import INF, NAN, assert_same_bits
from tests.support.export_models import Lambda
from tests.support.onnx_runtime import run
from tests.support.row_functions import FUNCTIONS, add_rms_norm, inputs
from tests.support.tensorrt_setup import build_from_onnx, engines_recorded, needs_rtx

FUSED = [te.fuse(f) for name, f in FUNCTIONS.items() if name not in ("log_softmax", "of nothing")]


def everything(x, w):
    return tree_leaves([fused(x, w) for fused in FUSED])


@pytest.fixture(scope="module")
def exported():
    return torch.export.export(Lambda(everything).eval(), tuple(inputs(torch.float32)))


def test_a_saved_program_and_its_decomposition(exported, tmp_path):
    given = inputs(torch.float32)
    torch.export.save(exported, tmp_path / "rows.pt2")
    loaded = torch.export.load(tmp_path / "rows.pt2")
    torch.testing.assert_close(loaded.module()(*given), everything(*given))
    decomposed = te.decompose(loaded)
    assert "elemwise" not in decomposed.graph_module.code
    torch.testing.assert_close(
        decomposed.module()(*given), everything(*given), rtol=1e-4, atol=1e-5
    )


def test_onnx_runtime(exported, tmp_path):
    te.onnx.export(exported, (), path := tmp_path / "rows.onnx", verbose=False, optimize=False)
    assert {node.domain for node in onnx.load(path).graph.node} == {""}
    given = inputs(torch.float32)
    torch.testing.assert_close(run(path, given), everything(*given), rtol=1e-4, atol=1e-5)


@needs_rtx
def test_tensorrt(tmp_path):
    fused = te.fuse(lambda x, w: (*add_rms_norm(x, w), x.softmax(-1), x.amin(-1), x.amax(1)))
    given = inputs(torch.float32)
    given[0][0, 0, :2] = torch.tensor([-INF, NAN])
    program = torch.export.export(Lambda(fused).eval(), tuple(given))
    assert te.tensorrt_support(program).supported
    te.onnx.export(program, (), path := tmp_path / "rows.onnx", verbose=False)
    with engines_recorded() as networks:
        te.tensorrt.export_engine(program, tuple(given), tmp_path / "rows.engine")
    for network in (build_from_onnx(path), *networks):
        torch.testing.assert_close(network(*given), list(fused(*given)), equal_nan=True)


def test_dynamic_shapes_in_export():
    fused = te.fuse(lambda x: (x.softmax(-1) + x.var(-1, keepdim=True), x.mean(), x.tril(1)))
    shapes = (({0: Dim("rows", min=2), 1: Dim("columns", min=2)},),)
    program = torch.export.export(Lambda(fused), (torch.ones(3, 4),), dynamic_shapes=shapes)
    x = torch.randn(7, 50)
    torch.testing.assert_close(program.module()(x), fused(x))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_dynamo_follows_the_function(name):
    torch.compiler.reset()
    fused, given = te.fuse(FUNCTIONS[name]), inputs()
    # Dynamo hides an assignment from us.
    compiled = torch.compile(fused, backend="eager", fullgraph=name != "in place")
    torch.testing.assert_close(tree_leaves(compiled(*given)), tree_leaves(fused(*given)))


def test_inductor_calls_our_kernel_for_any_shape():
    fused = te.fuse(lambda x, w: add_rms_norm(x, w)[0].softmax(-1))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: fused(x, w), dynamic=True, fullgraph=True)
    for i, shape in enumerate([(5, 300), (9, 77)]):
        leaves = [torch.randn(shape, requires_grad=True), torch.randn(shape[1], requires_grad=True)]
        with torch.compiler.set_stance("fail_on_recompile" if i else "default"):
            results = compiled(*leaves), fused(*leaves)
        assert_same_bits(*results)
        torch.testing.assert_close(
            *[torch.autograd.grad(y.square().sum(), leaves) for y in results]
        )
