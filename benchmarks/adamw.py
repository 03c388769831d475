"""Times a step of `te.optim.AdamW` against PyTorch's fused one, and torchao's with 8 bits.

`python -m benchmarks.adamw --help` lists the options.
"""

from __future__ import annotations

import argparse
import re
import statistics
from collections.abc import Callable
from functools import partial

import torch

import torch_elemwise as te
from benchmarks.case import short_name
from benchmarks.measure import interleave, peak_bytes
from benchmarks.process import silence

Shapes = list[tuple[int, ...]]
Maker = Callable[[list[torch.Tensor]], torch.optim.Optimizer]


def _llama(width: int, keys: int, hidden: int, layers: int) -> Shapes:
    attention = [(width, width), (keys, width), (keys, width), (width, width)]
    mlp = [(hidden, width), (hidden, width), (width, hidden)]
    return [*attention, *mlp, (width,), (width,)] * layers


def _lora(width: int, keys: int, rank: int, layers: int) -> Shapes:
    """Gives the two factors for each of the four matrices of attention."""
    outputs = (width, keys, keys, width)
    return [shape for size in outputs for shape in ((rank, width), (size, rank))] * layers


SETS: dict[str, Shapes] = {
    "weights": _llama(576, 192, 1536, 8),
    "odd weights": [*_llama(1003, 251, 2777, 2), (5003, 1003)],
    "lora": _lora(576, 192, 8, 30),
    "lora, rank 16 of 2,048": _lora(2048, 512, 16, 16),
    "tiny": [(37, 11), (37,), (5, 37), (5,)],
}


def _torchao(parameters: list[torch.Tensor]) -> torch.optim.Optimizer:
    from torchao.optim import AdamW8bit

    return AdamW8bit(parameters, bf16_stochastic_round=parameters[0].dtype == torch.bfloat16)


def _stepped(make: Maker, shapes: Shapes, dtype: torch.dtype) -> torch.optim.Optimizer:
    parameters = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    for p in parameters:
        p.grad = torch.randn_like(p)
    optimizer = make(parameters)
    optimizer.step()
    return optimizer


def report(name: str, dtype: torch.dtype, options: argparse.Namespace) -> None:
    makers: dict[str, Maker] = {"fused": partial(torch.optim.AdamW, fused=True)}
    makers |= {f"{bits} bits": partial(te.optim.AdamW, state_bits=bits) for bits in (32, 16, 8)}
    makers |= {"torchao": _torchao} if options.torchao else {}
    optimizers = {key: _stepped(make, SETS[name], dtype) for key, make in makers.items()}
    narrow = optimizers["8 bits"]
    count = sum(p.numel() for p in narrow.state)
    stored = sum(x.nbytes for state in narrow.state.values() for x in state.values())
    print(
        f"{name}, {short_name(dtype)}: {count:,} elements in {len(narrow.state)} tensors. With 8",
        f"bits, {stored / count:.3f} bytes each and {peak_bytes(narrow.step):,} for a step",
    )
    pairs = [(x, "fused") for x in ("32 bits", "16 bits", "8 bits")] + [("8 bits", "32 bits")]
    pairs += [("8 bits", "torchao")] if options.torchao else []
    for threads in options.threads:
        torch.set_num_threads(threads)
        times, _ = interleave({key: x.step for key, x in optimizers.items()}, options.rounds)
        notes = [f"fused takes {statistics.median(times['fused']) * 1e3:.3g} ms"]
        for ours, peer in pairs:
            ratio = statistics.median(t / o for t, o in zip(times[peer], times[ours], strict=True))
            notes.append(f"{ours} {ratio:.2f}x of {peer}")
        print(f"  threads {threads}: {'; '.join(notes)}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="of 'set, dtype'")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--torchao", action="store_true", help="it compiles for each shape")
    options = parser.parse_args()
    silence()
    for name in SETS:
        for dtype in (torch.float32, torch.bfloat16):
            if re.search(options.pattern, f"{name}, {short_name(dtype)}"):
                report(name, dtype, options)


if __name__ == "__main__":
    main()
