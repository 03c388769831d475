"""A fused function follows CUDA's own rules for dtypes and layouts, as fake tensors show."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode

import torch_elemwise as te
from torch_elemwise._spellings.pointwise import SPELLINGS

pytestmark = pytest.mark.skipif(not torch.version.cuda, reason="needs fake CUDA tensors")


def test_each_spelling_has_the_dtype_that_cudas_autocast_gives_it():
    functions = [lambda a: 1 / a, lambda a: 2**a, lambda a: a**2, lambda a: 1 - a, F.softplus]
    for name in SPELLINGS:
        function = getattr(torch, name, None)
        functions += [function, lambda a, f=function: f(a, a)] if callable(function) else []
    widened = 0
    torch.set_autocast_enabled("cuda", True)
    try:
        with FakeTensorMode(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            a = torch.empty(3, dtype=torch.float16, device="cuda")
            for function in functions:
                try:
                    expected, found = function(a).dtype, te.fuse(function)(a).dtype
                except (RuntimeError, TypeError, ValueError, AttributeError):
                    continue
                assert found == expected, function
                widened += found == torch.float32
    finally:
        torch.set_autocast_enabled("cuda", False)
    assert widened >= 12


def test_what_cudas_eager_kernels_do_differently():
    with FakeTensorMode():
        a = torch.empty_strided((2, 4, 6, 8), (192, 1, 32, 4), device="cuda")
        half, weight = torch.empty(2, 8, dtype=torch.bfloat16, device="cuda"), a.new_empty(8)
        assert te.fuse(lambda a: F.rms_norm(a, (8,)))(a).stride() == a.stride()
        norms = [lambda a, w: F.layer_norm(a, (8,), w), lambda a, w: F.group_norm(a, 2, w)]
        for norm in norms:
            with pytest.raises(RuntimeError, match=r"parameters are \[torch.float32"):
                te.fuse(norm)(half, weight)
        te.fuse(lambda a, w: F.batch_norm(a, w, w))(half, weight)
        torch.set_autocast_enabled("cuda", True)
        try:
            assert [te.fuse(norm)(half, weight).dtype for norm in norms] == [torch.float32] * 2
            with pytest.raises(RuntimeError, match="unsafe to autocast"):
                te.fuse(F.binary_cross_entropy)(a, a)
        finally:
            torch.set_autocast_enabled("cuda", False)
