"""torch.export, saved programs and te.decompose."""

import pytest
import torch

import torch_elemwise as te
from tests.support import saved_program
from tests.support.as_a_user import ROOT, python
from tests.support.checks import assert_same_bits
from tests.support.saved_program import Saved, sample


def targets(exported):
    return {str(node.target) for node in exported.graph.nodes if node.op == "call_function"}


def check(module):
    for columns in (2, 5, 70):
        for result, expected in zip(module(sample(columns)), Saved()(sample(columns)), strict=True):
            assert_same_bits(result, expected)


@pytest.mark.parametrize("strict", [False, True])
def test_our_ops_stay_and_no_size_is_baked_in(strict):
    exported = saved_program.export(strict)
    ours = {f"elemwise.{name}.default" for name in ("tril", "sub", "fused", "qadd_relu", "cast")}
    assert ours <= targets(exported)
    check(exported.module())


@pytest.mark.parametrize("strict", [False, True])
def test_pythons_operators_in_a_fused_function(strict):
    def function(x, y):
        total, count = -x * y + 2**x - y**2 + 3 / y + x // y + 7 // y + x % y + 5 % y, 1.5
        total += 1
        total /= x
        total **= 2
        count -= total
        flags = (x < y) & (1 < y) | ~(2 >= x) ^ (x == 1) | (True & (0 != y))  # noqa: SIM300
        return 1 - total, count, flags

    class Model(torch.nn.Module):
        def forward(self, x, y):
            return fused(x, y)

    fused, inputs = te.fuse(function), (torch.arange(1.0, 9), torch.arange(-3.5, 4))
    exported = torch.export.export(Model(), inputs, strict=strict)
    assert targets(exported) == {"elemwise.fused.default", "<built-in function getitem>"}
    torch.testing.assert_close(exported.module()(*inputs), function(*inputs))


def test_a_diagonal_that_depends_on_data():
    class Model(torch.nn.Module):
        def forward(self, x, lengths):
            return te.tril(te.mul(x[x[:, 0] > 0], 2), lengths.sum().item())

    module = torch.export.export(Model(), (torch.randn(4, 4), torch.tensor([1, 0]))).module()
    inputs = torch.randn(4, 4), torch.tensor([-3, 2])
    assert_same_bits(module(*inputs), Model()(*inputs))


def test_an_exported_program_trains():
    module = saved_program.export().module()
    x, expected = sample(4).requires_grad_(), sample(4).requires_grad_()
    module(x)[0].sum().backward()
    Saved()(expected)[0].sum().backward()
    assert x.grad.any()
    assert_same_bits(x.grad, expected.grad)


def test_a_program_saved_in_version_1_loads():
    check(torch.export.load(ROOT / "tests/saved/version_1.pt2").module())


def test_loading_in_new_processes_with_and_without_this_package(tmp_path):
    exported = saved_program.export()
    decomposed = te.decompose(exported)
    assert not any("elemwise" in target for target in targets(decomposed))
    assert "elemwise.fused.default" in targets(exported)
    torch.export.save(exported, tmp_path / "ours.pt2")
    torch.export.save(decomposed, tmp_path / "aten.pt2")
    torch.save((sample(9), Saved()(sample(9))), tmp_path / "expected.pt")
    code = """
import sys, torch, torch._inductor.config
x, expected = torch.load(sys.argv[1] + "/expected.pt")
plain = torch.export.load(sys.argv[1] + "/aten.pt2")
torch._inductor.config.emulate_precision_casts = True  # or it would skip the cast to bfloat16
package = torch._inductor.aoti_compile_and_package(plain, package_path=sys.argv[1] + "/aoti.pt2")
torch.testing.assert_close(plain.module()(x), expected, rtol=2**-7, atol=0)
compiled = torch._inductor.aoti_load_package(package)(x)
torch.testing.assert_close(compiled[0], expected[0], rtol=2**-7, atol=0)
if torch.__version__ >= "2.13":  # 2.11 skips the cast all the same, and so quantizes other values
    torch.testing.assert_close(compiled[1], expected[1], rtol=2**-7, atol=0)
assert "torch_elemwise" not in sys.modules
import torch_elemwise
ours = torch.export.load(sys.argv[1] + "/ours.pt2")
torch.testing.assert_close(ours.module()(x), expected, rtol=0, atol=0)
"""
    python("-c", code, tmp_path)


def test_decompose_keeps_layouts_and_in_place_calls():
    class Model(torch.nn.Module):
        def forward(self, x, y):
            te.floor(y, out=y)
            return te.where(x[0, :, :1] > 0, te.cast(x, x.dtype), y).permute(2, 0, 1).view(-1)

    def inputs():
        return torch.linspace(-9, 9, 24).view(4, 2, 3).permute(1, 2, 0), torch.full((4,), 1.5)

    decomposed = te.decompose(torch.export.export(Model(), inputs()))
    assert not any("elemwise" in target for target in targets(decomposed))
    x, y = inputs()
    assert_same_bits(decomposed.module()(x, y), Model()(*inputs()))
    assert y.tolist() == [1] * 4


def test_decompose_takes_an_exported_program():
    with pytest.raises(TypeError, match=r"result of torch\.export\.export, not Saved"):
        te.decompose(Saved())
