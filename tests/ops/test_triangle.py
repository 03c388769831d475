import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import torch_elemwise as te
from tests.support import oracle, strategies
from tests.support.checks import (
    INF,
    NAN,
    assert_same_bits,
    assert_within,
    random_values,
    short_name,
)

pytestmark = pytest.mark.kernels


def expected_triangle(x, diagonal, upper, fill):
    rows, cols = np.indices(x.shape[-2:])
    diagonal = oracle.exact_values(diagonal).astype(np.int64)
    diagonal = diagonal.reshape(()) if diagonal.size == 1 else diagonal[..., None, None]
    keep = cols - rows >= diagonal if upper else cols - rows <= diagonal
    return np.where(keep, oracle.to_numpy(x), oracle.cast(fill, x.dtype))


@pytest.mark.also_as_if("large")
@given(data=st.data())
def test_any_layout_diagonal_and_fill(data):
    shape = data.draw(strategies.shapes(150_000, min_rank=2, max_rank=4))
    dtype = data.draw(strategies.dtypes)
    x = data.draw(strategies.tensors(shape, dtype))
    upper = data.draw(st.booleans())
    fill = data.draw(
        st.sampled_from([0, 1, -INF, NAN, -0.0, 0.1] if dtype.is_floating_point else [0, 1, 1.0])
    )
    if data.draw(st.booleans()):
        diagonal = data.draw(st.integers(-shape[-2] - 1, shape[-1] + 1))
    else:
        batch = [size if data.draw(st.booleans()) else 1 for size in shape[:-2]]
        diagonal = data.draw(strategies.tensors(batch, data.draw(st.sampled_from(oracle.INTEGERS))))
    expected = expected_triangle(x, diagonal, upper, fill)

    result = te.trilu(x, diagonal, upper=upper, fill=fill)
    assert result.is_contiguous()
    assert result.dtype == dtype
    assert_within(result, expected, expected)
    out = data.draw(strategies.tensors(shape, dtype, expanded=False))
    named = te.triu if upper else te.tril
    assert_same_bits(named(x, diagonal, fill=fill, out=out), result)
    assert_same_bits(named(out.copy_(x), diagonal, fill=fill, out=out), result)


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize(
    "dtype", [torch.uint8, torch.float16, torch.float32, torch.int64], ids=short_name
)
@pytest.mark.parametrize("shape", [(5, 67), (70, 33), (3, 130), (700, 3), (4, 4)], ids=str)
def test_every_diagonal(dtype, shape):
    x = random_values(dtype, shape[0] * shape[1]).view(shape)
    for diagonal in range(-shape[0] - 1, shape[1] + 2):
        for upper in (True, False):
            expected = expected_triangle(x, diagonal, upper, 7)
            assert_within(te.trilu(x, diagonal, upper=upper, fill=7), expected, expected)


@pytest.mark.also_as_if("large", "huge")
@pytest.mark.parametrize("shape", [(3, 4), (40, 67)], ids=str)
@pytest.mark.parametrize("box", [int, torch.tensor, lambda k: torch.tensor([[[k]]])])
def test_extreme_diagonals(shape, box):
    ones = torch.ones(shape)
    assert not te.triu(ones, box(2**63 - 1)).any()
    assert te.triu(ones, box(-(2**63))).all()
    assert te.tril(ones, box(2**63 - 1)).all()
    assert not te.tril(ones, box(-(2**63))).any()


@pytest.mark.also_as_if("large")
@pytest.mark.parametrize("poison", [NAN, INF])
@pytest.mark.parametrize("size", [3, 67])
def test_dropped_values_do_not_survive(poison, size):
    x = torch.full((size, size), poison).triu(1) + torch.eye(size)
    assert torch.equal(te.tril(x), torch.eye(size))


@pytest.mark.also_as_if("large", "huge")
def test_causal_mask_with_a_past():
    scores = torch.randn(2, 4, 3, 10)
    future = torch.ones(3, 10, dtype=torch.bool).triu(8)
    assert torch.equal(te.tril(scores, 7, fill=-INF), scores.masked_fill(future, -INF))


def test_int64_fill_is_exact():
    assert te.triu(torch.zeros(2, 2, dtype=torch.int64), fill=2**63 - 1)[1, 0].item() == 2**63 - 1


@pytest.mark.also_as_if("large", "huge")
def test_overlapping_operands():
    x = torch.randn(100, 100)
    expected = x.t().triu()
    assert torch.equal(te.triu(x.t(), out=x), expected)

    x = torch.arange(-3, 3 * 20 * 20 - 3).view(3, 20, 20)
    diagonals = x.view(-1)[20:23]
    expected = te.triu(x, diagonals.clone())
    assert torch.equal(te.triu(x, diagonals, out=x), expected)


def test_out_expanded_from_one_element():
    x = torch.ones(1).expand(3, 3)
    with pytest.raises(RuntimeError, match="overlaps itself"):
        te.triu(x, out=x)
    assert x.all()


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: te.triu(x[0, 0]), RuntimeError, r"at least 2 dimensions.*\[4\]"),
        (lambda x: te.triu(3), RuntimeError, "at least 2 dimensions"),
        (lambda x: te.triu(x, 1.0), TypeError, "diagonal must be an integer"),
        (lambda x: te.triu(x, torch.ones(2)), TypeError, "not float32"),
        (lambda x: te.triu(x, 2**63), ValueError, "overflows int64"),
        (lambda x: te.triu(x, torch.zeros(3).int()), RuntimeError, r"diagonal has shape \[3\]"),
        (lambda x: te.triu(x, torch.zeros(2, 1).int()), RuntimeError, r"batch shape \[2\]"),
        (lambda x: te.triu(x[None], torch.zeros(2).int()), RuntimeError, "batch shape"),
        (lambda x: te.triu(x, fill=0.5), RuntimeError, "fill is 0.5.*int8"),
        (lambda x: te.triu(x, fill=128), RuntimeError, "fill is 128"),
        (lambda x: te.triu(x, fill=-INF), RuntimeError, "fill is -inf"),
        (lambda x: te.triu(x > 0, fill=2), RuntimeError, "fill is 2.*bool"),
        (lambda x: te.triu(x, fill=torch.ones(4)), TypeError, "fill must be a number"),
    ],
)
def test_bad_calls(call, error, message):
    with pytest.raises(error, match=f"elemwise.triu: .*{message}"):
        call(torch.ones(2, 3, 4, dtype=torch.int8))
