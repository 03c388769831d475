import warnings

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import ELEMENTWISE, is_defined, short_name
from tests.support.oracle import INTEGERS
from torch_elemwise._ir.table import OPS

x = torch.ones(2, 3)
small = torch.ones(3, dtype=torch.int8)


def freed():
    tensor = torch.ones(3)
    tensor.untyped_storage().resize_(0)
    return tensor


def nested(layout):
    return torch.nested.nested_tensor([torch.ones(2), torch.ones(3)], layout=layout)


BAD_CALLS = [
    ("add", lambda: (x, torch.ones(4)), RuntimeError, r"x of shape \[2, 3\] and y of shape \[4\]"),
    (
        "mul_add",
        lambda: (1, x, x.t()),
        RuntimeError,
        r"y of shape \[2, 3\] and z of shape \[3, 2\]",
    ),
    ("add", lambda: (x, x.to("meta")), RuntimeError, "x is on cpu and y is on meta"),
    ("add", lambda: (x, x.cfloat()), NotImplementedError, "y has the complex dtype complex64"),
    ("add", lambda: (x, 1j), NotImplementedError, "y is the complex number"),
    ("add", lambda: (x.to_sparse(), x), NotImplementedError, "x is a sparse tensor"),
    ("add", lambda: (x, x.to_sparse_csr()), NotImplementedError, "y is a sparse tensor"),
    ("neg", lambda: (x.to_mkldnn(),), NotImplementedError, "x is an mkldnn tensor"),
    ("neg", lambda: (nested(torch.strided),), NotImplementedError, "x is a nested tensor"),
    ("neg", lambda: (nested(torch.jagged),), NotImplementedError, "x is a nested tensor"),
    (
        "neg",
        lambda: (torch.quantize_per_tensor(x, 1, 0, torch.qint8),),
        NotImplementedError,
        "qint8",
    ),
    ("neg", lambda: (x.to(torch.uint16),), NotImplementedError, "uint16"),
    ("neg", lambda: (freed(),), RuntimeError, "storage was freed"),
    ("cast", lambda: (x, torch.complex64), NotImplementedError, "complex64"),
    ("cast", lambda: (x, 3), TypeError, "dtype must be dtype, not int"),
    ("cast", lambda: (300, torch.uint8), RuntimeError, "x is 300.*uint8"),
    ("add", lambda: (x, "1"), TypeError, "y must be a tensor or a number, not str"),
    ("add", lambda: (None, x), TypeError, "x must be a tensor or a number, not NoneType"),
    ("add", lambda: (x, x.numpy()), TypeError, "not ndarray"),
    ("add", lambda: (x, 2**64), OverflowError, "y is an integer of 65 bits"),
    ("sub", lambda: (x, x > 0), RuntimeError, "y is bool"),
    ("maximum", lambda: (small, 128), RuntimeError, "y is 128, which cannot be converted to int8"),
    ("clamp", lambda: (small, -200), RuntimeError, "min is -200"),
    ("clamp", lambda: (x,), RuntimeError, "at least one of min and max"),
    ("where", lambda: (x, x, x), RuntimeError, "boolean tensor, but it has dtype float32"),
    ("pow", lambda: (small, -1), RuntimeError, "negative integer powers"),
]


@pytest.mark.parametrize(("name", "arguments", "error", "message"), BAD_CALLS)
def test_bad_call(name, arguments, error, message):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # torch calls several of these tensor kinds beta
        arguments = arguments()
    for function in (getattr(te, name), getattr(torch.ops.elemwise, name)):
        with pytest.raises(error, match=f"elemwise.{name}: .*{message}"):
            function(*arguments)


@pytest.mark.parametrize(
    "name", [n for n in ELEMENTWISE if not is_defined(n, torch.bool, torch.bool)]
)
def test_bool_is_refused_where_pytorch_refuses_it(name):
    with pytest.raises(NotImplementedError, match=f"elemwise.{name}: .*bool"):
        getattr(te, name)(*[x > 0] * OPS[name].arity)


@pytest.mark.kernels
@pytest.mark.cpu_only
@pytest.mark.parametrize("dtype", INTEGERS, ids=short_name)
@pytest.mark.parametrize("name", ["floor_divide", "remainder"])
def test_integer_zero_divisor(name, dtype):
    for length, position in [(1, 0), (67, 0), (67, 66), (100_000, 99_999)]:
        ones = torch.ones(length, dtype=dtype)
        divisor = ones.index_fill(0, torch.tensor(position), 0)
        for y in (divisor, 0):
            with pytest.raises(RuntimeError, match=f"elemwise.{name}: ZeroDivisionError"):
                getattr(te, name)(ones, y)
    assert getattr(te, name)(ones[:0], 0).numel() == 0


def test_a_result_too_large_to_exist():
    huge = torch.ones(1).expand(2**40)
    with pytest.raises(RuntimeError, match="overflow"):
        te.add(huge, huge[:, None])


def test_a_boxed_number_whose_storage_was_freed():
    number = torch.tensor(2**63, dtype=torch.uint64)
    number.untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="y has elements, but its storage was freed"):
        torch.ops.elemwise.lt.default(torch.ones(2), number, weak=2)


@pytest.mark.parametrize("wrap", [lambda f: f, te.fuse], ids=["plain", "fused"])
def test_an_axis_outside_the_rank_beside_a_number_as_scale(wrap):
    with pytest.raises(IndexError, match="axis is 2"):
        wrap(lambda x: te.quantize(x, 0.5, axis=2))(torch.ones(2, 2))
