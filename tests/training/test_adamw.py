"""te.optim.AdamW takes PyTorch's steps, with whatever PyTorch's optimizers take."""

import copy
import math

import pytest
import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

import torch_elemwise as te
from benchmarks.measure import peak_bytes
from tests.support.checks import runs_python, short_name
from tests.support.machine_code import GENERATES
from tests.support.optimizers import WIDTHS, assert_same_run, parameters, tensors_of, train
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.plans import plan_of
from torch_elemwise._training import adamw_steps

widths = pytest.mark.parametrize("bits", WIDTHS)
halves = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=short_name)


def seeded_run(given, bits, steps=range(3)):
    torch.manual_seed(5)
    return train(te.optim.AdamW(given, 0.01, state_bits=bits), steps)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lr": 0.1, "betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.5, "maximize": True},
        {"lr": torch.tensor([0.02]), "betas": (torch.tensor(0.5), torch.tensor(0.75))},
        {"lr": 0, "weight_decay": 0},
    ],
    ids=["defaults", "others", "tensors", "zeros"],
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=short_name)
def test_steps_are_pytorchs(options, dtype):
    found, expected = (
        tensors_of(train(kind(parameters(dtype=dtype), **options), range(12)))
        for kind in (te.optim.AdamW, torch.optim.AdamW)
    )
    is_exact = dtype == torch.float64 and not torch.is_tensor(options.get("lr"))
    torch.testing.assert_close(found, expected, **{"atol": 1e-13 if is_exact else 2e-6, "rtol": 0})


@pytest.mark.parametrize(("bits", "error"), [(16, 0.01), (8, 0.12)])
@pytest.mark.parametrize("scale", [1e-12, 1, 1e17])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64, torch.complex64], ids=short_name)
def test_narrow_state_follows_pytorch_at_any_scale(bits, error, scale, dtype):
    """The columns' gradients differ by a factor of 1,000."""
    p, q = torch.zeros(2, 9, 100, dtype=dtype).unbind()
    options = {"eps": 1e-8 * scale}
    ours, theirs = (
        te.optim.AdamW([p], state_bits=bits, **options),
        torch.optim.AdamW([q], **options),
    )
    for _ in range(30):
        p.grad = q.grad = (torch.randn_like(p) + 0.3) * torch.logspace(0, -3, 100) * scale
        ours.step()
        theirs.step()
    for columns in (slice(0, 20), slice(80, 100)):
        assert (p - q)[:, columns].norm() < error * q[:, columns].norm()


@widths
@halves
def test_bits_depend_on_no_engine_and_no_thread_count(bits, dtype, set_threads):
    shapes, runs = [(300, 517), (6, 64), (70,), ()], []
    for mode, threads in [(jit.Mode.NEVER, 1), (jit.Mode.ALWAYS, 1), (jit.Mode.ALWAYS, 3)]:
        set_threads(threads)
        with jit.using(mode):
            runs.append(seeded_run(parameters(shapes, dtype), bits))
    assert_same_run(runs[1], runs[0])
    assert_same_run(runs[2], runs[0])


@widths
def test_the_plain_formula_gives_the_same_bits(bits):
    fused = seeded_run(parameters(dtype=torch.bfloat16), bits)
    with FlopCounterMode(display=False):
        under_a_mode = seeded_run(parameters(dtype=torch.bfloat16), bits)
    assert_same_run(under_a_mode, fused)
    # PyTorch's square root may differ in its last bit, which only the parameters show.
    with te.disabled():
        plain = seeded_run(parameters(dtype=torch.bfloat16), bits)
    for ours, theirs in zip(fused.state.values(), plain.state.values(), strict=True):
        torch.testing.assert_close(ours, theirs, atol=0, rtol=0)


LAYOUTS = {
    "transposed": lambda x: x.mT.contiguous().mT,
    "channels-last": lambda x: x.contiguous(memory_format=torch.channels_last),
    "with gaps": lambda x: torch.stack([x, x], -1)[..., 1],
}


@widths
@pytest.mark.parametrize("layout", LAYOUTS)
def test_strides_change_nothing(bits, layout):
    shapes = [(3, 5, 4, 7), (700, 9, 7, 7)]
    expected = seeded_run(parameters(shapes, torch.bfloat16), bits, range(2))
    strided = [LAYOUTS[layout](x.detach()) for x in parameters(shapes, torch.bfloat16)]
    before = [x.stride() for x in strided]
    assert_same_run(seeded_run(strided, bits, range(2)), expected)
    assert [x.stride() for x in strided] == before


