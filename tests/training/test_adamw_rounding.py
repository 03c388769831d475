"""Stochastic rounding has no bias, and its random bits follow PyTorch's seed."""

import pytest
import torch

import torch_elemwise as te
from tests.support.checks import short_name
from tests.support.optimizers import WIDTHS, assert_same_run, parameters, train
from torch_elemwise._training import codes
from torch_elemwise._training.rounding import key_of, random_words, store_rounded

COUNT = 2**16


def through_codes(x, words, is_signed):
    rows = x.view(-1, codes.BLOCK)
    stored, bases = torch.empty_like(rows, dtype=torch.uint8), rows[:, :1].int()
    codes.encode(stored, bases, rows, words.view(rows.shape), is_signed=is_signed)
    return codes.decoded(stored, bases, is_signed=is_signed).view(x.shape)


def through_half(x, words, dtype):
    store_rounded(target := torch.empty_like(x, dtype=dtype), x, words)
    return target.float()


FORMATS = {
    "bfloat16": (through_half, torch.bfloat16, 7),
    "float16": (through_half, torch.float16, 10),
    "signed codes": (through_codes, True, 3),
    "unsigned codes": (through_codes, False, 3),
}


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("fraction", [0, 2**-7, 0.25, 0.5, 1 - 2**-7])
@pytest.mark.parametrize("over", ["positions", "steps"])
def test_a_value_goes_up_as_often_as_its_distance_says(name, fraction, over):
    rounded, option, mantissa_bits = FORMATS[name]
    sign, last_place = 1 if option is False else -1, 2.0**-mantissa_bits
    x = torch.full([COUNT], sign * (2 - last_place + fraction * last_place))
    keys = key_of(7) if over == "positions" else torch.tensor([*map(key_of, range(COUNT))]).int()
    words = random_words(x if over == "positions" else x[:1], 12345, keys)
    found = rounded(x, words, option) * sign
    assert ((found == 2) | (found == 2 - last_place)).all()
    deviation = (fraction * (1 - fraction) / COUNT) ** 0.5
    assert abs((found == 2).double().mean() - fraction) <= 4 * deviation


def test_random_words_are_unrelated_across_positions_and_steps():
    like = torch.empty(512, 576)
    first, second = (random_words(like, 0, key_of(seed)) / 2**31 * 3**0.5 for seed in (1, 2))
    others = [second, *[first.flatten().roll(x).view_as(like) for x in (1, 2, 128, 576, 2**16)]]
    assert all((first * x).mean().abs() < 4 / like.numel() ** 0.5 for x in others)
    assert torch.linalg.matrix_norm(first, 2) < 1.05 * (512**0.5 + 576**0.5)


@pytest.mark.parametrize("bits", WIDTHS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=short_name)
def test_updates_below_the_last_place_add_up(bits, dtype):
    p = torch.full([8192], 1.5, dtype=dtype)
    p.grad = torch.ones_like(p)
    optimizer = te.optim.AdamW([p], 1e-4, weight_decay=0, state_bits=bits)
    for _ in range(300):
        optimizer.step()
    assert 1.5 - p.double().mean() == pytest.approx(300 * 1e-4, rel=0.03)


@pytest.mark.parametrize("bits", [16, 8])
def test_moments_follow_changes_below_their_last_place(bits):
    p, q = torch.zeros(2, 8192).unbind()
    options = {"betas": (0.999, 0.999)}
    ours, theirs = (
        te.optim.AdamW([p], state_bits=bits, **options),
        torch.optim.AdamW([q], **options),
    )
    for step in range(800):
        p.grad = q.grad = torch.full_like(p, -1 if step < 300 else 0)
        ours.step()
        theirs.step()
    wide = te.optim.AdamW([p])
    wide.load_state_dict(ours.state_dict())
    for name in ("exp_avg", "exp_avg_sq"):
        found, expected = wide.state[p][name].mean(), theirs.state[q][name][0]
        torch.testing.assert_close(found, expected, rtol=0.015, atol=0)


@pytest.mark.parametrize("bits", WIDTHS)
def test_the_seed_chooses_the_bits(bits):
    def run(seed):
        torch.manual_seed(seed)
        return train(te.optim.AdamW(parameters(dtype=torch.bfloat16), state_bits=bits), range(2))

    assert_same_run(run(1), run(1))
    with pytest.raises(AssertionError):
        assert_same_run(run(1), run(2))


def test_equal_tensors_are_rounded_differently():
    a, b, c = torch.ones(3, 1000, dtype=torch.bfloat16).unbind()
    a.grad = b.grad = c.grad = torch.ones_like(a)
    te.optim.AdamW([{"params": [a, b]}, {"params": [c]}]).step()
    assert len({tuple(x.tolist()) for x in (a, b, c)}) == 3


def test_a_step_that_rounds_nothing_draws_nothing():
    before = torch.get_rng_state()
    train(te.optim.AdamW(parameters()), range(2))
    assert torch.get_rng_state().equal(before)
