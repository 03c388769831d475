"""Calls leave the upper halves of the vector registers clear, or SSE code after them crawls."""

import ctypes
import subprocess
from pathlib import Path

import pytest
import torch

import torch_elemwise as te
from torch_elemwise._runtime import jit
from torch_elemwise._runtime.extension import _C

pytestmark = pytest.mark.skipif(
    "xgetbv1" not in Path("/proc/cpuinfo").read_text() or "avx" not in _C.instruction_set(),
    reason="needs a processor that reports which of its wide registers are in use",
)

# With 1, xgetbv gives the parts in use. Bits 2 and 6 are the upper halves of 16 registers.
PROBE = """
static bool is_dirty() {
  unsigned low, high;
  asm volatile("xgetbv" : "=a"(low), "=d"(high) : "c"(1));
  return low & 0x44;
}
extern "C" int count_dirty() {
  int count = 0;
  const bool own = is_dirty();  // before the pool's code runs
#pragma omp parallel num_threads(2) reduction(+ : count)
  count += is_dirty();
  return count + own;
}
extern "C" void set_all(bool dirty) {
#pragma omp parallel num_threads(2)
  if (dirty) asm volatile("vpcmpeqd %ymm0, %ymm0, %ymm0"); else asm volatile("vzeroupper");
}
"""

CALLS = {
    "chain": te.fuse(lambda x: (x * 2 + 1).tanh() * x),
    "chain that ends in bytes": te.fuse(lambda x: (x * 2).round().char()),
    "two results": te.fuse(lambda x: (x * 2 + 1, x.exp() * x)),
    "rows": te.fuse(lambda x: x * x.square().mean(-1, keepdim=True).rsqrt()),
    "whole sum": te.fuse(lambda x: (x * 2 + x).sum()),
    "views": te.fuse(lambda x: torch.cat([-x[:, 8:] * 2, x[:, :8]], -1)),
    "rare path": lambda x: te.floor_divide(x, 1e-30),
    "transposed": lambda x: te.add(x.t(), 1),
    "triangle": te.tril,
    "quantized": lambda x: te.quantize(x, 0.1),
    "blocks": lambda x: te.quantize_blocks(x, "mxfp8"),
}


@pytest.fixture(scope="module")
def probe(tmp_path_factory):
    library = tmp_path_factory.mktemp("probe") / "probe.so"
    command = ["g++", "-x", "c++", "-", "-O1", "-fopenmp", "-shared", "-fPIC", "-o", library]
    subprocess.run(command, input=PROBE, text=True, check=True)
    return ctypes.CDLL(str(library))


def test_the_probe_sees_both_threads(probe):
    probe.set_all(True)
    assert probe.count_dirty() >= 2
    probe.set_all(False)
    assert probe.count_dirty() == 0


@pytest.mark.parametrize("shape", [(3, 64), (1024, 1024)])
@pytest.mark.parametrize("mode", [jit.Mode.NEVER, jit.Mode.ALWAYS])
@pytest.mark.parametrize("name", CALLS)
def test_registers_are_left_clear(name, mode, shape, probe, set_threads):
    set_threads(2)
    x = torch.randn(shape)
    with jit.using(mode):
        CALLS[name](x)
        probe.set_all(False)
        result = CALLS[name](x)
        assert probe.count_dirty() == 0
    del result  # freeing memory may clear them


def test_they_are_left_clear_after_an_error(probe, set_threads):
    set_threads(2)
    fused, x = te.fuse(lambda x: 7 // (x * 2 * x).int()), torch.zeros(1 << 20)
    probe.set_all(False)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        fused(x)
    assert probe.count_dirty() == 0
