"""te.tensorrt_support and the manual's table, neither of which needs TensorRT."""

import itertools

import pytest
import torch

import torch_elemwise as te
from benchmarks import networks
from tests.support.as_a_user import ROOT, python
from tests.support.export_cases import WITHOUT_TENSORRT, exported_group
from tests.support.export_models import Lambda
from tools import support_table
from torch_elemwise._export.tensorrt.rules import DIFFERENCES

x = torch.ones(2, 3)


def report_on(function, *inputs, **buffers):
    return te.tensorrt_support(torch.export.export(Lambda(function, **buffers), inputs))


def test_int16_and_float64_are_refused():
    calls, _, exported = exported_group(WITHOUT_TENSORRT)
    report = te.tensorrt_support(exported)
    assert len(report.nodes) == len(calls)
    assert {node.reason for node in report.nodes} == {
        "TensorRT has no float64; use float32",
        "TensorRT has no int16; use int32 or int8",
    }


def test_the_printed_report():
    def function(x, deep):
        return te.relu(te.mul(x, 0.1)), te.neg(deep), te.add_relu(x, x), te.exp(x)

    report = report_on(function, x, torch.ones([1] * 9))
    assert not report.supported
    assert str(report).splitlines() == [
        "4 of 5 elemwise nodes convert to TensorRT",
        "  mul (elemwise.mul): converted",
        "  relu (elemwise.relu): converted [1]",
        "  neg (elemwise.neg): not converted: inputs_1 has rank 9, and TensorRT allows 8; "
        "merge dimensions with reshape",
        "  add_relu (elemwise.add_relu): converted [1]",
        "  exp (elemwise.exp): converted [2]",
        "Where values may differ from eager:",
        f"  [1] {DIFFERENCES['relu']}",
        f"  [2] {DIFFERENCES['rounding']}",
    ]


def test_float64_converts_only_where_it_is_known_beforehand():
    def function(x, given, *, stored, counter):
        counter.add_(1)
        inner = te.fuse(lambda x: (x.double() / 3).float())
        return [te.mul(x, s) for s in (stored, te.exp(stored), given, counter)], inner(x)

    one = torch.ones((), dtype=torch.float64)
    report = report_on(function, x, one, stored=one.clone(), counter=one.clone())
    assert [(node.op, node.converted) for node in report.nodes] == [
        ("exp", True),
        *zip(itertools.repeat("mul"), [True, True, False, False]),
        ("fused", False),
    ]


def test_a_symbolic_float_converts_as_a_number_but_not_as_a_float64_tensor():
    def function(x):
        scale = 1 / x.shape[1]
        return te.mul(x, scale), te.mul(x, torch.full((), 2, dtype=torch.float64) * scale)

    shapes = (({1: torch.export.Dim.DYNAMIC},),)
    report = te.tensorrt_support(torch.export.export(Lambda(function), (x,), dynamic_shapes=shapes))
    assert [node.converted for node in report.nodes] == [True, False]


def test_uint8_may_pass_only_between_our_ops():
    def function(q):
        return te.add(q, 1).flatten(), te.cast(te.sub(q, 1), torch.float32).flatten()

    add, *others = report_on(function, x.byte()).nodes
    assert "reads its uint8 result" in add.reason
    assert [node.converted for node in others] == [True, True]


def test_nodes_in_subgraphs_are_found():
    def function(x):
        with torch.no_grad():
            x = te.abs(x)
        return torch.cond(x.sum() > 0, lambda x: te.neg(x), lambda x: x + 1, (x,))

    plain, branch = report_on(function, x).nodes
    assert (plain.op, plain.converted, branch.op) == ("abs", True, "neg")
    assert "control flow" in branch.reason


def test_graph_modules_get_the_verdicts_of_their_exports():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(3, 3)
            self.register_buffer("stored", torch.ones((), dtype=torch.float64))

        def forward(self, pair, count, *, wide):
            hidden = te.mul(self.layer(pair[0]), self.stored).softmax(-1).exp() * count
            return hidden, te.neg(wide), te.fake_quantize_blocks(pair[1], "int8", 2)

    def verdicts(model):
        return [(x.op, x.reason, x.differences) for x in te.tensorrt_support(model).nodes]

    args, kwargs = ([x, torch.ones(2, 4)], 3), {"wide": x.double()}
    shapes = {"pair": [None, {1: 2 * torch.export.Dim("pairs")}], "count": None, "wide": None}
    exported = torch.export.export(Model(), args, kwargs, dynamic_shapes=shapes)
    report = te.tensorrt_support(exported)
    assert [node.converted for node in report.nodes] == [True, False, False]
    assert verdicts(exported.module()) == verdicts(exported)
    for freeze in (False, True):
        optimized = te.optimize(exported, freeze=freeze)[0]
        again = torch.export.export(optimized, args, kwargs, dynamic_shapes=shapes)
        assert verdicts(optimized) == verdicts(again)


def test_a_module_from_pt2e_is_taken():
    model = torch.nn.Sequential(torch.nn.Linear(3, 3), Lambda(te.exp)).eval()
    (node,) = te.tensorrt_support(networks.quantized(model, x)).nodes
    assert (node.op, node.converted) == ("exp", True)


@pytest.mark.parametrize("module", [Lambda(te.neg), torch.fx.symbolic_trace(torch.nn.ReLU())])
def test_other_modules_are_refused(module):
    with pytest.raises(TypeError, match=rf"torch\.export\.export, .* not {type(module).__name__}"):
        te.tensorrt_support(module)


def test_the_manual_has_the_table_that_the_rules_give():
    page = (ROOT / "docs/reference/tensorrt.md").read_text()
    assert support_table.table() in page, "paste the output of python -m tools.support_table"


def test_the_extras_are_optional():
    code = """
import importlib, sys, torch_elemwise
packages = ("onnx", "onnxscript", "tensorrt", "torch_tensorrt")
print([name for name in packages if name in sys.modules])
sys.modules.update(dict.fromkeys(packages))
for name in ("onnx", "tensorrt"):
    try:
        importlib.import_module(f"torch_elemwise.{name}")
    except ImportError as error:
        print(error)
"""
    loaded, onnx, tensorrt = python("-c", code).stdout.splitlines()
    assert loaded == "[]"
    assert "pip install onnx onnxscript" in onnx
    assert "pip install torch-tensorrt " in tensorrt
