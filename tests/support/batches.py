"""Rows for `call_each`, and its comparison with a loop of calls."""

import torch

import torch_elemwise as te
from tests.support.checks import assert_same_bits
from torch_elemwise._runtime.extension import _C


def tensors_in(rows):
    leaves = torch.utils._pytree.tree_leaves(rows)
    return [x for x in leaves if isinstance(x, torch.Tensor)]


def seeded(make_rows):
    torch.manual_seed(1)
    return make_rows()


def runs_of(function, *args):
    """Gives the number of passes in each run, where those that run together make one."""
    _C.keep_plans(True)
    try:
        function(*args)
    finally:
        plans = _C.keep_plans(False)
    return [plan.splitlines().count("loop") for plan in plans]


def assert_same_tensors(rows, others):
    for found, wanted in zip(tensors_in(rows), tensors_in(others), strict=True):
        assert_same_bits(found.detach(), wanted.detach())
        assert found._version == wanted._version


def checked_runs(function, make_rows):
    """Compares `call_each` with a loop, before and after it has plans, and gives the later runs."""
    first, wanted, second = (seeded(make_rows) for _ in range(3))
    function._call_each(first)
    for row in wanted:
        function(*row)
    runs = runs_of(function._call_each, second)
    assert_same_tensors(first, wanted)
    assert_same_tensors(second, wanted)
    return runs


@te.fuse
def blend(x, y, weight):
    x.mul_(1 - weight).add_(y, alpha=weight / 2)


def blends(count=6, size=40):
    return [(torch.randn(size + i), torch.randn(size + i), 0.25) for i in range(count)]
