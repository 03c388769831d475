"""What a server or a training job needs: threads, forks, and no leaks."""

import json
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.utils.data import DataLoader

import torch_elemwise as te
from tests.support.as_a_user import python

gated = te.fuse(lambda x, y: torch.sigmoid(x) * y)


def of_every_kind(seed):
    generator = torch.Generator().manual_seed(seed)
    x = torch.randn(300, 300 + seed, generator=generator)
    row = torch.randn(300 + seed, generator=generator, requires_grad=True)
    q = te.quantize(x, 0.03)
    return [
        te.add(x.t(), te.mul(x.t().half(), seed)),
        torch.ops.elemwise.tanh.default(x),
        te.tril(x.t(), seed),
        te.qgelu(q, 0.03, seed, 0.02, 0),
        te.fuse(lambda x: x * seed + 1)(x),
        *torch.autograd.grad(gated(x, row), row, x),
    ]


def same(results, expected):
    return all(torch.equal(a, b) for a, b in zip(results, expected, strict=True))


def test_concurrent_python_threads():
    seeds = list(range(8)) * 6
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(of_every_kind, seeds))
    assert all(map(same, results, map(of_every_kind, seeds)))


def lets_another_thread_run(call, tries):
    """The interpreter is kept from switching threads, so only the call itself can let one in."""
    ticks, stop = [], threading.Event()

    def tick():
        while not stop.wait(1e-4):
            ticks.append(None)

    results = [call()]  # they are kept, since freeing a tensor releases the GIL too
    thread, interval = threading.Thread(target=tick), sys.getswitchinterval()
    sys.setswitchinterval(1000)
    thread.start()
    try:
        time.sleep(0.01)
        before = len(ticks)
        while len(ticks) == before and len(results) <= tries:
            results.append(call())
        return len(ticks) > before
    finally:
        sys.setswitchinterval(interval)
        stop.set()
        thread.join()


@pytest.mark.parametrize(
    "call",
    [
        te.sin,
        te.tril,
        torch.ops.elemwise.sin.default,
        lambda x: te.quantize(x, 0.1),
        lambda x: te.sin(x, out=x),
        lambda x: gated(x, x),
    ],
)
def test_large_calls_release_the_gil(call):
    x = torch.randn(1024, 1024)
    assert lets_another_thread_run(lambda: call(x), tries=200)


def test_small_calls_keep_the_gil():
    x = torch.randn(100, 100)
    assert not lets_another_thread_run(lambda: te.sin(x), tries=2000)


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, seed):
        x = torch.full((1100, 1000), float(seed))
        return te.gelu(x), gated(x, 2), te.tril(x), te.quantize(x, 0.5)


@pytest.mark.filterwarnings("ignore:.*fork")
def test_dataloader_workers_after_a_fork(set_threads):
    set_threads(2)
    expected = [Samples()[i] for i in range(4)]  # and the thread pool is now running
    loader = DataLoader(
        Samples(), batch_size=None, num_workers=2, multiprocessing_context="fork", timeout=120
    )
    assert list(map(same, loader, expected)) == [True] * 4


@pytest.mark.parametrize("mode", ["0", "always"])  # otherwise LLVM would be loaded midway
def test_a_million_calls_leak_nothing(mode):
    growth = json.loads(python("-m", "tests.ops.leaks", ELEMWISE_JIT=mode).stdout)
    for planted in ("a leak of tensors", "a leak of references"):
        assert growth.pop(planted)["most"] > 1
    assert sum(kind["calls"] for kind in growth.values()) >= 1_000_000
    # The least that can leak is one reference in each call.
    assert [name for name, kind in growth.items() if kind["most"] > 0.5] == []
