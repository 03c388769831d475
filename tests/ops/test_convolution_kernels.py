"""Our kernels for frozen convolutions and linear layers. Small integers make every sum exact."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_elemwise._runtime.extension import _C
from torch_elemwise._runtime.packed_kernels import Window

pytestmark = [pytest.mark.kernels, pytest.mark.cpu_only]
POINT = Window([1, 1], [1, 1], [0, 0], [1, 1])
UNBOUNDED = -math.inf, math.inf
bounds = st.sampled_from([UNBOUNDED, (0, math.inf), (-7, 6)])


def integers(*shape):
    return torch.randint(-4, 5, shape).float()


def pairs(least, most):
    return st.lists(st.integers(least, most), min_size=2, max_size=2)


def check(x, weight, window, limits, has_residual):
    x[0, -1, 0, -1], bias = math.nan, integers(len(weight))
    # Unlike a convolution, these ops keep the NaN to the windows that hold it.
    columns = F.unfold(x, window.size, window.dilation, window.padding, window.stride)
    products = columns.unflatten(1, (window.groups, 1, -1)) * weight.reshape(
        window.groups, len(weight) // window.groups, -1, 1
    )
    expected = products.sum(3).reshape(len(x), -1, *window.result_size(x.shape))
    residual = integers(*expected.shape) if has_residual else None
    expected = (expected + bias[:, None, None] + (residual if has_residual else 0)).clamp(*limits)
    found = _C.PackedConvolution(weight, bias, window, *limits, False).run(x, residual)
    assert found.is_contiguous(memory_format=torch.channels_last)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, equal_nan=True)


@settings(max_examples=40)
@given(
    st.integers(1, 2), st.integers(1, 9), st.integers(16, 150), pairs(1, 6), bounds, st.booleans()
)
def test_pointwise(images, inputs, outputs, sides, limits, has_residual):
    x, weight = integers(images, inputs, *sides), integers(outputs, inputs, 1, 1)
    check(x, weight, POINT, limits, has_residual)


def images_for(window, channels, data):
    sides = zip(window.size, window.dilation, window.padding, (2, 30), strict=True)
    sizes = [
        max((size - 1) * gap + 1 - 2 * pad, 1) + data.draw(st.integers(0, more))
        for size, gap, pad, more in sides
    ]
    order = data.draw(st.sampled_from([(0, 1, 2, 3), (0, 2, 3, 1), (3, 1, 0, 2)]))
    return torch.empty_permuted((2, channels, *sizes), order).random_(-4, 5)


@settings(max_examples=40)
@given(st.integers(16, 90), pairs(1, 5), pairs(1, 3), pairs(0, 4), pairs(1, 2), st.data())
def test_depthwise(channels, size, stride, padding, dilation, data):
    window = Window(size, stride, padding, dilation, channels)
    x, weight = images_for(window, channels, data), integers(channels, 1, *size)
    check(x, weight, window, data.draw(bounds), data.draw(st.booleans()))


@pytest.mark.parametrize("size", [3, 5])
@pytest.mark.parametrize("stride", [1, 2])
def test_depthwise_windows_that_slide(size, stride):
    for padding, width in [(0, 17), (size // 2, 7 * stride), (size // 2, 45), (6, 5)]:
        window = Window([size - 1, size], [2, stride], [3, padding], [1, 1], 21)
        check(integers(2, 21, 4, width), integers(21, 1, *window.size), window, (-7, 6), True)


@settings(max_examples=40)
@given(st.integers(1, 4), st.integers(16, 64), pairs(1, 5), pairs(2, 3), pairs(0, 3), st.data())
def test_stems(inputs, outputs, size, stride, padding, data):
    window = Window(size, stride, padding, data.draw(pairs(1, 2)))
    x, weight = images_for(window, inputs, data), integers(outputs, inputs, *size)
    check(x, weight, window, data.draw(bounds), data.draw(st.booleans()))


@pytest.mark.parametrize("threads", [1, 3])
def test_many_inputs_and_pixels(threads, set_threads):
    """Their sums are carried from slab to slab, and the last block lies in another panel."""
    set_threads(threads)
    x, weight = integers(397, 1100), integers(69, 1100)
    layer = _C.PackedConvolution(weight[..., None, None], None, POINT, -99, 99, False)
    assert layer.run_on_rows(x).equal((x @ weight.t()).clamp(-99, 99))
    window = Window([3, 3], [1, 1], [1, 1], [1, 1], 70)
    stem = Window([3, 3], [2, 2], [1, 1], [1, 1])
    check(integers(2, 3, 37, 59), integers(40, 3, 3, 3), stem, UNBOUNDED, False)
    check(integers(2, 70, 19, 23), integers(70, 1, 3, 3), window, UNBOUNDED, True)


def test_hardswish():
    x = torch.cat([torch.linspace(-4, 4, 81), torch.tensor([math.nan, *UNBOUNDED, 1e30])])[:, None]
    layer = _C.PackedConvolution(torch.ones(16, 1, 1, 1), None, POINT, *UNBOUNDED, True)
    torch.testing.assert_close(layer.run_on_rows(x), F.hardswish(x).expand(-1, 16), equal_nan=True)


def test_what_does_not_fit_is_refused():
    weight, takes = torch.ones(16, 4, 1, 1), _C.PackedConvolution.takes
    assert takes(weight, POINT)
    assert not any(takes(x, POINT) for x in (weight[:15], weight.double(), weight.to("meta")))
    for change in ({"stride": [2, 1]}, {"padding": [1, 0]}, {"groups": 2}, {"size": [3, 3]}):
        assert not takes(weight, POINT._replace(**change))
    layer = _C.PackedConvolution(weight, None, POINT, *UNBOUNDED, False)
    with pytest.raises(RuntimeError, match="to have 4 channels"):
        layer.run(torch.ones(1, 5, 2, 2))
    with pytest.raises(RuntimeError, match="residual must be"):
        layer.run(torch.ones(1, 4, 2, 2), torch.ones(1, 16, 2, 1))
