"""Every op that te.fuse takes, under torch.compile, te.optimize and the backend."""

import fnmatch
import re

import pytest
import torch
import torch.nn.functional as F
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import torch_elemwise as te
from tests.support.checks import short_name
from tests.support.every_op import aten_calls, functional_calls, refused_names
from tests.support.export_models import Lambda


def inputs_of(dtype):
    """They lie where most functions are defined, and are not equal."""
    values = torch.rand(4, 6, 6, generator=torch.Generator().manual_seed(0)) * 0.8 + 0.1
    return tuple((x if dtype.is_floating_point else x * 9 + 1).to(dtype) for x in values)


def accepted(calls, inputs):
    """The last call of each op that PyTorch takes on these inputs."""
    found = {}
    for call in calls:
        if any(fnmatch.fnmatch(call.name, pattern) for pattern in refused_names()):
            continue
        if not inputs[0].is_floating_point() and re.search("loss|kl_div|backward", call.name):
            continue
        try:
            result_of(call, inputs)
        except (RuntimeError, TypeError):
            continue
        found[call.label.partition("(")[0] if "aten" in call.label else call.label] = call
    return list(found.values())


def result_of(call, inputs):
    """The ops before and after give the op neighbours to fuse with."""
    given = [x > 0.5 if i in call.masks else x * 1 for i, x in enumerate(inputs[: call.arity])]
    result = call.function(*given)
    return result * 2 if result.dtype != torch.bool else ~result


class Seen(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.names = set()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "aten":
            self.names.add(func.overloadpacket.__name__)
        return func(*args, **(kwargs or {}))


def assert_alike(calls, results, expected):
    for call, result, wanted in zip(calls, results, expected, strict=True):
        tolerance = {torch.bfloat16: 3e-2, torch.float32: 1e-5, torch.float64: 1e-6}.get(
            wanted.dtype, 0
        )
        torch.testing.assert_close(
            result,
            wanted,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text, call=call: f"{call.label}: {text}",
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.int32], ids=short_name)
def test_optimize(dtype):
    inputs = inputs_of(dtype)
    calls = accepted([*aten_calls(), *functional_calls()], inputs)
    model = Lambda(lambda *x: [result_of(call, x) for call in calls])
    module, report = te.optimize(torch.export.export(model, inputs))
    assert_alike(calls, module(*inputs), model(*inputs))
    allowed = (
        "alone, it is as fast",
        "it returns its operand",
        "a later write",
        "others may see",
        "follows a dtype",
        "does not reduce last dimensions",
    )
    assert not [x for x in report.skipped if not any(text in x[1] for text in allowed)]


def test_optimize_under_autocast():
    """The operands then are halves, which they were not at export."""
    inputs, identity = inputs_of(torch.float32), torch.eye(6)
    calls = accepted(functional_calls(), inputs)

    def function(*given):
        given = [x @ identity for x in given]
        return [*(result_of(call, given) for call in calls), (given[0] / 0).nan_to_num() * 0.5]

    module, _ = te.optimize(torch.export.export(Lambda(function), inputs))
    with torch.autocast("cpu"):
        assert_alike([*calls, calls[0]], module(*inputs), function(*inputs))
        fused = [te.fuse(lambda *x, call=call: result_of(call, x)) for call in calls]
        for given in (inputs, [x.bfloat16() for x in inputs]):
            assert_alike(calls, [f(*given) for f in fused], [result_of(x, given) for x in calls])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
def test_the_backend_takes_the_backward_ops(dtype):
    inputs = [x.requires_grad_() for x in inputs_of(dtype)]
    calls = [x for x in accepted(functional_calls(), inputs) if x.name != "rrelu"]
    # Dynamo cannot follow the walk's own Python, so it gets the calls as a graph.
    traced = make_fx(lambda *x: [result_of(call, x) for call in calls], pre_dispatch=True)(*inputs)
    torch.compiler.reset()
    compiled = torch.compile(traced, backend="elemwise", fullgraph=True)
    found = []
    for run in (compiled, traced):
        results = run(*inputs)
        with Seen() as seen:
            seeds = [torch.ones_like(x) for x in results]
            gradients = torch.autograd.grad(results, inputs[:3], seeds)
        found.append((results, gradients, {x for x in seen.names if x.endswith("_backward")}))
    assert_alike(calls, found[0][0], found[1][0])
    assert_alike(calls[:3], found[0][1], found[1][1])
    assert found[0][2] <= {"select_backward", "nll_loss_backward"} < found[1][2]


def test_the_backend_takes_the_gradient_of_a_mean():
    x, target = inputs_of(torch.float32)[:2]
    losses = [getattr(torch.nn, f"{name}Loss")() for name in ("MSE", "SmoothL1", "Huber", "BCE")]

    def function(x):
        return sum(loss(x.sigmoid(), target) for loss in losses)

    torch.compiler.reset()
    result = torch.compile(function, backend="elemwise")(x.requires_grad_())
    with Seen() as seen:
        gradient = torch.autograd.grad(result, x)
    assert not [name for name in seen.names if name.endswith("_backward")]
    torch.testing.assert_close(gradient, torch.autograd.grad(function(x), x))


@pytest.mark.parametrize(
    "function",
    [
        lambda x, y: F.elu(x, 0.5) + F.selu(y * 1, True) + F.mish(x) + F.softsign(y) + F.celu(x),
        lambda x, y: F.logsigmoid(x) + F.softshrink(y) + F.threshold(x, 0.5, 2) + F.tanhshrink(y),
        lambda x, y: F.prelu(x.view(2, 3, 6), y[0, :3]) + F.glu(y, 0),
        lambda x, y: F.binary_cross_entropy_with_logits(x, y, reduction="none"),
        lambda x, y: F.mse_loss(x, y, reduction="none") + F.huber_loss(x, y, "none", 0.1),
        lambda x, y: torch.xlogy(x, y) + x.lgamma() + torch.special.entr(y) + x.nan_to_num(),
        lambda x, y: ((x * 300).to(torch.uint8) & 15 | (y * -9).to(torch.uint8) << 4) * x,
    ],
)
def test_a_fused_function_under_the_compiler(function):
    x, y = (value.requires_grad_() for value in inputs_of(torch.float32)[:2])
    graphs = []
    torch.compiler.reset()
    fused = te.fuse(function)
    compiled = torch.compile(fused, backend=lambda g, _: graphs.append(g) or g, fullgraph=True)
    results = [run(x, y) for run in (compiled, fused, function)]
    gradients = [torch.autograd.grad(result.sum(), x) for result in results]
    for found in (results, gradients):
        torch.testing.assert_close(found[:2], [found[2]] * 2)
    assert "elemwise.fused" in graphs[0].code or "run_planned" in graphs[0].code
