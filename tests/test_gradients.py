"""A gradient is never silently dropped."""

import pytest
import torch
from torch.autograd import forward_ad

import torch_elemwise as te


@pytest.mark.parametrize(
    "function", [te.exp, te.triu, torch.ops.elemwise.exp.default, lambda x: te.mul(2, x[0, 0])]
)
def test_an_input_that_needs_a_gradient_raises(function):
    x = torch.ones(2, 2)
    with pytest.raises(NotImplementedError, match="needs a gradient"):
        function(x.clone().requires_grad_())
    with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="needs a gradient"):
        function(forward_ad.make_dual(x, x))
    with pytest.raises(NotImplementedError, match="needs a gradient"):
        torch.func.jvp(function, (x,), (x,))


def test_calls_that_need_none_work():
    weight = torch.nn.Parameter(torch.ones(2))
    assert te.gt(weight, 0).all()
    assert te.cast(weight, torch.int32).tolist() == [1, 1]
    with torch.no_grad():
        assert te.add(weight, 1).tolist() == [2, 2]
