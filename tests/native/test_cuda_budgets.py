"""Holds each hot call to a budget, so that a loss of speed shows with no GPU.

After a change that is meant, `python -m tests.native.budgets` prints the table's new lines.
"""

import pytest

from tests.native import interpreted
from tests.native.budgets import Figures, figures_of
from tests.native.hot_calls import CALLS

pytestmark = [pytest.mark.native, pytest.mark.xdist_group("measured"), interpreted.needs_cuda_build]
ROOM = 1.15
# As measured: launches, blocks, registers, scratch, instructions, read, written and least.
# Figures in budgets.py explains them.
BUDGETS = {
    "add": (1, 4096, 28, 0, 12.1, 4.0, 2.0, 6.0),
    "add a row": (1, 4096, 28, 0, 13.6, 4.0, 2.0, 4.0),
    "add transposed": (1, 256, 94, 0, 11.9, 4.0, 2.0, 6.0),
    "tril": (1, 2048, 34, 0, 11.6, 1.02, 2.0, 4.0),
    "silu": (1, 1024, 36, 0, 29.9, 2.0, 2.0, 4.0),
    "qadd": (1, 1024, 46, 0, 25.8, 2.0, 1.0, 3.0),
    "qadd per channel": (1, 1024, 80, 0, 30.3, 6.5, 1.0, 3.0),
    "SwiGLU": (1, 4096, 28, 0, 35.4, 4.0, 2.0, 6.0),
    "RoPE": (1, 2048, 55, 0, 19.7, 3.0, 2.0, 4.12),
    "AdamW": (1, 8192, 34, 0, 53.2, 16.0, 12.0, 28.0),
    "RMSNorm": (1, 1024, 63, 0, 18.0, 4.0, 2.0, 4.0),
    "RMSNorm of heads": (1, 1024, 64, 0, 14.3, 2.25, 2.0, 4.0),
    "add and RMSNorm": (1, 1024, 52, 0, 25.5, 6.0, 4.0, 8.0),
    "LayerNorm": (1, 1024, 80, 0, 29.8, 6.0, 2.0, 4.0),
    "softmax": (1, 1024, 64, 0, 32.7, 2.0, 2.0, 4.0),
    "cross entropy": (2, 128, 85, 0, 32.6, 4.01, 0.0, 2.0),
    "sum": (2, 512, 54, 2, 8.8, 2.0, 0.0, 2.0),
    "sum of columns": (1, 256, 56, 0, 12.6, 2.0, 0.0, 2.0),
    "flip": (1, 4096, 16, 0, 11.1, 2.0, 2.0, 4.0),
    "cumsum": (1, 1024, 63, 0, 13.0, 2.0, 2.0, 4.0),
    "cumsum down columns": (2, 256, 64, 128, 15.9, 2.03, 2.06, 4.0),
    "cumsum of one row": (2, 256, 62, 2, 16.8, 2.01, 2.0, 4.0),
    "embedding": (1, 512, 38, 0, 8.1, 2.12, 2.0, 4.0),
    "to fp8 per token": (1, 1024, 62, 0, 25.7, 4.0, 1.01, 3.0),
    "to fp8 per tensor": (4, 512, 54, 2, 30.3, 6.06, 1.0, 3.0),
    "to MXFP8": (1, 1024, 53, 0, 15.8, 4.0, 1.06, 3.03),
    "from MXFP8": (1, 2048, 28, 0, 15.0, 1.12, 2.0, 3.03),
    "to NVFP4": (1, 1024, 55, 0, 30.2, 4.0, 0.56, 2.56),
    "from NVFP4": (1, 1024, 32, 0, 22.4, 0.62, 2.0, 2.56),
    "RMSNorm backward": (2, 256, 128, 4096, 34.9, 5.56, 4.0, 6.0),
    "RMSNorm of heads backward": (3, 128, 128, 4100, 32.8, 5.25, 4.01, 6.0),
    "add and RMSNorm backward": (2, 256, 128, 4096, 39.8, 7.56, 4.0, 10.0),
    "LayerNorm backward": (2, 256, 128, 8192, 55.3, 6.69, 6.0, 6.01),
    "cross entropy backward": (1, 2016, 64, 0, 41.0, 2.08, 2.0, 4.0),
    "cumsum backward": (1, 1024, 63, 0, 14.9, 2.0, 2.0, 6.0),
    "embedding backward": (3, 1024, 40, 16384, 27.9, 10.25, 10.0, 6.0),
    "AdamW with 32 bits, float32": (2, 544, 38, 0, 61.0, 16.0, 12.0, 28.0),
    "AdamW with 32 bits, bfloat16": (2, 832, 40, 0, 75.8, 12.0, 10.0, 22.0),
    "AdamW with 16 bits, float32": (2, 864, 32, 0, 82.0, 12.0, 8.0, 20.0),
    "AdamW with 16 bits, bfloat16": (2, 452, 64, 0, 69.6, 8.0, 6.0, 14.0),
    "AdamW with 8 bits, float32": (4, 146, 96, 0, 105.3, 10.12, 6.12, 16.12),
    "AdamW with 8 bits, bfloat16": (4, 120, 72, 0, 105.9, 6.25, 4.25, 10.12),
    "loss of a chunk": (1, 32, 64, 0, 60.4, 6.01, 2.0, 4.0),
    "loss of a block": (1, 512, 48, 0, 48.7, 2.06, 2.0, 4.0),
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
