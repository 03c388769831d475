"""The pickles that users of each release stored. The files in tests/saved never change."""

import io
import pickletools
import zipfile

import pytest
import torch
import torch.nn.functional as F

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.as_a_user import ROOT, python


def check_first_release(stored):
    x = torch.linspace(-3, 3, 7)
    assert all(value is getattr(te, name) for name, value in stored.functions.items())
    assert stored.onnx == [te.onnx.export, te.onnx.translation_table]
    assert stored.operation is te.ElementWiseOperation.FLOOR_DIV
    assert stored.fused_function(x).equal(te.silu(x))
    assert stored.fused_module(x).equal(x.clamp(-2, 2))
    assert stored.fused_op(x, 1).equal((x + 1).relu())
    assert stored.traced(x).equal(te.exp(x + 1) * 2)
    assert (stored.report.groups, stored.report.skipped.total()) == (1, 1)
    assert "we have no such op" in str(stored.report)
    assert stored.support.supported
    assert "1 of 1" in str(stored.support)


def check_0_3_0(stored):
    x, target = torch.tensor([[2.0, -1, 0.5], [0, 3, -4]]), torch.tensor([1, 0])
    assert all(value is getattr(te, name) for name, value in stored.functions.items())
    # Without `fallback`, these three would refuse their ops.
    assert stored.with_fallback(x).equal(x.msort())
    assert stored.module_with_fallback(x).equal(F.max_pool1d(x, 2).relu())
    assert stored.decorator(torch.msort)(x).equal(x.msort())
    torch.testing.assert_close(stored.traced_loss(x, x, target), F.cross_entropy(x @ x.T, target))
    assert "layers packed" in str(stored.frozen_report)
    assert [node.converted for node in stored.support.nodes] == [True, False]
    assert "bfloat16 needs compute capability 8.0" in str(stored.support)

    # An accelerated model and its optimizer, after a step with gradients of 1.
    model, optimizer = stored.training
    weight = model[0].weight
    torch.testing.assert_close(model(x), F.silu(x @ weight.T))
    assert type(optimizer) is te.optim.AdamW
    assert optimizer.param_groups[0]["state_bits"] == 8
    expected, weight.grad = weight.detach() - 0.125 * 0.9 / 1.9 / (0.999 / 1.999) ** 0.5, 0 * weight
    optimizer.step()
    torch.testing.assert_close(weight.detach(), expected, rtol=0, atol=0.01)


releases = pytest.mark.parametrize(
    ("release", "check"), [("eeaf7ec", check_first_release), ("0.3.0", check_0_3_0)]
)


def loaded(release):
    return torch.load(ROOT / f"tests/saved/pickle_{release}.pt", weights_only=False)


@releases
def test_a_stored_pickle_opens(release, check):
    check(loaded(release))


def test_a_former_name_imports_the_package_by_itself():
    stored = b"ctorch_elemwise._lowering.decompose\ndecompose\n."
    python("-c", f"import pickle; assert pickle.loads({stored!r}).__name__ == 'decompose'")


@releases
@pytest.mark.parametrize("protocol", [2, 5])
def test_a_new_pickle_names_nothing_private(release, check, protocol):
    file = io.BytesIO()
    torch.save(loaded(release), file, pickle_protocol=protocol)
    with zipfile.ZipFile(file) as archive:
        content = archive.read("archive/data.pkl")
    words = " ".join(str(argument) for _, argument, _ in pickletools.genops(content))
    assert "torch_elemwise" in words
    assert "torch_elemwise._" not in words
    file.seek(0)
    check(torch.load(file, weights_only=False))