@widths
def test_an_expanded_gradient(bits):
    runs = []
    for prepared in (torch.Tensor.contiguous, torch.Tensor.detach):
        torch.manual_seed(0)
        (p,) = parameters([(7, 45)])
        p.grad = prepared(torch.randn(45).expand(7, 45))
        runs.append(te.optim.AdamW([p], state_bits=bits))
        runs[-1].step()
    assert_same_run(*runs)


def test_groups_schedulers_and_missing_gradients():
    def run(kind):
        a, b, c, d, _ = parameters()
        optimizer = kind([{"params": [a, b], "weight_decay": 0}, {"params": [c], "maximize": True}])
        optimizer.add_param_group({"params": d, "lr": torch.tensor(0.5)})
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, [0.1, 0.2, 0.3], total_steps=9)
        for step in range(8):
            optimizer.zero_grad()
            used = [a, *([b] if step % 3 == 2 else []), *([c, d] if step < 5 else [])]
            sum((x * x).sum() for x in used).backward()
            optimizer.step()
            schedule.step()
        return tensors_of(optimizer)

    torch.testing.assert_close(run(te.optim.AdamW), run(torch.optim.AdamW))


def test_each_group_has_its_own_width_which_may_change():
    a, b = parameters([(7, 45), (7, 45)])
    optimizer = te.optim.AdamW([{"params": a}, {"params": b, "state_bits": 32}], state_bits=8)
    train(optimizer, range(2))
    assert optimizer.state[a]["exp_avg_codes"].dtype == torch.uint8
    assert optimizer.state[b]["exp_avg"].dtype == torch.float32
    optimizer.param_groups[0]["state_bits"], optimizer.param_groups[1]["state_bits"] = 32, 16
    train(optimizer, [2])
    expected = train(torch.optim.AdamW(parameters([(7, 45), (7, 45)])), range(3))
    for ours, theirs in zip(optimizer.state.values(), expected.state.values(), strict=True):
        assert ours["step"] == 3
        assert (ours["exp_avg"] - theirs["exp_avg"]).norm() < 0.1 * theirs["exp_avg"].norm()
    assert optimizer.state[b]["exp_avg"].dtype == torch.bfloat16


@widths
def test_a_gradient_scaler(bits):
    def run(is_scaled):
        torch.manual_seed(0)
        (p,) = parameters([(7, 45)])
        optimizer = te.optim.AdamW([p], state_bits=bits)
        scaler = torch.amp.GradScaler("cpu", enabled=is_scaled)
        for factor in [1, math.inf, 2] if is_scaled else [1, 2]:
            optimizer.zero_grad()
            scaler.scale((p * p).sum() * factor).backward()
            scaler.step(optimizer)
            scaler.update()
        return optimizer

    assert_same_run(run(True), run(False))


def test_a_closure_hooks_and_versions():
    (p,) = parameters([(5,)])
    optimizer, calls = te.optim.AdamW([p]), []
    optimizer.register_step_post_hook(lambda *_: calls.append("hook"))
    stale = (p * p).sum()

    def closure():
        (loss := (p * p).sum()).backward()
        return loss

    with torch.no_grad():
        assert optimizer.step(closure) == stale
    assert calls == ["hook"]
    with pytest.raises(RuntimeError, match="modified by an inplace"):
        stale.backward()


@widths
def test_a_compiled_step_and_one_under_autocast(bits):
    torch.manual_seed(5)
    optimizer = te.optim.AdamW(parameters(), 0.01, state_bits=bits)
    optimizer.step = torch.compile(optimizer.step, backend="eager")
    with torch.autocast("cpu"):
        train(optimizer, range(3))
    assert_same_run(optimizer, seeded_run(parameters(), bits))


def test_a_subclass_of_parameter():
    class Tagged(nn.Parameter):
        pass

    found = seeded_run([Tagged(x.detach()) for x in parameters()], 8)
    assert_same_run(found, seeded_run(parameters(), 8))


@widths
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=short_name)
@pytest.mark.parametrize("bad", [math.inf, math.nan, -math.nan, "all ones"])
def test_a_gradient_that_is_no_number_shows_in_its_element(bits, dtype, bad):
    (p,) = parameters([(256,)], dtype)
    optimizer = te.optim.AdamW([p], state_bits=bits)
    p.grad = torch.ones_like(p)
    if bad == "all ones":
        p.grad.view(torch.int32 if dtype == torch.float32 else torch.int16)[3] = -1
    else:
        p.grad[3] = bad
    optimizer.step()
    assert p.isfinite().logical_not().nonzero().tolist() == [[3]]
    p.data[3] = 0
    train(optimizer, [0])
    assert p.isfinite().logical_not().nonzero().tolist() == [[3]]


