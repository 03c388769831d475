"""The optimizer's state is saved, loaded and exchanged with PyTorch's."""

import copy
import io
import pickle

import pytest
import torch

import torch_elemwise as te
from tests.support.as_a_user import ROOT
from tests.support.checks import short_name
from tests.support.optimizers import WIDTHS, assert_same_run, parameters, tensors_of, train

widths = pytest.mark.parametrize("bits", WIDTHS)


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def resumed(optimizer, kind=te.optim.AdamW, **options):
    """Gives another optimizer, with copies of one's parameters and the state that it has saved."""
    other = kind(copy.deepcopy(optimizer.param_groups[0]["params"]), **options)
    other.load_state_dict(through_a_file(optimizer.state_dict()))
    return other


def moments_of(optimizer):
    states = resumed(optimizer).state.values()
    return [torch.cat([x[name].flatten() for x in states]) for name in ("exp_avg", "exp_avg_sq")]


@widths
@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.bfloat16, torch.float64, torch.complex64], ids=short_name
)
def test_a_resumed_run_has_the_same_bits(bits, dtype):
    whole = train(te.optim.AdamW(parameters(dtype=dtype), 0.01, state_bits=bits), range(3))
    copies = (
        resumed(whole, state_bits=bits),
        copy.deepcopy(whole),
        pickle.loads(pickle.dumps(whole)),
    )
    train(whole, range(3, 6))
    for seed, other in enumerate(copies):
        torch.manual_seed(seed)
        assert_same_run(train(other, range(3, 6)), whole)


def test_a_group_that_starts_after_the_save():
    def made():
        a, b = parameters([(7, 45), (7, 45)], torch.bfloat16)
        return a, te.optim.AdamW([{"params": a}, {"params": b}], state_bits=8)

    (a, whole), (b, other) = made(), made()
    a.grad = torch.ones_like(a)
    whole.step()
    b.data.copy_(a)
    other.load_state_dict(whole.state_dict())
    assert_same_run(train(other, [1]), train(whole, [1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64], ids=short_name)
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"maximize": True, "lr": 0.1}], ids=str)
def test_state_goes_to_pytorch_and_back(dtype, options):
    expected = train(torch.optim.AdamW(parameters(dtype=dtype), **options), range(6))
    first = train(torch.optim.AdamW(parameters(dtype=dtype), **options), range(2))
    second = train(resumed(first), range(2, 4))
    third = train(resumed(second, torch.optim.AdamW), range(4, 6))
    torch.testing.assert_close(tensors_of(third), tensors_of(expected))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)
@pytest.mark.parametrize("saved_bits", [None, *WIDTHS])
@widths
def test_any_width_loads_any_other(dtype, saved_bits, bits):
    given = parameters(dtype=dtype)
    saved = te.optim.AdamW(given, state_bits=saved_bits) if saved_bits else None
    saved = train(saved or torch.optim.AdamW(given, fused=True), range(3))
    loaded = resumed(saved, state_bits=bits)
    fresh = train(te.optim.AdamW(parameters(dtype=dtype), state_bits=bits), range(1))
    assert [x.dtype for x in tensors_of(loaded)] == [x.dtype for x in tensors_of(fresh)]
    assert loaded.param_groups[0]["state_bits"] == bits
    assert all(state["step"] == 3 for state in loaded.state.values())
    half_a_place = 0 if bits >= (saved_bits or 32) else {16: 2**-8, 8: 2**-4}[bits]
    for ours, theirs in zip(moments_of(loaded), moments_of(saved), strict=True):
        below_the_window = theirs.abs().max() * 2**-15 if bits == 8 != saved_bits else 0
        torch.testing.assert_close(ours, theirs, rtol=half_a_place, atol=below_the_window)


def test_pytorch_refuses_8_bit_state():
    with pytest.raises(KeyError, match="exp_avg"):
        train(
            resumed(train(te.optim.AdamW(parameters(), state_bits=8), [0]), torch.optim.AdamW), [1]
        )


