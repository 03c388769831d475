"""A Python loop over time steps costs work and memory in proportion to its length."""

import sys

import pytest
import torch

import torch_elemwise as te
from benchmarks.measure import peak_bytes
from benchmarks.time_steps import discounted_returns
from tests.support.against_eager import check


def written_back(a, b):
    out = b * 1
    for t in range(1, len(a)):
        out[t] = out[t - 1].clone() * a[t] + b[t]
    return out


def read_twice(a, b):
    h, states = 0, []
    for t in range(len(a) - 1, 0, -1):
        states.append(h := a[t] - a[t - 1] * b[t] + 0.9 * h)
    return torch.stack(states[::-1])


def normalized(a, b):
    h, states = b[0], []
    for row in b:
        states.append(h := (h * a[0] + row).softmax(-1))
    return torch.stack(states)


def calls_made_by(run):
    count = 0

    def counts(*_):
        nonlocal count
        count += 1

    sys.setprofile(counts)
    try:
        run()
    finally:
        sys.setprofile(None)
    return count


@pytest.mark.parametrize("function", [discounted_returns, written_back, read_twice, normalized])
def test_the_first_call_and_its_gradient_take_linear_work(function):
    def work(steps):
        a, b = torch.rand(2, steps, 16, dtype=torch.float64)
        return calls_made_by(lambda: check(function, a, b))

    work(3)  # which makes the imports
    assert work(120) < 3.6 * work(40)


def test_a_loop_over_single_values():
    check(discounted_returns, *torch.rand(2, 300, dtype=torch.float64), order=0)


@pytest.mark.parametrize("function", [discounted_returns, written_back])
def test_a_loop_needs_no_more_memory_than_eager(function):
    inputs, fused = torch.rand(2, 70, 1024), te.fuse(function)
    fused(*inputs)
    ours, eager = (peak_bytes(lambda run=run: run(*inputs)) for run in (fused, function))
    assert 0 < ours <= eager


def test_writes_in_any_order():
    order = torch.randperm(90).tolist() * 2

    def function(x):
        out = x * 2
        for at in order:
            out[at : at + 2] = out[at - 3] / 2 + 1
        return out

    check(function, torch.randn(95, 3, dtype=torch.float64))


def test_a_part_that_is_read_back_gives_the_others_gradients_of_zero():
    def function(x, y):
        out = x * 2
        out[0] = y
        return out[1] * 3

    x, y = (torch.ones(shape, requires_grad=True) for shape in ((3, 2), 2))
    te.fuse(function)(x, y).sum().backward()
    assert y.grad.tolist() == [0, 0]
