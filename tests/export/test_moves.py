"""Programs that hold sizes, views and cat, in ONNX and TensorRT."""

import pytest
import torch
from torch.export import Dim
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.checks import INF
from tests.support.export_models import Lambda
from tests.support.move_statements import STATEMENTS
from tests.support.onnx_runtime import node_types, run
from tests.support.tensorrt_setup import HAS_RTX, build_from_onnx, engines_recorded, needs_rtx


@te.fuse
def with_numbers(x, count):
    """Its sizes come from a number too, and it writes through views."""
    y = x.transpose(0, 1) * 2
    y[1:, :, ::2] += x.new_ones(())
    masked = x.sum(-1).tril(1).mean(0)
    return y, masked, x[:count].half().mul(3).flatten(), torch.zeros_like(x[..., :1])


def function(x, other, *, weight):
    results = torch.ops.elemwise.fused([x, weight], STATEMENTS)
    return tree_leaves([results, with_numbers(x, other.shape[0])])


def inputs(rows, columns, count):
    x = torch.randint(-99, 99, (rows, columns, 4), generator=torch.Generator().manual_seed(0))
    return x.float(), torch.ones(count)


MODEL = Lambda(function, weight=torch.arange(8.0).view(2, 4))
EXAMPLE = (7, 6, 3)


@pytest.fixture(scope="module", params=["static", "dynamic"])
def case(request):
    """Gives an export, and the sizes at which to run it."""
    if request.param == "static":
        return torch.export.export(MODEL, inputs(*EXAMPLE)), [EXAMPLE]
    sizes = {0: Dim("rows", min=5, max=20), 1: Dim("columns", min=4, max=20)}
    shapes = ((sizes, {0: Dim("count", min=2, max=4)}),)
    exported = torch.export.export(MODEL, inputs(*EXAMPLE), dynamic_shapes=shapes)
    return exported, [(5, 4, 2), (9, 7, 3), (20, 20, 4)]


@pytest.fixture(scope="module")
def file(case, tmp_path_factory):
    path, table = tmp_path_factory.mktemp("moves") / "model.onnx", te.onnx.translation_table()
    torch.onnx.export(case[0], (), path, custom_translation_table=table, verbose=False)
    assert node_types(path)
    return path


def test_onnx_runtime(case, file):
    for sizes in case[1]:
        for optimized in (False, True):
            given = inputs(*sizes)
            torch.testing.assert_close(run(file, given, optimized), MODEL(*given))


@needs_rtx
def test_tensorrt(case, file, tmp_path):
    exported, all_sizes = case
    report = te.tensorrt_support(exported)
    assert [node.converted for node in report.nodes] == [True, True]
    with engines_recorded() as networks:
        te.tensorrt.export_engine(exported, inputs(*EXAMPLE), tmp_path / "model.engine")
    corners = [[x.shape for x in inputs(*sizes)] for sizes in all_sizes]
    ranges = list(zip(*corners, strict=True)) if len(corners) > 1 else None
    for network in (*networks, build_from_onnx(file, ranges)):
        for sizes in all_sizes:
            torch.testing.assert_close(network(*inputs(*sizes)), MODEL(*inputs(*sizes)))


def test_each_dtype_moves_and_the_extremes_of_all_elements_keep_nan(tmp_path):
    @te.fuse
    def function(x, y):
        codes = torch.cat([te.quantize(x, 0.125).t()] * 2)[1:]
        halves = torch.cat([x.bfloat16() * 3, x[:1].bfloat16().expand(2, 6)])
        integers = (x.abs() * 9).byte().t()[::2] + 1, (x.long() * 2**40 + 1).t()[1]
        return [te.dequantize(codes, 0.125), halves, *integers, y.max(), y.min()]

    x = torch.arange(-12, 12).view(4, 6) / 4
    exported, path = torch.export.export(Lambda(function), (x, x + 1)), tmp_path / "model.onnx"
    te.onnx.export(exported, (), path, verbose=False)
    runners = [lambda *given: run(path, given)]
    if HAS_RTX:
        with engines_recorded() as networks:
            te.tensorrt.export_engine(exported, (x, x + 1), tmp_path / "model.engine")
        runners += [*networks, build_from_onnx(path)]
    for y in (x + 1, x * 1e38, x * INF + 1, x.where(x != 0, 1) * INF):
        for runner in runners:
            torch.testing.assert_close(runner(x, y), function(x, y), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: (x + 1).view(torch.int32) + 1, "no layer reads the bits of torch.float32"),
        (lambda x: (x.view(2, 3, *[1] * 7) + 1).flatten(), "rank above 8"),
        (lambda x: x.double().t().float() + 1, "no float64"),
    ],
)
def test_what_tensorrt_lacks_is_reported(function, reason):
    exported = torch.export.export(Lambda(te.fuse(function)), (torch.ones(2, 3),))
    (node,) = te.tensorrt_support(exported).nodes
    assert reason in node.reason
