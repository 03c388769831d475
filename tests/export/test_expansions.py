"""A function that ONNX lacks keeps its relative accuracy when it is expanded."""

import pytest
import torch

import torch_elemwise as te
import torch_elemwise.onnx
from tests.support.checks import short_name
from tests.support.export_models import Lambda
from tests.support.onnx_runtime import HAS_FAULTY_FLOATS, run

STEPS = torch.linspace(0, 1, 300, dtype=torch.float64)
SMALL = 10 ** (-30 * STEPS)
BOTH_SIDES = torch.cat([SMALL, -SMALL, STEPS * 2 - 1]) * 0.999
ARGUMENTS = {
    **dict.fromkeys(["log1p", "atanh", "erfinv", "atan"], BOTH_SIDES),
    **dict.fromkeys(["expm1", "sinh", "cosh", "asinh", "elu", "logsigmoid"], BOTH_SIDES * 80),
    "mish": BOTH_SIDES * 70,
    "acosh": 1 + SMALL * 1e6,
    "erfc": STEPS * 12 - 3,
    "log2": 2 ** (STEPS * 299 - 149).round().clamp(-120, 120),
    "log10": 10 ** (STEPS * 10).round(),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=short_name)
def test_relative_errors(dtype, tmp_path):
    if HAS_FAULTY_FLOATS and dtype == torch.float64:
        pytest.skip("this ONNX Runtime has no float64 Cos")
    inputs = tuple(x.to(dtype).clone() for x in ARGUMENTS.values())
    gamma = te.fuse(lambda x: (x.lgamma(), x.digamma()))

    def function(*given):
        results = [getattr(te, name)(x) for name, x in zip(ARGUMENTS, given, strict=True)]
        return *results, *gamma(given[-3] * 2)

    te.onnx.export(Lambda(function).eval(), inputs, path := tmp_path / "model.onnx", verbose=False)
    results, eps = run(path, inputs), torch.finfo(dtype).eps
    names = [*ARGUMENTS, "lgamma", "digamma"]
    for name, result, expected in zip(names, results, function(*inputs), strict=True):
        relative = 0 if name in ("log2", "log10") else 8 * eps
        absolute = 16 * eps if "gamma" in name else 0  # they cross zero
        torch.testing.assert_close(
            result,
            expected,
            rtol=relative,
            atol=absolute,
            equal_nan=True,
            msg=lambda x, n=name: f"{n}: {x}",
        )
