"""Prints, as JSON, the CUDA sources of each named case. It needs a GPU.

A name is that of a call in hot_calls.py or a program in fused_cases.py, a slash, and a size.
"""

import json
import sys

import torch_elemwise as te
from tests.native import hot_calls
from tests.support import fused_cases, on_device

ROWS = 64


def prepare(name):
    if name in hot_calls.CALLS:
        return hot_calls.CALLS[name].prepare(ROWS)[0]
    case = fused_cases.CASES[name]
    inputs = case.inputs(next(iter(case.layouts.values())), seed=0)
    return lambda: te.fuse(case.function)(*map(on_device.Mirror("cuda"), inputs))


def sources_of(name, size):
    with on_device.as_if_of(0 if size == "small" else on_device.SIZES[size]):
        call = prepare(name)
        with on_device.generated_sources() as sources:
            call()
    return sorted(sources)


if __name__ == "__main__":
    print(json.dumps({name: sources_of(*name.split("/")) for name in sys.argv[1:]}))
