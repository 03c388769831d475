"""The rows of `call_each` are shared among threads, and become machine code."""

import threading

import torch

import torch_elemwise as te
from tests.support.batches import assert_same_tensors, blend, blends, runs_of, seeded
from tests.support.machine_code import needs_generator
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.plans import plan_of


@te.fuse
def normalize(x, y):
    x.copy_((x + y) / (x * y).sum(-1, keepdim=True))


def test_bits_do_not_depend_on_threads(set_threads):
    def rows():
        counts = [2, 40, 3, 1000] + [20] * 30
        return [(torch.randn(n, 300), torch.randn(n, 300)) for n in counts]

    set_threads(1)
    wanted = seeded(rows)
    for row in wanted:
        normalize(*row)
    for threads in (2, 3):
        set_threads(threads)
        found = seeded(rows)
        assert f"jobs are shared among {threads} threads" in plan_of(normalize._call_each, found)
        assert_same_tensors(found, wanted)


def test_a_large_row_is_divided_as_usual(set_threads):
    set_threads(2)
    rows = blends(1, 300_000) + blends(20, 4000)
    blend._call_each(rows)
    assert "20 jobs are shared among 2 threads" in plan_of(blend._call_each, rows)


@needs_generator
def test_many_small_rows_get_machine_code():
    @te.fuse
    def wave(x, rate):
        x.copy_((x * rate).abs() - x.floor() * 0.25 + 1)

    with jit.using(jit.Mode.WHEN_HOT):
        tensors = [torch.randn(500) for _ in range(200)]
        for step in range(1, 20):
            wave._call_each([(x, 1 / step) for x in tensors])
        assert "generated" in plan_of(wave._call_each, [(x, 0.03) for x in tensors])


@needs_generator
def test_rows_with_one_program_share_machine_code_only_where_it_fits():
    def rows():
        found = []
        for i in range(120):
            width, weight = 16 + i % 20, 0.25 + i // 50
            x, y = torch.randn(3, width + i % 2)[:, :width], torch.randn(3, 2 * width)
            found.append((x, y[:, ::2] if i % 3 else y[:, :width], weight))
        return found

    with jit.using(jit.Mode.NEVER):
        wanted = seeded(rows)
        for row in wanted:
            blend(*row)
    found = seeded(rows)
    with jit.using(jit.Mode.ALWAYS):
        assert runs_of(blend._call_each, found) == [120]
    assert_same_tensors(found, wanted)


def test_python_threads_may_call_at_once():
    wanted, found = (
        seeded(lambda: blends(50, 2000)),
        [seeded(lambda: blends(50, 2000)) for _ in "abc"],
    )

    def work(rows):
        for _ in range(20):
            blend._call_each(rows)

    work(wanted)
    threads = [threading.Thread(target=work, args=(rows,)) for rows in found]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for rows in found:
        assert_same_tensors(rows, wanted)
