"""Holds each hot call to a budget, so that a loss of speed shows with no GPU.

After a change that is meant, `python -m tests.native.budgets` prints the table's new lines.
"""

import pytest

from tests.native import interpreted
from tests.native.budgets import Figures, figures_of
from tests.native.hot_calls import CALLS

pytestmark = [pytest.mark.native, interpreted.needs_cuda_build]
ROOM = 1.15
# As measured: launches, blocks, registers, scratch, instructions, read, written and least.
# Figures in budgets.py explains them.
BUDGETS = {
    "add": (1, 2048, 32, 0, 10.9, 4.0, 2.0, 6.0),
    "add a row": (1, 1024, 54, 0, 8.8, 2.5, 2.0, 4.0),
    "add transposed": (1, 256, 96, 0, 11.2, 4.0, 2.0, 6.0),
    "tril": (1, 1024, 40, 0, 11.4, 1.02, 2.0, 4.0),
    "silu": (1, 1024, 36, 0, 28.5, 2.0, 2.0, 4.0),
    "qadd": (1, 1024, 48, 0, 25.9, 2.0, 1.0, 3.0),
    "qadd per channel": (1, 1024, 92, 0, 30.7, 6.5, 1.0, 3.0),
    "SwiGLU": (1, 2048, 38, 0, 33.5, 4.0, 2.0, 6.0),
    "RoPE": (1, 2048, 51, 0, 18.9, 3.0, 2.0, 4.12),
    "AdamW": (1, 8192, 32, 0, 49.8, 16.0, 12.0, 28.0),
    "RMSNorm": (1, 1024, 71, 0, 18.8, 4.0, 2.0, 4.0),
    "RMSNorm of heads": (1, 1024, 66, 0, 14.8, 2.25, 2.0, 4.0),
    "add and RMSNorm": (1, 1024, 89, 0, 24.2, 6.0, 4.0, 8.0),
    "LayerNorm": (1, 1024, 96, 0, 33.8, 6.0, 2.0, 4.0),
    "softmax": (1, 1024, 80, 0, 36.0, 2.0, 2.0, 4.0),
    "cross entropy": (2, 128, 85, 0, 41.0, 4.01, 0.0, 2.0),
    "sum": (2, 512, 54, 2, 9.6, 2.0, 0.0, 2.0),
    "sum of columns": (1, 256, 70, 0, 17.8, 2.0, 0.0, 2.0),
    "to fp8 per token": (1, 1024, 63, 0, 26.1, 4.0, 1.01, 3.0),
    "to fp8 per tensor": (4, 512, 63, 2, 29.6, 6.03, 1.0, 3.0),
    "to MXFP8": (1, 1024, 40, 0, 16.4, 4.0, 1.06, 3.03),
    "from MXFP8": (1, 1024, 48, 0, 13.8, 1.12, 2.0, 3.03),
    "to NVFP4": (1, 1024, 51, 0, 30.8, 4.0, 0.56, 2.56),
    "from NVFP4": (1, 1024, 56, 0, 26.0, 0.62, 2.0, 2.56),
    "RMSNorm backward": (3, 256, 124, 4112, 37.7, 5.57, 4.01, 6.0),
    "RMSNorm of heads backward": (4, 128, 121, 4100, 34.9, 5.25, 4.01, 6.0),
    "add and RMSNorm backward": (5, 256, 125, 12304, 40.7, 7.57, 4.01, 12.0),
    "LayerNorm backward": (3, 256, 128, 8224, 55.9, 6.7, 6.01, 6.01),
    "cross entropy backward": (1, 4000, 72, 0, 41.3, 2.16, 2.0, 4.0),
}


@pytest.fixture(scope="module")
def measured():
    return figures_of(CALLS)


@pytest.mark.parametrize("name", CALLS)
def test_a_hot_call_keeps_to_its_budget(measured, name):
    found, budget = measured[name], Figures(*BUDGETS[name])
    assert found.least == budget.least, "the call itself has changed"
    assert found.launches <= budget.launches
    assert found.blocks >= budget.blocks / ROOM
    for cost in ("registers", "scratch", "instructions", "read", "written"):
        assert getattr(found, cost) <= getattr(budget, cost) * ROOM, cost


@pytest.mark.parametrize("name", CALLS)
def test_a_budget_follows_a_gain(measured, name):
    # A stale budget would let the gain be lost again, and a broken counter would pass for one.
    found, budget = measured[name], Figures(*BUDGETS[name])
    for cost in ("launches", "instructions", "read", "written"):
        assert getattr(found, cost) * ROOM**2 >= getattr(budget, cost), cost
