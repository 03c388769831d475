"""The command that sweeps every float32 measures what the oracle does."""

import math

import pytest
import torch

import torch_elemwise as te
from tests.support import oracle
from tools import measure_accuracy
from tools.measure_accuracy import SECOND, float32_error, sampled_error

# Zeros, infinities and NaN are among them.
STARTS = [
    sign + start
    for sign in (0, -(2**31))
    for start in (0, 0x3F200000, 0x3F900000, 0x42AF0000, 0x7F7F8000)
]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", oracle.IN_FLOAT64)
def test_the_oracle_confirms_the_worst_input(name):
    error, at = float32_error(name, STARTS)
    operands = [torch.tensor([at]), *[torch.tensor([SECOND])] * (name in oracle.OF_TWO)]
    assert 0 < error <= oracle.MAX_ULP
    assert error == pytest.approx(sampled_error(name, *operands), abs=1e-6)


@pytest.mark.parametrize("wrong", [math.nan, math.inf, math.exp(0.625) * (1 + 2**-20)])
def test_one_wrong_result_is_found(wrong, monkeypatch):
    exp = te.exp
    monkeypatch.setattr(measure_accuracy.te, "exp", lambda x: te.where(x == 0.625, wrong, exp(x)))
    error, at = float32_error("exp", STARTS)
    assert (error > oracle.MAX_ULP, at) == (True, 0.625)
