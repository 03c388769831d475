"""Program text with reductions, called by itself."""

import pytest
import torch
from torch._subclasses.fake_tensor import FakeTensorMode

import torch_elemwise  # noqa: F401

fused = torch.ops.elemwise.fused
TEXT = """version 2 inputs x0, x1, x2
t0 = sum(x0) t1 = div(x0, t0) t2 = amax(x1) t3 = mul(t1, t2) t4 = amin(t3) t5 = add(t4, x2)
return t3, t0, t5, t2, x2"""


def plain(x0, x1, x2):
    t0, t2 = x0.sum(-1, True), x1.amax(-1, True)
    t3 = x0 / t0 * t2
    return [t3, t0, t3.amin(-1, True) + x2, t2, x2.clone()]


@pytest.mark.kernels
@pytest.mark.parametrize(
    "shapes",
    [
        [(3, 50), (3, 50), (3, 1)],
        [(50,), (3, 7), (2, 1, 9)],
        [(3, 1), (4, 1, 1), ()],
        [(0, 5), (1, 5), (5,)],
    ],
)
def test_each_reduction_has_its_own_operands_shape(shapes):
    given = [torch.rand(shape[::-1]).permute([*range(len(shape))][::-1]) for shape in shapes]
    results = fused(given, TEXT)
    torch.testing.assert_close(results, plain(*given))


def test_fakes_and_gradients():
    for shapes in ([(3, 5), (3, 5), (3, 1)], [(5,), (3, 7), (2, 1, 9)]):
        given = [torch.rand(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]
        with FakeTensorMode() as mode:
            fakes = fused([mode.from_tensor(x) for x in given], TEXT)
        assert [(x.shape, x.stride()) for x in fakes] == [
            (x.shape, x.stride()) for x in fused(given, TEXT)
        ]
        options = {"check_forward_ad": True, "check_batched_grad": True}
        assert torch.autograd.gradcheck(lambda *x: tuple(fused(x, TEXT)), given, **options)
        assert torch.autograd.gradgradcheck(lambda *x: tuple(fused(x, TEXT)), given)


def test_integers_empty_rows_and_errors():
    def call(op, x):
        return fused([x], f"version 2 inputs x0 t0 = {op}(x0) return t0")[0]

    assert call("sum", torch.full((2, 3000), 100, dtype=torch.int8)).tolist() == [[300_000]] * 2
    assert call("sum", torch.ones(2, 0)).tolist() == [[0]] * 2
    assert call("amax", torch.tensor([2**62, -5, 2**62 + 1])).tolist() == [2**62 + 1]
    with pytest.raises(RuntimeError, match="rows of amax are empty"):
        call("amax", torch.ones(2, 0))
    with pytest.raises(RuntimeError, match="has no dimensions"):
        call("sum", torch.ones(()))
    with pytest.raises(RuntimeError, match="do not broadcast"):
        fused([torch.ones(3, 5), torch.ones(2, 5), torch.ones(1)], TEXT)
