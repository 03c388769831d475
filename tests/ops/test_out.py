"""out=, in place and overlapping."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support import strategies
from tests.support.checks import assert_same_bits


@pytest.fixture(params=["short cut", "dispatcher"], autouse=True, scope="module")
def route(request):
    if request.param == "short cut":
        yield
    else:
        with torch.device("cpu"):  # any active mode sends calls through the dispatcher
            yield


def test_returns_out_and_bumps_its_version():
    x = torch.ones(5)
    assert te.add(x, 1, out=x) is x
    assert x.tolist() == [2] * 5
    assert x._version == 1


def test_overwriting_a_saved_tensor_is_noticed():
    x = torch.ones(3, requires_grad=True)
    y = x.exp()
    with torch.no_grad():
        te.mul(y, 2, out=y)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.kernels
@given(data=st.data())
def test_in_place(data):
    shape = data.draw(strategies.shapes(40_000))
    x = data.draw(strategies.tensors(shape, data.draw(strategies.dtypes), expanded=False))
    y = data.draw(strategies.tensors(data.draw(strategies.broadcastable(shape)), x.dtype))
    expected = te.mul_add(x, y, x)
    assert_same_bits(te.mul_add(x, y, x, out=x), expected)


def test_shifted_strided_views():
    x = torch.arange(200.0)
    a = x[::2]
    expected = a[:-1] + 1
    te.add(a[:-1], 1, out=a[1:])
    assert torch.equal(a[1:], expected)


@given(data=st.data())
def test_any_two_views_of_one_storage(data):
    shape = data.draw(st.lists(st.integers(1, 6), min_size=1, max_size=3))
    storage = torch.arange(400.0)

    def view():
        strides = [data.draw(st.sampled_from([0, 1, 2, 3, 4, 6, 8, 12, 24])) for _ in shape]
        return storage.as_strided(shape, strides, data.draw(st.integers(0, 12)))

    x, out = view(), view()
    if len(set(out.flatten().tolist())) < out.numel():
        with pytest.raises(RuntimeError, match="overlaps itself"):
            te.add(x, 0.5, out=out)
        assert torch.equal(storage, torch.arange(400.0))
    else:
        expected = x + 0.5
        assert torch.equal(te.add(x, 0.5, out=out), expected)


@pytest.mark.parametrize(
    "view",
    [lambda x: x.t(), lambda x: x[0], lambda x: x[:, :1], lambda x: x[0, 1], lambda x: x[5, :1]],
    ids=["transposed", "row", "column", "0-dim", "one element"],
)
def test_input_inside_out(view):
    x = torch.randn(300, 300)
    expected = x - view(x)
    assert torch.equal(te.sub(x, view(x), out=x), expected)


def test_overlap_across_dtypes_and_storages():
    x = torch.arange(5000, dtype=torch.int32)
    narrow = x.view(torch.int16)[:5000]
    expected = narrow.int()
    assert torch.equal(te.cast(narrow, torch.int32, out=x), expected)
    assert torch.equal(te.cast(x, torch.float32, out=x.view(torch.float32)), expected.float())

    array = torch.arange(5000.0).numpy()
    te.neg(torch.from_numpy(array[:-1]), out=torch.from_numpy(array[1:]))
    assert array[1:].tolist() == [-i for i in range(4999)]


def test_lazily_negated_views():
    imaginary = torch.complex(torch.zeros(3), torch.arange(3.0)).conj().imag
    assert imaginary.is_neg()
    assert te.add(imaginary, 1).tolist() == [1, 0, -1]
    assert te.add(imaginary, 5, out=imaginary).tolist() == [5, 4, 3]


def test_a_lazy_clone_does_not_write_through():
    original = torch.ones(4)
    clone = torch._lazy_clone(original)
    te.add(clone, 1, out=clone)
    assert (original.tolist(), clone.tolist()) == ([1] * 4, [2] * 4)


def test_inference_tensors():
    with torch.inference_mode():
        x = torch.ones(3)
        assert te.add(x, 1, out=x).tolist() == [2] * 3
    with pytest.raises(RuntimeError, match="inference tensor"):
        te.add(x, 1, out=x)
    assert te.add(x, 1).tolist() == [3] * 3


@pytest.mark.parametrize(
    ("out", "message"),
    [
        (torch.zeros(3, 2), r"out has shape \[3, 2\], but the result has shape \[2\]"),
        (torch.zeros(0), r"out has shape \[0\]"),
        (torch.zeros(2, dtype=torch.float64), "out has dtype float64.*has dtype float32"),
        (torch.zeros(1).expand(2), "overlaps itself"),
        (torch.zeros(2, requires_grad=True), "don't support automatic differentiation"),
    ],
)
def test_bad_out_is_left_alone(out, message):
    with pytest.raises(RuntimeError, match=f"elemwise.add: .*{message}"):
        te.add(torch.ones(2), 1, out=out)
    assert not out.any()
    assert out._version == 0


def test_out_with_an_input_that_needs_a_gradient():
    x, out = torch.ones(2, requires_grad=True), torch.zeros(2)
    with pytest.raises(RuntimeError, match="don't support automatic differentiation"):
        te.add(x, 1, out=out)
    assert te.gt(x, 0, out=torch.zeros(2, dtype=torch.bool)).all()
    with torch.no_grad():
        assert te.add(x, 1, out=x).tolist() == [2, 2]
