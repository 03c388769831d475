"""Measures the hot calls on the simulated GPU, which needs no real one.

    python -m tests.native.budgets [NAME...]

prints their current figures as lines for the table in test_cuda_budgets.py.
"""

import contextlib
import ctypes
import json
import sys
from typing import NamedTuple

from tests.native import interpreted
from tests.native.hot_calls import CALLS
from tests.support import on_device
from tests.support.as_a_user import python
from tests.support.checks import IS_INTERPRETED

# The layouts are those that an H100 would get, and there are rows enough to fill one.
MULTIPROCESSORS, ROWS = 132, 1024


class Figures(NamedTuple):
    launches: int  # PyTorch's included
    blocks: int  # the fewest of a launch that moves a tenth of the bytes or more
    registers: int  # the most of a kernel, for sm_90
    scratch: int  # the KiB that the call allocates beside its results
    # The rest are for each element of the largest tensor in each set of operands.
    instructions: float  # of PTX
    read: float  # bytes of global memory, even if a cache would have them
    written: float
    least: float  # the bytes of the operands and results, to compare with the last two


class Counts(ctypes.Structure):
    _fields_ = [
        (name, ctypes.c_uint64)
        for name in ("blocks", "instructions", "bytes_read", "bytes_written")
    ]


@contextlib.contextmanager
def watched_launches():
    """Gives a list, which gets the counts of each kernel that the stand-in runs meanwhile."""
    launches, stand_in = [], ctypes.CDLL(None)
    watcher = ctypes.CFUNCTYPE(None, ctypes.POINTER(Counts))(
        lambda counts: launches.append(Counts.from_buffer_copy(counts[0]))
    )
    stand_in.stand_in_watch(watcher)
    try:
        yield launches
    finally:
        stand_in.stand_in_watch(None)


def bytes_of(tensors):
    return {x.data_ptr(): x.nbytes for x in tensors}


def measure(call):
    """Gives a call's figures, in a process that has the stand-in."""
    from sitecustomize import runs, stand_in

    stand_in.stand_in_set_multiprocessors(MULTIPROCESSORS)
    stand_in.stand_in_allocated_bytes.restype = ctypes.c_uint64
    run, operands = call.prepare(ROWS)
    runs.clear()
    before = stand_in.stand_in_allocated_bytes()
    with watched_launches() as launches, on_device.generated_sources() as sources:
        results = run()
    allocated = stand_in.stand_in_allocated_bytes() - before

    given, made = bytes_of(operands), bytes_of(results)
    read, written = sum(x.bytes_read for x in launches), sum(x.bytes_written for x in launches)
    heavy = [x for x in launches if 10 * (x.bytes_read + x.bytes_written) >= read + written]
    elements = call.count * max(x.numel() for x in [*operands, *results])
    return Figures(
        launches=len(launches) + runs.total(),
        blocks=min(x.blocks for x in heavy),
        registers=max(interpreted.usage_of(source).registers for source in sources),
        scratch=(allocated - sum(made[at] for at in made.keys() - given.keys())) // 1024,
        instructions=round(sum(x.instructions for x in launches) / elements, 1),
        read=round(read / elements, 2),
        written=round(written / elements, 2),
        least=round((sum(given.values()) + sum(made.values())) / elements, 2),
    )


def figures_of(names):
    """Measures the named calls in a process of their own."""
    output = python("-m", "tests.native.budgets", *names, **interpreted.environment()).stdout
    return {name: Figures(*row) for name, row in json.loads(output).items()}


if __name__ == "__main__":
    names = sys.argv[1:] or list(CALLS)
    if IS_INTERPRETED:
        print(json.dumps({name: measure(CALLS[name]) for name in names}))
    else:
        for name, figures in figures_of(names).items():
            print(f'    "{name}": {tuple(figures)},')
