"""Our ops in ATen's, for te.decompose and for Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._execute.composite import call_with_views
from torch_elemwise._export.lower import Lowering
from torch_elemwise._ir.program import kinds_of, unboxed
from torch_elemwise._ir.table import REDUCTIONS
from torch_elemwise._ir.terms import Term
from torch_elemwise._ops.calls import ProgramCall, TriangleCall, read_call, with_trailing
from torch_elemwise._ops.fake import layouts_of

# These take no CPU scalars beside other tensors.
_ON_ONE_DEVICE = ("logical", "pow", "atan2", "logaddexp", "copysign")


def reduced(op: str, x: Tensor) -> Tensor:
    return x[..., :1] & 15 | x[..., 1:] << 4 if op == "pack" else getattr(torch, op)(x, -1, True)


class ATen(Lowering):
    # Autograd would not follow their steps through a zero.
    whole_ops = ("fmod", "asinh", "acosh", "atanh", "atan2", "logaddexp")

    def tensor(self, term: Term) -> Tensor:
        if not term.is_constant:
            tensor: Tensor = term.value
            return tensor
        if not term.is_float:
            value = term.constant(term.value).value  # wraps a number past int64
            return torch.scalar_tensor(value, dtype=term.dtype, device="cpu")
        # scalar_tensor refuses a number that overflows.
        return torch.scalar_tensor(term.value, dtype=torch.float64, device="cpu").to(term.dtype)

    def detached(self, x: Term) -> Term:
        return x if x.is_constant else Term(self, x.value.detach(), x.dtype, nondifferentiable=True)

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Tensor:
        tensors = list(map(self.tensor, operands))
        devices = [x.device for x in tensors if x.device.type != "cpu"]
        if devices and op.startswith(_ON_ONE_DEVICE):
            tensors = [x.to(devices[0]) for x in tensors]
        if op == "cast":
            return tensors[0].to(dtype)
        if op in REDUCTIONS:
            return reduced(op, tensors[0])
        if op == "trunc_divide":
            return torch.div(tensors[0], tensors[1], rounding_mode="trunc")
        if op == "fmod":
            # ATen's vector code gives NaN where the quotient overflows, so it is cut down in turns.
            (x, y), step = tensors, 2.0 ** (100 if dtype == torch.float32 else 700)
            return x.fmod(y * step * step).fmod(y * step).fmod(y)
        result: Tensor = getattr(torch, op)(*tensors)
        return result


def _triangle(call: TriangleCall) -> Tensor:
    _, x, diagonal, fill, upper = call.map(unboxed)
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    if diagonal is not None and diagonal.dim() != 0:
        diagonal = diagonal.reshape(()) if diagonal.numel() == 1 else with_trailing(diagonal, 2)
    aten = ATen()

    def term(value: Tensor | None) -> Term:
        return Term(aten, 0, torch.int64) if value is None else Term(aten, value, value.dtype)

    offsets = term(columns - rows[:, None])
    masked = aten.triangle(term(x), offsets, term(diagonal), upper, term(fill))
    return aten.tensor(masked).contiguous()


def expand(call: ProgramCall | TriangleCall, back_end: type[ATen] = ATen) -> Any:
    """What the call's schema returns, made by ATen's ops."""
    if isinstance(call, TriangleCall):
        return _triangle(call)
    if call.program.has_moves:
        return call_with_views(call)
    signed = call.map(lambda x: x.to(torch.int64) if x.dtype == torch.uint64 else x).laid_out()
    aten, inputs = back_end(), list(map(unboxed, signed))
    taken = [*map(unboxed, call.inputs), *inputs]
    results: list[Tensor] = []
    terms = aten.run(call.program, inputs, kinds_of(signed))
    for term, layout in zip(terms, layouts_of(call), strict=True):
        value = aten.tensor(term)
        results.append(layout.given_to(value, any(value is x for x in (*taken, *results))))
    return call.packed(results)


def decomposition(name: str, /, *args: Any, **kwargs: Any) -> Any:
    return expand(read_call(name, args, kwargs))