def test_loading_copies_and_runs_hooks():
    source = train(te.optim.AdamW(parameters()), [0])
    before, target, seen = copy.deepcopy(source), te.optim.AdamW(parameters()), []
    target.register_load_state_dict_pre_hook(lambda _, saved: seen.append(len(saved["state"])))
    target.register_load_state_dict_post_hook(lambda x: seen.append(len(x.state)))
    target.load_state_dict(source.state_dict())
    train(target, [1])
    assert seen == [5, 5]
    assert_same_run(source, before)


@widths
@pytest.mark.parametrize(
    ("make", "words"),
    [
        (lambda: torch.optim.AdamW(parameters(), amsgrad=True), "amsgrad"),
        (lambda: torch.optim.AdamW(parameters()[:2]), r"\[2\] parameters"),
        (lambda: torch.optim.AdamW(parameters()[::-1]), "has the shape"),
        (lambda: te.optim.AdamW(parameters()[::-1], state_bits=8), "has the shape"),
        (lambda: torch.optim.SGD(parameters(), momentum=0.9), "has no 'step'"),
    ],
)
def test_a_state_that_does_not_fit_changes_nothing(bits, make, words):
    optimizer = train(te.optim.AdamW(parameters(), 0.5, state_bits=bits), [0])
    before = copy.deepcopy(optimizer)
    with pytest.raises(ValueError, match=words):
        optimizer.load_state_dict(train(make(), [0]).state_dict())
    assert_same_run(train(optimizer, [1]), train(before, [1]))


@widths
def test_what_schedulers_and_wrappers_leave_is_kept(bits):
    optimizer = te.optim.AdamW(given := parameters())
    optimizer.state[given[0]]["average"], optimizer.state["count"] = torch.ones(2), 7
    train(optimizer, [0]).param_groups[0]["lr"] = -0.001  # where a linear OneCycleLR ends
    loaded = train(resumed(optimizer, state_bits=bits), [1])
    assert loaded.state[loaded.param_groups[0]["params"][0]]["average"].tolist() == [1, 1]
    assert (loaded.state["count"], loaded.param_groups[0]["lr"]) == (7, -0.001)


@widths
@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.device("meta")])
def test_loading_under_a_mode(bits, mode):
    source = train(te.optim.AdamW(parameters(dtype=torch.bfloat16)), [0])
    expected, found = (resumed(source, state_bits=bits) for _ in range(2))
    with mode():
        found.load_state_dict(source.state_dict())
    assert_same_run(train(found, [1]), train(expected, [1]))


def test_a_step_that_was_saved_as_a_number():
    optimizer = train(te.optim.AdamW(parameters([(3,)])), [0])
    saved = copy.deepcopy(optimizer.state_dict())
    saved["state"][0]["step"] = 5
    optimizer.load_state_dict(saved)
    assert [x["step"] for x in train(optimizer, [1]).state.values()] == [6]


def test_a_pickle_names_nothing_private():
    assert b"torch_elemwise._" not in pickle.dumps(train(te.optim.AdamW(parameters()), [0]))


@widths
def test_stored_state(bits):
    """The file has a run after 3 steps, PyTorch's moments then, and the run after one step more."""
    stored = torch.load(ROOT / f"tests/saved/adamw_{bits}_bits.pt")
    optimizer = te.optim.AdamW(stored["parameters"], state_bits=bits)
    optimizer.load_state_dict(stored["state_dict"])
    assert optimizer.param_groups[0]["betas"] == (0.8, 0.99)
    for ours, exact in zip(moments_of(optimizer), stored["moments"], strict=True):
        assert (ours - exact).norm() < {32: 1e-6, 16: 0.01, 8: 0.1}[bits] * exact.norm()
    for p, gradient in zip(stored["parameters"], stored["gradients"], strict=True):
        p.grad = gradient
    optimizer.step()
    torch.testing.assert_close(tensors_of(optimizer), stored["after"], atol=0, rtol=0)
