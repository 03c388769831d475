"""`call_each` does what a loop of calls does, and runs the passes of independent rows together."""

import gc
import random
import weakref

import pytest
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import torch_elemwise as te
from tests.support.batches import (
    blend,
    blends,
    checked_runs,
    runs_of,
    seeded,
    tensors_in,
)
from tests.support.checks import NO_GPU
from tests.support.profiles import row_of
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.extension import _C


def test_independent_rows_run_together():
    assert checked_runs(blend, blends) == [6]
    assert runs_of(blend._call_each, []) == []


def test_rows_may_differ_in_everything():
    def rows():
        weights = [0.25, 0.25, -3.0, 2, 0.0, -0.0, 0.25]
        shapes = [(5,), (3, 7), (), (0, 2), (1,), (2, 3, 4)]
        dtypes = [torch.float32, torch.bfloat16]
        pairs = [torch.randn(2, *x, dtype=y) for x in shapes for y in dtypes]
        pairs = [(x.clone(), y.clone()) for x, y in pairs]
        pairs += [(torch.randn(7, 3).T, torch.randn(7)), (torch.randn(20)[::2], torch.randn(10))]
        return [(*pair, weights[i % 7]) for i, pair in enumerate(pairs)]

    assert checked_runs(blend, rows) == [12]


def test_more_rows_than_a_queue_holds():
    assert checked_runs(blend, lambda: blends(600)) == [512, 88]


def test_each_row_has_its_own_positions():
    @te.fuse
    def add_positions(x, start):
        x.add_(torch.arange(start, start + len(x), device=x.device) * 3)

    starts = [0, 2, 1001, 2**31 - 10, 2**40, 5]
    for mode in (jit.Mode.NEVER, jit.Mode.ALWAYS):
        rows = [(torch.zeros(64, dtype=torch.int64), start) for start in starts]
        with jit.using(mode):
            add_positions._call_each(rows)
            assert runs_of(add_positions._call_each, rows) == [6]
        for x, start in rows:
            assert torch.equal(x, torch.arange(start, start + 64) * 6)


def test_rows_choose_their_replays_by_numbers_sizes_and_items():
    @te.fuse
    def choose(pair, options, power):
        x, y = pair
        if power > 2.5 or len(x) > 9:
            x.add_(y * (1 / power))
        else:
            x.sub_(y * options[0])

    def rows():
        cases = [(4, 2.0, 1.0), (4, 2.0, 3.0), (4, 5.0, 1.0), (12, 2.0, 1.0), (4, 2.0, 1.0)] * 2
        return [((torch.randn(n), torch.randn(n)), (a,), power) for n, a, power in cases]

    assert checked_runs(choose, rows) == [10]


def test_a_captured_number_is_read_at_each_call():
    @te.fuse
    def shift(x):
        x.add_(amount)

    rows = [(torch.zeros(3),) for _ in range(3)]
    for amount in (1.0, 1.0, 10.0, 1.0):  # noqa: B007
        shift._call_each(rows)
    assert [x.tolist() for (x,) in rows] == [[13.0] * 3] * 3


def test_an_ordinary_call_may_change_what_later_rows_read():
    settings = {"amount": 1.0}

    @te.fuse
    def shift(x, is_last):
        if is_last:
            settings["amount"] = 5.0
        x.add_(settings["amount"])

    shift(torch.zeros(3), False)
    rows = [(torch.zeros(3), i == 2) for i in range(5)]
    shift._call_each(rows)
    assert [x[0].item() for x, _ in rows] == [1, 1, 5, 5, 5]


SHARING = {
    "written twice": (lambda a, b, c: [(a, b), (a, c)], [1, 1]),
    "read after a write": (lambda a, b, c: [(a, b), (c, a)], [1, 1]),
    "written after a read": (lambda a, b, c: [(a, b), (b, c)], [1, 1]),
    "only read": (lambda a, b, c: [(a, c), (b, c)], [2]),
    "read twice and then written": (lambda a, b, c: [(a, c), (b, c), (c, c + 1)], [2, 1]),
    "side by side": (lambda a, b, c: [(a[:9], b[:9]), (a[9:18], b[4:13])], [2]),
    "by one element": (lambda a, b, c: [(a[:9], b[:9]), (a[8:17], c[:9])], [1, 1]),
    "in two storages": (lambda a, b, c: [(a, b), (torch.from_dlpack(a), c)], [1, 1]),
    "by value": (lambda a, b, c: [(a, b), (c, a[3])], [1, 1]),
    "within a row": (lambda a, b, c: [(a, b), (c, c), (b, a)], [1, 1, 1]),
}


@pytest.mark.parametrize("case", SHARING)
def test_rows_that_share_memory_run_in_turn(case):
    pairs, runs = SHARING[case]

    def rows():
        return [(*pair, 0.25) for pair in pairs(*[torch.randn(20) for _ in range(3)])]

    assert checked_runs(blend, rows) == runs


