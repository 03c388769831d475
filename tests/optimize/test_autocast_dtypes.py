"""An optimized module gives the dtypes of CUDA's autocast, as fake tensors show."""

import contextlib
import itertools
import warnings

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.export import export

import torch_elemwise as te
from tests.support.graphs import Of
from torch_elemwise._optimize import translate
from torch_elemwise._spellings import reductions
from torch_elemwise._spellings.pointwise import SPELLINGS

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs fake CUDA tensors")


@contextlib.contextmanager
def autocast(is_on):
    torch.set_autocast_enabled("cuda", is_on)
    try:
        yield
    finally:
        torch.set_autocast_enabled("cuda", False)


def calls(x, scalar):
    """Gives the calls of our spellings that PyTorch accepts, by name."""
    forms = {
        "x": lambda f, x, s: f(x),
        "x, x": lambda f, x, s: f(x, x),
        "x, 0-dim": lambda f, x, s: f(x, s),
        "x, x, 0-dim": lambda f, x, s: f(x, x, s),
        "x, -1": lambda f, x, s: f(x, -1),
    }
    names = [*SPELLINGS, *reductions.SPELLINGS, "softmax", "log_softmax"]
    found = {}
    for name, (label, form) in itertools.product(names, forms.items()):
        if (op := getattr(torch.ops.aten, name, None)) is None or name in ("to", "cpu", "type_as"):
            continue
        with contextlib.suppress(Exception):
            results = []
            for is_on in (False, True):
                with autocast(is_on):
                    results.append(form(op, x, scalar))
            if all(y.is_floating_point() and y.is_cuda for y in results):
                found[f"{name}({label})"] = lambda x, s, op=op, form=form: form(op, x, s)
    del found["heaviside(x, 0-dim)"]  # only fake tensors may have two dtypes there
    return found


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("at_export", [False, True])
def test_each_op_has_eagers_dtype(dtype, at_export, monkeypatch):
    monkeypatch.setattr(translate, "HAS_CUDA", True)
    with FakeTensorMode(), torch.no_grad(), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        given = torch.empty(32, 32, dtype=dtype, device="cuda"), torch.empty((), device="cuda")
        ops = calls(given[0].half(), given[1])
        assert len(ops) > 200

        def function(x, scalar):
            return {name: op(x @ x * 2, scalar) * 2 for name, op in ops.items()}

        with autocast(at_export):
            exported = export(Of(function), given)
        module, _ = te.optimize(exported)
        for is_on in (False, True):
            with autocast(is_on):
                found, wanted = module(*given), function(*given)
            assert [name for name in ops if found[name].dtype != wanted[name].dtype] == []


@pytest.mark.parametrize("freeze", [False, True])
def test_a_part_that_export_left_unprotected_from_autocast_raises(freeze):
    def rotary(frequencies, positions):
        with (
            torch.autocast("cpu", enabled=False)
            if torch.is_autocast_enabled("cpu")
            else contextlib.nullcontext()
        ):
            angles = (frequencies @ positions).transpose(1, 2)
            cos = torch.cat((angles, angles), -1).cos() * 1.5
        return cos.to(torch.bfloat16)

    given = torch.rand(1, 32, 1), torch.arange(1000.0).view(1, 1, -1)
    exported = torch.export.export(Of(rotary), given)
    module, _ = te.optimize(exported, freeze=freeze)
    torch.testing.assert_close(module(*given), rotary(*given))
    for either in (exported.module(), module):
        with torch.autocast("cpu"), pytest.raises(RuntimeError, match="dtype mismatch"):
            either(*given)
