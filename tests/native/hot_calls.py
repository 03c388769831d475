"""The calls whose kernels must be fast, at the widths of language models. They need a GPU."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch.utils._pytree import tree_leaves

import torch_elemwise as te
from benchmarks import chains, flow_cases, row_cases
from benchmarks.case import short_name
from benchmarks.cuda_training_cases import logits_and_columns, of_block, of_chunk
from torch_elemwise._training.cross_entropy_formulas import losses_of_chunk, to_gradient_of_block

WIDTH, HEAD, CLASSES = 4096, 128, 128_000
cross_entropy = row_cases.FUNCTIONS["cross entropy"][0]


class Call(NamedTuple):
    function: Callable
    make: Callable  # the operands, from a number of rows
    is_backward: bool = False
    count: int = 1  # of the sets of operands, which are alike

    def prepare(self, rows):
        """Gives the call, which returns a list of tensors, and the tensors that it must read."""
        operands = [x.cuda() for x in self.make(rows)]
        if not self.is_backward:
            return lambda: tree_leaves(self.function(*operands)), operands
        leaves = [x.requires_grad_() for x in operands if x.is_floating_point()]
        results = tree_leaves(self.function(*operands))
        seeds = [torch.ones_like(x) for x in results]
        return partial(torch.autograd.grad, results, leaves, seeds), operands + seeds


class Step(NamedTuple):
    """A step of the optimizer on small tensors. Large ones take the same kernel."""

    bits: int
    dtype: torch.dtype
    count: int = 240

    def prepare(self, rows):
        shapes = [(rows // 64, 256), (256, rows // 64)] * (self.count // 2)
        parameters = [torch.randn(shape).to("cuda", self.dtype) for shape in shapes]
        for p in parameters:
            p.grad = torch.randn(p.shape).to(p)
        optimizer = te.optim.AdamW(parameters, state_bits=self.bits)
        optimizer.step()  # which makes the state
        written = parameters + [x for x in tree_leaves(list(optimizer.state.values())) if x.is_cuda]
        return lambda: optimizer.step() or written, written + [p.grad for p in parameters]


def halves(*shape):
    return torch.randn(shape).bfloat16()


def matrices(count, weights=0):
    return lambda rows: [halves(rows, WIDTH)] * count + [halves(WIDTH)] * weights


def with_transposed(rows):
    return [halves(rows, WIDTH), halves(WIDTH, rows).t()]


def byte_matrices(rows):
    return [torch.randint(-128, 128, (rows, WIDTH), dtype=torch.int8)] * 2


def with_channels(rows):
    return [*byte_matrices(rows), torch.rand(WIDTH) + 0.5, torch.zeros(WIDTH, dtype=torch.int8)]


def queries(rows):
    return [halves(rows, WIDTH // HEAD, HEAD), *[halves(rows, 1, HEAD)] * 2]


def heads(rows):
    return [halves(rows, WIDTH // HEAD, HEAD), halves(HEAD)]


def logits(rows):
    return [halves(rows // 8, CLASSES), torch.randint(CLASSES, (rows // 8,))]


def tokens_and_table(rows):
    return [torch.randperm(rows), halves(rows, WIDTH)]


def fused(function, make):
    return Call(te.fuse(function), make)


def to_format(format, block=None):
    return Call(lambda x: te.quantize_blocks(x, format, block), matrices(1))


def from_format(format):
    return Call(
        lambda data, scale: te.dequantize_blocks(data, scale, format, dtype=torch.bfloat16),
        lambda rows: te.quantize_blocks(halves(rows, WIDTH), format),
    )


def adamw(p, grad, mean, square):
    return flow_cases.adamw(p, grad, mean, square, 3, 1e-3), mean, square


CALLS = {
    "add": Call(te.add, matrices(2)),
    "add a row": Call(te.add, matrices(1, 1)),
    "add transposed": Call(te.add, with_transposed),
    "tril": Call(te.tril, lambda rows: [halves(WIDTH // rows, rows, rows)]),
    "silu": Call(te.silu, matrices(1)),
    "qadd": Call(lambda x, y: te.qadd(x, 0.1, 3, y, 0.2, -1, 0.3, 2), byte_matrices),
    "qadd per channel": Call(
        lambda x, y, s, z: te.qadd(x, s, z, y, 0.2, -1, 0.3, 2, axis=1), with_channels
    ),
    "SwiGLU": fused(chains.swiglu, matrices(2)),
    "RoPE": fused(flow_cases.rope, queries),
    "AdamW": fused(adamw, lambda rows: [torch.rand(rows, WIDTH)] * 4),
    "RMSNorm": fused(row_cases.rms_norm, matrices(1, 1)),
    "RMSNorm of heads": fused(row_cases.rms_norm, heads),
    "add and RMSNorm": fused(row_cases.add_rms_norm, matrices(2, 1)),
    "LayerNorm": fused(row_cases.layer_norm, matrices(1, 2)),
    "softmax": fused(lambda x: x.softmax(-1), matrices(1)),
    "cross entropy": fused(cross_entropy, logits),
    "sum": fused(lambda x: x.sum(), matrices(1)),
    "sum of columns": fused(lambda x: x.sum(0), matrices(1)),
    "flip": fused(lambda x: x.flip(1) * 2, matrices(1)),
    "cumsum": fused(lambda x: x.cumsum(1), matrices(1)),
    "cumsum down columns": fused(lambda x: x.cumsum(0), matrices(1)),
    "cumsum of one row": fused(lambda x: x.flatten().cumsum(0), matrices(1)),
    "embedding": fused(F.embedding, tokens_and_table),
    "to fp8 per token": to_format("fp8_e4m3", -1),
    "to fp8 per tensor": to_format("fp8_e4m3", (-1, -1)),
    "to MXFP8": to_format("mxfp8"),
    "from MXFP8": from_format("mxfp8"),
    "to NVFP4": to_format("nvfp4"),
    "from NVFP4": from_format("nvfp4"),
}
CALLS |= {
    f"{name} backward": CALLS[name]._replace(is_backward=True)
    for name in (
        "RMSNorm",
        "RMSNorm of heads",
        "add and RMSNorm",
        "LayerNorm",
        "cross entropy",
        "cumsum",
        "embedding",
    )
}
TRAINING = {
    f"AdamW with {bits} bits, {short_name(dtype)}": Step(bits, dtype)
    for bits in (32, 16, 8)
    for dtype in (torch.float32, torch.bfloat16)
}
TRAINING["loss of a chunk"] = Call(
    partial(of_chunk, losses_of_chunk), lambda rows: logits_and_columns(rows // 32, 49_152)
)
TRAINING["loss of a block"] = Call(
    partial(of_block, to_gradient_of_block), lambda rows: logits_and_columns(rows // 2, WIDTH)
)
CALLS |= TRAINING