def test_any_parts_of_one_tensor(set_threads):
    set_threads(2)

    def rows():
        memory, draw, found = torch.randn(64, 2, 3000), random.Random(0), []
        for _ in range(300):
            count = draw.randrange(2, 5)
            first, second = (draw.randrange(60) for _ in range(2))
            side = draw.randrange(2)
            x, y = memory[first : first + count, side], memory[second : second + count, 1 - side]
            found.append((x, y, 0.25))
        return found

    assert max(checked_runs(blend, rows)) > 3


def test_a_lazy_clone_is_followed_to_its_own_memory():
    def rows():
        original = torch.randn(20)
        clone = original._lazy_clone()
        pairs = [(clone, torch.randn(20)), (torch.randn(20), clone), (torch.randn(20), original)]
        return [(*pair, 0.25) for pair in pairs]

    assert checked_runs(blend, rows) == [1, 2]


@te.fuse
def roll_and_scale(x, scale):
    x.copy_(x.roll(1, 0) * scale)
    scale.copy_(x.amax(-1, keepdim=True))


@torch.no_grad()
def test_dependent_passes_run_level_by_level():
    def rows():
        return [(torch.randn(3 + i, 32), torch.randn(3 + i, 1)) for i in range(5)]

    runs = checked_runs(roll_and_scale, rows)
    assert len(runs) > 1
    assert all(count % 5 == 0 for count in runs)


@torch.no_grad()
def test_large_temporaries_are_not_held():
    rows = [(torch.randn(1024, 512), torch.randn(1024, 1)) for _ in range(2)]
    roll_and_scale._call_each(rows)
    assert set(runs_of(roll_and_scale._call_each, rows)) == {1}


ORDINARY = {
    "a result": lambda x, y: x.add_(y) * 2,
    "a scan": lambda x, y: x.copy_(y.cumsum(0)),
    "no replay": lambda x, y: x.add_(y * random.choice([2])),
}


@pytest.mark.parametrize("case", ORDINARY)
@pytest.mark.parametrize("fallback", [False, True])
def test_other_functions_are_called_in_turn(case, fallback):
    function = te.fuse(ORDINARY[case], fallback=fallback)
    runs = checked_runs(function, lambda: [row[:2] for row in blends(3)])
    assert set(runs) <= {1}


def _integers(*values):
    return torch.tensor(values, dtype=torch.int32)


def _inference_tensor():
    with torch.inference_mode():
        return torch.ones(4)


