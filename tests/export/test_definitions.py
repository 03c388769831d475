"""The ATen definitions, which te.decompose and Inductor use, against our kernels."""

import itertools

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import torch_elemwise as te
from tests.support.checks import (
    ELEMENTWISE,
    assert_same_bits,
    edge_values,
    is_defined,
    make_legal,
    short_name,
)
from tests.support.fuse_graphs import QUANTIZED, random_expression
from tests.support.oracle import DTYPES, IN_FLOAT64
from torch_elemwise._export.aten import decomposition
from torch_elemwise._ir.table import OPS

# These have no exact result, and ATen's last bits differ from ours.
ROUNDED = {*IN_FLOAT64, "mul_add", "add_sigmoid", "add_tanh", "sqrt"} - {"hardswish"}
EXACT = [name for name in (*ELEMENTWISE, "cast") if name not in ROUNDED]


class Decomposed(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "elemwise":
            return decomposition(func.overloadpacket.__name__, *args, **(kwargs or {}))
        return func(*args, **(kwargs or {}))


def both(function, *inputs):
    with Decomposed():
        decomposed = function(*inputs)
    return decomposed, function(*inputs)


@pytest.mark.parametrize("dtype", DTYPES, ids=short_name)
@pytest.mark.parametrize("name", ELEMENTWISE)
def test_edge_values(name, dtype):
    arity, edges = OPS[name].arity, edge_values(dtype)
    if name == "mul_add" and dtype.is_floating_point:  # without an FMA, the product can overflow
        edges = edges[(edges.abs() < 7) & (edges.abs() > 0.01) | ~edges.isfinite()]
    operands = make_legal(
        name, [x.flatten() for x in torch.meshgrid([edges] * arity, indexing="ij")]
    )
    if not is_defined(name, *[x.dtype for x in operands]):
        with Decomposed(), pytest.raises(NotImplementedError):
            getattr(te, name)(*operands)
        return
    result, expected = both(getattr(te, name), *operands)
    if name not in ROUNDED or not expected.is_floating_point():
        assert_same_bits(result, expected)
    else:
        eps = torch.finfo(expected.dtype).eps
        torch.testing.assert_close(result, expected, rtol=8 * eps, atol=8 * eps, equal_nan=True)


def test_casts():
    for source, target in itertools.product(DTYPES, DTYPES):
        assert_same_bits(*both(te.cast, edge_values(source), target))


@pytest.mark.parametrize(
    "diagonal", [0, -1, 2**63 - 1, -(2**63), torch.tensor([[1], [-2]]), torch.tensor([[[1]]])]
)
def test_triangles(diagonal):
    x = torch.full((2, 3, 5, 4), float("nan")).mT
    for function in (te.triu, lambda *args: te.tril(*args, fill=-3)):
        result, expected = both(function, x, diagonal)
        assert_same_bits(result, expected)
        assert result.is_contiguous()


@pytest.mark.parametrize("quantized", [False, True])
def test_random_graphs(quantized):
    names = EXACT + [name for name in QUANTIZED if quantized and name[1:] not in ROUNDED]
    # Zero points are exact only below 2^52.
    dtypes = [dtype for dtype in DTYPES if not (quantized and dtype == torch.int64)]
    for seed in range(200):
        expression = random_expression(seed, max_elements=70, dtypes=dtypes, names=names)
        for function in (expression, te.fuse(expression)):
            for result, expected in zip(*both(function, *expression.inputs), strict=True):
                assert_same_bits(result, expected)
                sized = [dim for dim, size in enumerate(expected.shape) if size > 1]
                assert [result.stride(d) for d in sized] == [expected.stride(d) for d in sized]
