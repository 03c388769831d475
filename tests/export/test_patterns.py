"""Softmax, the norms and GELU become the targets' own ops, where those keep their meaning."""

import re
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.checks import INF, NAN
from tests.support.export_models import Lambda
from tests.support.onnx_runtime import kernel_types, node_types, run
from tests.support.row_functions import rms_norm
from tests.support.tensorrt_setup import build_from_onnx, engines_recorded, needs_rtx

WHOLE_OPS = ("Softmax", "LogSoftmax", "LayerNormalization", "RMSNormalization")
# Each has a shift or an eps of its own, so that the exporter cannot merge two of them.
RECOGNISED = [
    ("Softmax", lambda x, w: x.softmax(-1)),
    ("Softmax", lambda x, w: (x * 0.5 + w).softmax(0)),
    ("Softmax", lambda x, w: (x.half() + 1).softmax(-1, dtype=torch.float32)),
    ("Exp", lambda x, w: x.log_softmax(-1)),  # as LogSoftmax, it would underflow in TensorRT
    ("LayerNormalization", lambda x, w: F.layer_norm(x + x, (40,), w, w * 2)),
    ("LayerNormalization", lambda x, w: F.layer_norm(x, (40,), w, eps=0.5)),
    ("LayerNormalization", lambda x, w: F.layer_norm(x, (40,), None, w, eps=1e-12)),
    ("LayerNormalization", lambda x, w: F.layer_norm(x, (2, 40), eps=1e-3)),
    ("LayerNormalization", lambda x, w: F.layer_norm(x, (40,), eps=1e-4) * w[:2, None]),
    ("LayerNormalization", lambda x, w: F.layer_norm(w, (40,), w)),
    ("LayerNormalization", lambda x, w: F.layer_norm(x.bfloat16(), (40,), eps=1e-2)),
    ("LayerNormalization", lambda x, w: torch.native_layer_norm(x, (40,), w, w, 0.25)),
    ("LayerNormalization", lambda x, w: F.group_norm(x, 2, w[:2], w[2:4], eps=0.125)),
    ("RMSNormalization", lambda x, w: F.rms_norm(x, (40,), w)),
    ("RMSNormalization", lambda x, w: F.rms_norm(x, (40,), eps=0.5)),
    ("RMSNormalization", rms_norm),
]
LOOKALIKES = [
    lambda x, w: x.double().softmax(-1),
    lambda x, w: F.layer_norm(x.double(), (40,), eps=0.1),
    lambda x, w: F.rms_norm(w, (40,), eps=0.0),
    lambda x, w: x * ((x * x).sum(-1, keepdim=True) / 39 + 0.1).rsqrt(),
    lambda x, w: x * ((x * x).mean(-1, keepdim=True) + w.abs()).rsqrt(),
    lambda x, w: w * ((x * x).mean(-1, keepdim=True) + 0.2).rsqrt(),
    lambda x, w: (e := (x - w.amax(-1, True)).clamp(max=9).exp()) * e.sum(-1, True).reciprocal(),
]


def inputs():
    """Rows with a large mean, with no variance, with large values and with special ones."""
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=generator) for shape in ((9, 2, 40), 40))
    x[1], x[2], x[3], x[4] = x[1] + 1e4, 123.456, x[3] * 1e15, -INF
    x[5, :, 0], x[6, :, -1], x[7, :, 20] = -INF, NAN, INF
    return x, w


def model_of(functions):
    fused = list(map(te.fuse, functions))

    def results(x, w):
        found = [function(x, w) for function in fused]
        return [y for ys in found for y in (ys if isinstance(ys, tuple) else [ys])]

    return Lambda(results).eval()


def whole_ops(path, *others):
    return Counter(op for op in node_types(path) if op in (*WHOLE_OPS, *others))


def assert_agree(results, model, given):
    torch.testing.assert_close(results, model(*given), equal_nan=True)


@pytest.fixture(scope="module")
def recognised():
    model = model_of([function for _, function in RECOGNISED])
    shapes = (({0: Dim("rows", min=2, max=64)}, None),)
    return model, torch.export.export(model, inputs(), dynamic_shapes=shapes)


@pytest.fixture(scope="module")
def file(recognised, tmp_path_factory):
    path = tmp_path_factory.mktemp("patterns") / "model.onnx"
    te.onnx.export(recognised[1], (), path, opset_version=23, verbose=False)
    return path


def test_onnx_has_a_node_for_each(recognised, file):
    """This fails if a spelling builds what its pattern does not match."""
    assert whole_ops(file, "Exp") == Counter(op for op, _ in RECOGNISED)
    for optimized in (False, True):
        results = run(file, inputs(), optimized)
        assert_agree(results, recognised[0], inputs())
        assert not results[0][5, :, 0].any(), "a masked score has no weight at all"


@needs_rtx
def test_tensorrt_has_a_layer_for_each_that_it_knows(recognised, file, tmp_path):
    model, exported = recognised
    assert te.tensorrt_support(exported).supported
    with engines_recorded() as networks:
        te.tensorrt.export_engine(exported, inputs(), tmp_path / "model.engine")
    kinds, counts = Counter(networks[0].kinds), Counter(op for op, _ in RECOGNISED)
    assert kinds["SOFTMAX"] == counts["Softmax"]
    assert kinds["NORMALIZATION"] == counts["LayerNormalization"]
    ranges = [[(rows, 2, 40) for rows in (2, 9, 64)], [(40,)] * 3]
    for network in (*networks, build_from_onnx(file, ranges)):
        assert_agree(network(*inputs()), model, inputs())


def test_lookalikes_keep_their_steps(tmp_path):
    model, path = model_of(LOOKALIKES), tmp_path / "model.onnx"
    te.onnx.export(model, inputs(), path, opset_version=23, verbose=False)
    assert not whole_ops(path)
    assert_agree(run(path, inputs()), model, inputs())


def test_a_users_own_call_with_gradients_and_rows_of_any_length(tmp_path):
    model = model_of(
        [
            lambda x, w: F.layer_norm(w * 2 + 1, (40,), w),
            lambda x, w: F.rms_norm(w, (40,), w),
            lambda x, w: F.layer_norm(x, x.shape[-1:]).softmax(-1),
        ]
    )
    x, w = (x.requires_grad_() for x in (torch.randn(3, 7), inputs()[1]))
    shapes, path = (({1: Dim("columns", min=2)}, None),), tmp_path / "model.onnx"
    options = {"opset_version": 18, "custom_translation_table": te.onnx.translation_table(18)}
    torch.onnx.export(model, (x, w), path, dynamic_shapes=shapes, verbose=False, **options)
    assert whole_ops(path) == {"LayerNormalization": 1, "Softmax": 1}
    given = torch.randn(3, 12), w.detach()
    assert_agree(run(path, given), model, given)


@pytest.fixture(scope="module")
def gelu_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("gelu") / "model.onnx"
    te.onnx.export(Lambda(te.gelu).eval(), (torch.ones(4, 64),), path, verbose=False)
    return path


def test_onnx_runtime_runs_gelu_as_one_kernel(gelu_file):
    assert kernel_types(gelu_file) == ["Gelu"]


@needs_rtx
def test_tensorrt_keeps_the_order_in_which_gelu_cannot_overflow(gelu_file):
    """Its kernels are named after their steps. In its own GELU, two products follow the sum."""
    engine = bytes(build_from_onnx(gelu_file).owner.engine)
    assert set(re.findall(rb"__myl_[A-Za-z]*Erf([A-Za-z]*)_", engine)) == {b"AddMul"}
