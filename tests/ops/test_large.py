"""Tensors past 2^32 elements, and the memory that a call takes."""

from pathlib import Path

import pytest
import torch

import torch_elemwise as te
from tests.support.as_a_user import python

SIDE = 65537


def test_elementwise_past_2_to_the_32():
    x = torch.empty(2**32 + 67, dtype=torch.uint8)
    te.cast(torch.ones(1, dtype=torch.uint8).expand_as(x), torch.uint8, out=x)
    marks = torch.tensor([0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, 2**32 + 66])
    x[marks] = 10
    te.add(x, 1, out=x)
    assert x[marks].tolist() == [11] * 6
    assert x.min() == 2
    assert te.mul(x[2**31 :][:3], 2).tolist() == [22, 4, 4]
    assert te.mul(x[:: 2**31], 2).tolist() == [22, 22, 22]


def test_triangle_past_2_to_the_32():
    upper = te.triu(torch.ones(SIDE, dtype=torch.bool).expand(SIDE, SIDE))
    for row in (0, 1, 32767, 32768, 65535, 65536):
        assert torch.equal(upper[row], torch.arange(SIDE) >= row)
    te.tril(upper, out=upper)
    assert upper.diagonal().all()
    assert upper[-70:].sum() == upper[:70].sum() == 70


PEAK_MEMORY = """
import resource, torch, torch_elemwise as te
def peak(): return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
def calls(n):
    x, out = torch.ones(n, n, dtype=torch.int8), torch.ones(n, n)
    before = peak()
    te.add(x.t(), torch.ones(n, 1), out=out)
    te.mul(out, torch.ones(1), out=out)
    te.add(out[:, : n // 2], 1, out=out[:, n // 2 :])
    te.where(torch.tensor([True]), x, 0.5, out=out.t())
    te.tril(out.t(), out=out.t())
    return peak() - before
calls(300)
print(calls(8192))
"""


def test_nothing_is_allocated_that_grows_with_the_input():
    grown_kib = python("-c", PEAK_MEMORY).stdout
    assert int(grown_kib) < 8 * 1024  # the smallest operand has 64 MiB


FLAGS_OF_A_RESULT = r"""
import re, torch, torch_elemwise as te
result = te.neg(torch.ones(1).expand(2**22))
middle = result[2**21].data_ptr()
mappings = re.findall(r"(?sm)^(\w+)-(\w+) .*?VmFlags:(.*?)$", open("/proc/self/smaps").read())
print(*[flags for start, end, flags in mappings if int(start, 16) <= middle < int(end, 16)])
"""
HUGE_PAGE_MODES = Path("/sys/kernel/mm/transparent_hugepage/enabled")


@pytest.mark.skipif(not HUGE_PAGE_MODES.exists(), reason="needs transparent huge pages")
@pytest.mark.parametrize("setting", ["", "0"])
def test_a_request_for_huge_pages_ends_with_the_call_and_can_be_turned_off(setting):
    flags = python("-c", FLAGS_OF_A_RESULT, ELEMWISE_HUGE_PAGES=setting).stdout.split()
    # Linux shows a standing request as hg, and one that was withdrawn as nh.
    was_made = setting != "0" and "[madvise]" in HUGE_PAGE_MODES.read_text()
    assert {"wr", "hg", "nh"} & set(flags) == ({"wr", "nh"} if was_made else {"wr"})