@te.fuse
def divide(x, y, divisor):
    x.add_(y, alpha=8 // divisor).floor_divide_(y)


@te.fuse
def lerp(x, y, weight):
    x.add_(y - x, alpha=1 / weight)


FAULTS = {
    "shapes": (lambda: (torch.ones(4), torch.ones(5), 0.5), "shape|size"),
    "overlap": (lambda: ((x := torch.ones(5))[1:], x[:4], 0.5), "shares memory"),
    "expanded": (lambda: (torch.ones(1).expand(4), torch.ones(4), 0.5), "single memory location"),
    "inference": (lambda: (_inference_tensor(), torch.ones(4), 0.5), "[iI]nference"),
    "leaf": (lambda: (torch.ones(4, requires_grad=True), torch.ones(4), 0.5), "leaf"),
    "arithmetic": (lambda: (torch.ones(4), torch.ones(4), 0.0), "division by zero"),
    "number": (lambda: (torch.ones(4), torch.ones(4), 1e-300), "overflow"),
    "arguments": (lambda: (torch.ones(4),), "missing"),
}


@pytest.mark.parametrize("case", FAULTS)
def test_a_row_that_raises_ends_the_calls(case):
    make_row, message = FAULTS[case]
    for _ in range(2):
        rows = [(torch.zeros(4), torch.ones(4), 4.0) for _ in range(4)]
        with pytest.raises((RuntimeError, ZeroDivisionError, TypeError), match=message):
            lerp._call_each([*rows[:2], bad := make_row(), *rows[2:]])
        assert [x[0].item() for x, *_ in rows] == [0.25, 0.25, 0, 0]
        assert bad[0].eq(1).all()


def test_a_step_that_fails_ends_the_calls():
    for _ in range(2):
        rows = [(_integers(8, 8), _integers(2, y), 4) for y in (2, 0, 2)]
        with pytest.raises(RuntimeError, match="ZeroDivisionError"):
            divide._call_each(rows)
        assert [x.tolist() for x, *_ in rows] == [[6, 6], [8, 8], [8, 8]]


def test_a_recorded_write_has_its_gradient():
    for _ in range(2):
        leaves = [torch.ones(4, requires_grad=True) for _ in range(2)]
        rows = [(torch.zeros(4), y, 4.0) for y in (leaves[0], torch.ones(4), leaves[1])]
        lerp._call_each(rows)
        sum(x.sum() for x, *_ in rows).backward()
        assert [x.grad.tolist() for x in leaves] == [[0.25] * 4] * 2


class Subclass(torch.Tensor):
    pass


def test_a_subclass_takes_its_turn():
    def rows():
        found = blends(5)
        found[2] = (found[2][0].as_subclass(Subclass), found[2][1], 0.25)
        return found

    runs = checked_runs(blend, rows)
    assert (runs[0], runs[-1]) == (2, 2)


class Functions(TorchFunctionMode):
    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


class Ops(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.count += 1
        return function(*args, **kwargs or {})


@pytest.mark.parametrize("kind", [Functions, Ops])
def test_a_mode_sees_each_call(kind):
    blend._call_each(blends())
    counts = []
    for call in (blend._call_each, blend._call_each, lambda rows: [blend(*row) for row in rows]):
        rows = blends()
        with kind() as mode:
            call(rows)
        counts.append(mode.count)
    assert counts[1] == counts[2] >= 6


def test_disabled_rows_run_in_pytorch():
    blend._call_each(blends())
    with te.disabled():
        assert checked_runs(blend, blends) == []


def test_rows_under_hooks_are_ordinary_calls():
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x, lambda x: x):
        assert checked_runs(blend, blends) == [1] * 6


def test_rows_join_an_outer_function():
    @te.fuse
    def both(x, y):
        blend._call_each([(x, y, 0.5), (y, x, 0.5)])

    x, y = torch.ones(4), torch.full((4,), 2.0)
    assert runs_of(both, x, y) == [1]
    assert (x[0], y[0]) == (1, 1.25)


def test_a_profile_counts_each_row():
    rows = blends()
    blend._call_each(rows)
    with te.profile() as report:
        assert runs_of(blend._call_each, rows) == [6]
    row = row_of(report, "blend")
    assert (row.calls, row.runs, row.passes) == (6, 6, 6)
    assert row.bytes == sum(3 * x.nbytes for x, *_ in rows)
    assert row.seconds_in_passes > 0


def test_nothing_is_kept():
    def make():
        def halve(x, y):
            x.copy_(y * holder.factor)

        holder = type("Holder", (), {"factor": 0.5})()
        holder.function = te.fuse(halve)
        return holder.function

    function, rows = make(), [row[:2] for row in blends()]
    function._call_each(rows)
    assert runs_of(function._call_each, rows) == [6]
    references = [weakref.ref(x) for x in (function, *tensors_in(rows))]
    del function, rows
    gc.collect()
    assert not any(x() is not None for x in references)


@pytest.mark.parametrize("is_in_place", [False, True])
def test_the_independent_passes_of_one_call_run_together(is_in_place, set_threads):
    def step(xs, ys):
        if not is_in_place:
            return torch._foreach_add(torch._foreach_mul(xs, 0.5), ys)
        torch._foreach_mul_(xs, 0.5)
        torch._foreach_add_(xs, ys)
        return xs

    def lists():
        return [[torch.randn(3000 + i) for i in range(20)] for _ in range(2)]

    set_threads(2)
    fused = te.fuse(step)
    for found, wanted in zip(fused(*seeded(lists)), step(*seeded(lists)), strict=True):
        assert torch.equal(found, wanted)
    assert runs_of(fused, *lists()) == [20]


@pytest.mark.cuda
@pytest.mark.skipif(bool(NO_GPU), reason=NO_GPU)
@torch.no_grad()
def test_rows_run_on_their_devices_and_the_current_stream():
    devices = ["cuda:0", "cpu", f"cuda:{torch.cuda.device_count() - 1}"] * 3
    wanted = [(torch.randn(4, 32), torch.randn(4, 1)) for _ in devices]
    warm, rows = (
        [
            tuple(x.to(device, copy=True) for x in row)
            for row, device in zip(wanted, devices, strict=True)
        ]
        for _ in range(2)
    )
    roll_and_scale._call_each(warm)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        torch.cuda._sleep(200_000_000)  # a kernel on another stream would miss the change
        rows[0][0].neg_()
        runs = runs_of(roll_and_scale._call_each, rows)
    stream.synchronize()
    assert all(count % 3 == 0 for count in runs)
    wanted[0][0].neg_()
    for row in wanted:
        roll_and_scale(*row)
    for found, expected in zip(tensors_in(rows), tensors_in(wanted), strict=True):
        assert torch.equal(found.cpu(), expected)


def test_counters_go_up_by_one():
    same = torch.zeros(())
    counters = [same, torch.tensor([2.0]), torch.tensor(7), torch.tensor(0.5).double(), same]
    counters += [torch.arange(3.0)[2].as_subclass(Subclass), torch.arange(5.0)[4]]
    assert _C.increment(counters) == [1, 3, 8, 1.5, 2, 3, 5]
    assert [x.item() for x in counters] == [2, 3, 8, 1.5, 2, 3, 5]
    assert [x._version for x in counters[:4]] == [2, 1, 1, 1]
    with pytest.raises(RuntimeError, match="2 elements"):
        _C.increment([torch.zeros(2)])
