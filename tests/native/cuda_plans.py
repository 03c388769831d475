"""Which CUDA kernel each kind of call takes. test_cuda_on_host.py runs this over the emulator."""

import pytest
import torch

import torch_elemwise as te
from torch_elemwise._runtime.plans import plan_of

x, q = torch.ones(64, 256), torch.ones(64, 256, dtype=torch.int8)


@pytest.mark.parametrize(
    ("function", "arguments", "kernel"),
    [
        (te.add, (x, x), "UniformBody"),
        (te.add, (x, q), "MixedBody"),
        (te.cast, (x, torch.float16), "CastBody"),
        (te.tril, (x,), "TriangleBody"),
        (te.qadd, (q, 0.1, 0, q, 0.2, 3, 0.3, 1), "QuantizedBody"),
        (te.qgelu, (q, 0.1, 0, 0.2, 0), "TableBody"),
        (te.fuse(lambda a: a.exp() * a), (x,), "Kernel<FusedBody"),
        (te.fuse(lambda a: (a / 9).sigmoid() > 0.3), (q,), "Kernel<FusedTableBody"),
    ],
)
def test_the_kernel(function, arguments, kernel):
    assert kernel in plan_of(function, *arguments)
