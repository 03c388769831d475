"""Fake results have the dtypes, shapes and strides of real ones."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

import torch_elemwise as te
from tests.support import strategies
from tests.support.checks import make_legal
from tests.support.fuse_graphs import random_expression
from torch_elemwise._ir.table import OPS


def check_fake(function, inputs):
    expected = function(*inputs)
    with FakeTensorMode() as mode:
        results = function(
            *[mode.from_tensor(x) if isinstance(x, torch.Tensor) else x for x in inputs]
        )
    for fake, real in zip(results, expected, strict=True):
        assert (fake.dtype, fake.shape) == (real.dtype, real.shape)
        assert fake.stride() == real.stride() or real.numel() == 0


@given(st.data(), st.sampled_from(["exp", "mul", "pow", "lt", "where", "clamp", "cast"]))
def test_strides(data, name):
    inputs = data.draw(strategies.operands(OPS[name].arity, 200, dtype=torch.float32))
    extra = [torch.float16] if name == "cast" else []
    check_fake(lambda *xs: [getattr(te, name)(*xs, *extra)], make_legal(name, inputs))


def test_random_graphs():
    for seed in range(200):
        expression = random_expression(seed, max_elements=60)
        check_fake(expression, expression.inputs)
        check_fake(te.fuse(expression), expression.inputs)


def layouts():
    image = torch.rand(2, 3, 4, 5) + 0.25
    yield image.contiguous(memory_format=torch.channels_last), image[0, :, :1, :1]
    yield image[0, 0].t(), image[0, 0, 0, 0]
    yield image[:0], image[0, 0].expand(3, 4, 5)


def arguments_of(name, x, y):
    """Tensors for the required operands of an op's schema."""
    op, arguments = OPS[name], []
    data = iter([x, y, x])
    for parameter in op.parameters[: op.arity]:
        if parameter.name.endswith("scale"):
            arguments.append(torch.tensor(0.5))
        elif parameter.name.endswith(("zero_point", "diagonal", "fill")):
            arguments.append(torch.tensor(1))
        elif parameter.name == "condition":
            arguments.append(next(data) > 0.7)
        elif op.family in ("quantized", "bits") or name == "dequantize":
            arguments.append((next(data) * 9).to(torch.int8))
        else:
            arguments.append((next(data) / 2).requires_grad_())
    return [*arguments, torch.float64] if name == "cast" else arguments


@pytest.mark.parametrize("name", [*OPS, "fused"])
def test_opcheck(name):
    overload = getattr(torch.ops.elemwise, name).default
    checks = ["test_schema", "test_autograd_registration", "test_faketensor"]
    for i, (x, y) in enumerate(layouts()):
        if name == "fused":
            text = "version 1 inputs x0, x1 t0 = exp(x1) t1 = mul(x0, t0) return t1, t0"
            arguments = [[x.requires_grad_(), y.requires_grad_()], text]
        else:
            arguments = arguments_of(name, x, y)
        # Tracing with symbolic sizes is the slow part, so each op takes one of the layouts.
        is_traced = i == len(name) % 3 or name in ("mul", "fused")
        torch.library.opcheck(
            overload, arguments, test_utils=checks + ["test_aot_dispatch_dynamic"] * is_traced
        )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: te.add(x, x[:, :2]), r"shapes \[2, 3\] and \[2, 2\] do not broadcast"),
        (lambda x: te.sub(x > 0, 1), "x is bool"),
        (lambda x: te.tril(x[0]), "at least 2 dimensions"),
        (lambda x: te.tril(x, x), "diagonal must be an integer"),
        (lambda x: te.tril(x, x.long()), "diagonal has shape"),
        (lambda x: te.quantize(x, x[0], axis=2), "axis is 2"),
        (lambda x: te.exp(x, out=x.half()), "out has shape .* and dtype torch.float16"),
        (lambda x: te.add(x, torch.ones(3, device="meta")), "same device"),
    ],
)
def test_errors_show_while_tracing(call, message):
    with FakeTensorMode(), pytest.raises((RuntimeError, TypeError, IndexError), match=message):
        call(torch.ones(2, 3))
