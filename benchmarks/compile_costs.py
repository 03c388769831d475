"""Times the making of machine code for the norms: python -m benchmarks.compile_costs"""

from __future__ import annotations

import itertools
from functools import partial

import torch

import torch_elemwise as te
from benchmarks.case import Runner, values
from benchmarks.row_cases import layer_norm, rms_norm
from torch_elemwise._runtime import jit


def compile_time(run: Runner) -> str:
    before = jit.statistics()
    for _ in range(200):  # until it is hot
        run()
    after = jit.statistics()
    milliseconds = (after.seconds - before.seconds) * 1e3
    return f"{milliseconds:.1f} ms for {after.compiled - before.compiled} kernel(s)"


def main() -> None:
    with jit.using(jit.Mode.ALWAYS):
        print(f"loading LLVM: {compile_time(partial(te.neg, values(64)))}")
    for (function, weights), dtype in itertools.product(
        [(rms_norm, 1), (layer_norm, 2)], (torch.float32, torch.bfloat16)
    ):
        shapes = [(256, 1024), *[(1024,)] * weights]
        leaves = [values(*shape, dtype=dtype).requires_grad_() for shape in shapes]
        call = partial(te.fuse(function), *leaves)
        forward, result = compile_time(call), call()
        backward = compile_time(partial(result.backward, torch.ones_like(result), True))
        print(f"{function.__name__}, {dtype}: forward {forward}, backward {backward}", flush=True)


if __name__ == "__main__":
    main()
