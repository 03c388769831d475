"""Prints, as JSON, the CUDA source of each named case of fused_cases.py. It needs a GPU."""

import contextlib
import json
import sys

import torch

import torch_elemwise as te
from tests.support import fused_cases, on_device


def source_of(name):
    case = fused_cases.CASES[name.removesuffix("-wide")]
    inputs = case.inputs(next(iter(case.layouts.values())), seed=0)
    width = on_device.wide_indices() if name.endswith("-wide") else contextlib.nullcontext()
    with width, on_device.generated_sources() as sources:
        te.fuse(case.function)(*map(on_device.Mirror(torch.device("cuda")), inputs))
    (source,) = sources
    return source


if __name__ == "__main__":
    print(json.dumps({name: source_of(name) for name in sys.argv[1:]}))
