"""Runs calls that tests write with CPU tensors on another device, in the very same layouts."""

import contextlib
import re
from typing import NamedTuple

import torch

from tests.support.checks import assert_same_bits
from torch_elemwise._ops import dispatch
from torch_elemwise._runtime.extension import _C

# These may reach the C library, whose last bit differs from CUDA's.
USE_THE_LIBRARY = {"sin", "cos", "tan", "qsin", "qcos"}
# Counts of elements. A large call takes a kernel for its layout, and a huge one 64-bit indices.
LARGE, HUGE = 2**26, 2**40
SIZES = {"large": LARGE, "huge": HUGE}


class Mirror:
    """Copies of tensors on a device, which share memory where the originals do."""

    def __init__(self, device):
        self.device, self.storages = device, {}

    def __call__(self, value, by_value_if_0_dim=True):
        if not isinstance(value, torch.Tensor) or (by_value_if_0_dim and value.dim() == 0):
            return value
        storage = value.untyped_storage()
        raw = torch.empty(0, dtype=torch.uint8).set_(storage)
        _, copy = self.storages.setdefault(
            storage.data_ptr(), (raw, raw.to(self.device, copy=True))
        )
        view = torch.empty(0, dtype=value.dtype, device=self.device)
        return view.set_(
            copy.untyped_storage(), value.storage_offset(), value.shape, value.stride()
        )

    def copy_back(self):
        for raw, copy in self.storages.values():
            raw.copy_(copy)


@contextlib.contextmanager
def as_if_of(elements):
    """CUDA calls take the kernels that they would if they had so many elements."""
    _C.assume_cuda_elements(elements)
    try:
        yield
    finally:
        _C.assume_cuda_elements(0)


class Launch(NamedTuple):
    source: str
    jobs: int


@contextlib.contextmanager
def planned_launches():
    """Gives a list, which gets each launch of an NVRTC kernel that is made meanwhile."""
    launches = []
    _C.keep_plans(True)
    try:
        yield launches
    finally:
        for plan in _C.keep_plans(False):
            _, *parts = re.split(r"kernel from NVRTC.* threads(?:, for (\d+) jobs)?\n", plan)
            launches += map(Launch, parts[1::2], [int(jobs or 1) for jobs in parts[::2]])


@contextlib.contextmanager
def generated_sources():
    """Gives a set, which gets the source of each NVRTC kernel that is launched meanwhile."""
    sources = set()
    with planned_launches() as launches:
        yield sources
    sources.update(launch.source for launch in launches)


def mirrored(call, device):
    """Wraps the extension's `call`, which must then give the bits that the CPU gives."""

    def call_on_device(name, out, arguments):
        expected = call(name, None, arguments)
        if expected is NotImplemented:
            return expected
        mirror = Mirror(device)
        result = call(name, mirror(out, by_value_if_0_dim=False), tuple(map(mirror, arguments)))
        if name not in USE_THE_LIBRARY:
            assert_same_bits(result, expected)
        if out is None:
            return result.cpu()
        mirror.copy_back()
        return out

    return call_on_device


def mirrored_fused(call_fused, device, unchecked=USE_THE_LIBRARY):
    """The same for `call_fused`. Programs with an op in `unchecked` are run but not compared."""

    def call_on_device(inputs, program, weak):
        expected = call_fused(inputs, program, weak)
        if expected is NotImplemented:
            return expected
        results = call_fused(tuple(map(Mirror(device), inputs)), program, weak)
        if unchecked.isdisjoint(re.findall(r"(\w+)\(", program)):
            for result, wanted in zip(results, expected, strict=True):
                if "sum(" in program:  # each device adds in an order of its own
                    torch.testing.assert_close(result.cpu(), wanted, equal_nan=True)
                else:
                    assert_same_bits(result, wanted)
        return tuple(result.cpu() for result in results)

    return call_on_device


def mirror_calls(monkeypatch, device):
    monkeypatch.setattr(dispatch, "_call_directly", mirrored(_C.call, device))
    monkeypatch.setattr(dispatch, "_call_fused_directly", mirrored_fused(_C.call_fused, device))
