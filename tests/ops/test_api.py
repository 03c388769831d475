"""The public names and the ways of calling them."""

import enum
import inspect

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_elemwise as te
from tests.support.checks import ELEMENTWISE, assert_same_bits, make_legal
from torch_elemwise._ir.table import OPS

x = torch.tensor([-1.5, 0.0, 2.0])
y = torch.tensor([2.0, 1.0, -3.0])


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.ops = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        self.ops.append(func)
        return func(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", OPS)
def test_function_matches_its_schema(name):
    packet, function = getattr(torch.ops.elemwise, name), getattr(te, name)
    assert packet.overloads() == ["default"]
    *schema, _ = packet.default._schema.arguments
    parameters = inspect.signature(function).parameters.values()
    positional = [x.name for x in schema if not x.kwarg_only and x.name != "fill"]
    assert [p.name for p in parameters if p.kind != p.KEYWORD_ONLY] == positional
    assert {p.name for p in parameters} == {x.name for x in schema} | {"out"}
    assert function.__doc__
    assert name in te.__all__


def test_nothing_else_is_public():
    public = {name for name in dir(te) if not name.startswith("_")}
    # With the submodules, `import *` would hide a user's own `optim` or `onnx`.
    assert public - {"onnx", "optim", "tensorrt"} == set(te.__all__)
    assert te.optim.__all__ == ["AdamW"]


@pytest.mark.parametrize("name", ELEMENTWISE)
def test_all_routes_agree(name):
    tensors = make_legal(name, [x, y, x][: OPS[name].arity])
    packet = getattr(torch.ops.elemwise, name)
    assert_same_bits(packet.default(*tensors), getattr(te, name)(*tensors))
    for operands in (tensors, [*tensors[:-1], 3], make_legal(name, [0.5, *tensors[1:]])):
        expected = getattr(te, name)(*operands)
        assert_same_bits(packet(*operands), expected)
        with Recorder() as recorder:
            result = packet(*operands)
        assert recorder.ops[-1] == packet.default
        assert_same_bits(result, expected)


def test_the_profiler_sees_calls_and_no_aten_kernel_runs():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        te.add(x, y)
        te.tril(x[None], None, fill=None)
    names = {event.name for event in profile.events()} - {"aten::unsqueeze", "aten::as_strided"}
    assert names == {"elemwise::add", "elemwise::tril"}


@pytest.mark.parametrize(
    "number",
    [np.float16(1.5), np.float32(0.1), np.float64(0.1), np.int8(-3), np.uint64(2**63), np.True_],
    ids=repr,
)
def test_numpy_numbers_are_numbers(number):
    for tensor in (x.half(), x.int(), x > 0):
        assert_same_bits(te.add(number, tensor), te.add(number.item(), tensor))


def test_numbers_alone():
    assert_same_bits(te.add(1, 2), torch.tensor(3))
    assert_same_bits(te.div(1, 2), torch.tensor(0.5))
    assert_same_bits(te.where(False, 1, 2.5), torch.tensor(2.5))
    assert_same_bits(te.logical_not(0), torch.tensor(True))


def test_promotion_ranks():
    small = torch.ones(3, dtype=torch.int32)
    assert te.add(small, torch.tensor(1)).dtype == torch.int32
    assert te.add(small, torch.tensor([1])).dtype == torch.int64
    assert te.add(small, torch.tensor(1.0, dtype=torch.float64)).dtype == torch.float64
    assert te.add(small, 1.0).dtype == torch.float32


def test_default_dtype_is_followed():
    torch.set_default_dtype(torch.float64)
    try:
        assert te.mul(torch.tensor([1]), 0.1).item() == 0.1
        assert te.gelu(torch.tensor([1])).dtype == torch.float64
    finally:
        torch.set_default_dtype(torch.float32)


def test_autocast_changes_nothing():
    with torch.autocast("cpu", dtype=torch.bfloat16):
        assert te.pow(x, y).dtype == torch.float32
        assert torch.ops.elemwise.exp.default(x.bfloat16()).dtype == torch.bfloat16


def test_one_sided_clamp():
    assert te.clamp(x, 0).tolist() == [0, 0, 2]
    assert torch.ops.elemwise.clamp(x, max=1).tolist() == [-1.5, 0, 1]
    assert te.clamp(x.int(), max=0.5).tolist() == [-1, 0, 0.5]


def test_meta_tensors():
    result = te.add(
        torch.empty(2, 1, device="meta", dtype=torch.int8), torch.empty(3, device="meta")
    )
    assert (result.device.type, result.shape, result.dtype) == ("meta", (2, 3), torch.float32)


OPERATIONS = {
    "SUM": torch.add,
    "PROD": torch.mul,
    "MAX": torch.maximum,
    "MIN": torch.minimum,
    "SUB": torch.sub,
    "DIV": torch.true_divide,
    "POW": torch.pow,
    "FLOOR_DIV": torch.floor_divide,
    "AND": torch.logical_and,
    "OR": torch.logical_or,
    "XOR": torch.logical_xor,
    "EQUAL": torch.eq,
    "GREATER": torch.gt,
    "LESS": torch.lt,
}


@pytest.mark.parametrize(("value", "name"), list(enumerate(OPERATIONS)))
def test_elementwise_binary(value, name):
    left, right = torch.tensor([7, -7, 0, 2]), torch.tensor([2, 2, 3, 2])
    assert te.ElementWiseOperation[name] == value
    foreign = enum.Enum("ElementWiseOperation", {name: value})[name]
    for op in (te.ElementWiseOperation[name], foreign, name, name.lower()):
        assert_same_bits(te.elementwise_binary(left, right, op), OPERATIONS[name](left, right))


def test_elementwise_binary_refuses_other_ops():
    with pytest.raises(ValueError, match="unknown op 'MOD'; choose from SUM"):
        te.elementwise_binary(x, y, "MOD")
    with pytest.raises(TypeError, match="not float"):
        te.elementwise_binary(x, y, 1.0)


def test_aliases():
    aliases = (te.floordiv, te.op_and, te.op_or, te.op_xor)
    assert aliases == (te.floor_divide, te.logical_and, te.logical_or, te.logical_xor)