@widths
def test_an_element_without_gradients_stays_still(bits):
    (p,) = parameters([(4, 100)], torch.bfloat16)
    before, optimizer = (
        p.detach().clone(),
        te.optim.AdamW([p], 0.1, weight_decay=0, state_bits=bits),
    )
    for _ in range(20):
        p.grad = torch.randn_like(p) * (torch.arange(100) % 2)
        optimizer.step()
    assert p[:, ::2].equal(before[:, ::2])
    assert not p[:, 1::2].equal(before[:, 1::2])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        *[({"state_bits": x}, "state_bits must be") for x in (4, 64, 8.0, "8", None, True)],
        ({"lr": -1}, "lr must be 0 or more"),
        ({"lr": math.nan}, "lr must be 0 or more"),
        ({"lr": torch.ones(2)}, "one element"),
        ({"eps": -1}, "eps must be"),
        ({"weight_decay": -1}, "weight_decay must be"),
        ({"betas": (0.9, 1)}, "less than 1"),
        ({"betas": (0.9,)}, "two numbers"),
    ],
)
def test_bad_options(options, words):
    a, b = parameters([(2,), (2,)])
    with pytest.raises(ValueError, match=words):
        te.optim.AdamW([a], **options)
    optimizer = te.optim.AdamW([a])
    with pytest.raises(ValueError, match=words):
        optimizer.add_param_group({"params": [b], **options})
    assert len(optimizer.param_groups) == 1


@pytest.mark.parametrize("fault", ["sparse", "state_bits", "float8"])
def test_a_step_that_raises_changes_nothing(fault):
    a, b = parameters([(7, 45), (4, 3)])
    if fault == "float8":
        b = b.detach().to(torch.float8_e4m3fn)
    optimizer = te.optim.AdamW([{"params": a}, {"params": b}], state_bits=8)
    a.grad = torch.ones_like(a)
    optimizer.step()
    b.grad = torch.ones_like(b).to_sparse() if fault == "sparse" else torch.ones_like(b)
    if fault == "state_bits":
        optimizer.param_groups[1]["state_bits"] = 7
    before = copy.deepcopy((a, optimizer.state_dict()))
    with pytest.raises((RuntimeError, TypeError, ValueError), match=fault):
        optimizer.step()
    torch.testing.assert_close((a, optimizer.state_dict()), before, atol=0, rtol=0)


@widths
@pytest.mark.parametrize("shape", [(45, 7), (7, 20), (8, 64)], ids=str)
def test_a_parameter_whose_shape_has_changed(bits, shape):
    (p,) = parameters([(7, 45)])
    optimizer = train(te.optim.AdamW([p], state_bits=bits), range(2))
    p.data = torch.ones(shape)
    with pytest.raises(RuntimeError, match="shape"):
        train(optimizer, [2])
    assert (p == 1).all()


@widths
def test_a_default_device_changes_nothing(bits):
    expected, optimizer = (seeded_run(parameters(), bits, [0]) for _ in range(2))
    expected.step()
    with torch.device("meta"):
        assert not runs_python(adamw_steps._updated, optimizer.step)
        assert torch.empty(1).is_meta
    assert_same_run(optimizer, expected)


@widths
def test_a_step_inside_a_function_with_fallback(bits):
    torch.manual_seed(5)
    optimizer = te.optim.AdamW(parameters(), 0.01, state_bits=bits)
    te.fuse(train, fallback=True)(optimizer, range(3))
    assert_same_run(optimizer, seeded_run(parameters(), bits))


@widths
@halves
def test_a_warm_step_is_one_generated_pass_with_no_python(bits, dtype):
    with jit.using(jit.Mode.ALWAYS):
        optimizer = seeded_run(parameters([(6, 576)], dtype), bits)
        plan = plan_of(optimizer.step)
    assert plan.count("loop\n") == 1
    assert "phase" not in plan or not GENERATES
    assert not runs_python(adamw_steps._updated, optimizer.step)


@pytest.mark.parametrize("layout", ["contiguous", "transposed"])
def test_memory_with_8_bits(layout):
    p = torch.zeros(1501, 1003)
    p = p if layout == "contiguous" else p.t()
    p.grad = torch.ones_like(p)
    optimizer = te.optim.AdamW([p], state_bits=8)
    assert peak_bytes(optimizer.step) < (2.1 if layout == "contiguous" else 3.2) * p.numel()
    assert sum(x.nbytes for x in optimizer.state[p].values()) < 2.1 * p.numel()
