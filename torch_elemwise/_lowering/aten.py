"""Our ops in ATen's, for te.decompose and for Inductor."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._calls import as_program, bind, triangle_arguments, with_trailing
from torch_elemwise._fake import Layout, layouts_of
from torch_elemwise._lowering.lower import Lowering
from torch_elemwise._program import kinds_of
from torch_elemwise._table import TRIANGLES
from torch_elemwise._terms import Term


class _ATen(Lowering):
    def tensor(self, term: Term) -> Tensor:
        if not term.is_constant:
            tensor: Tensor = term.value
            return tensor
        if not term.is_float:
            value = term.constant(term.value).value  # wraps a number past int64
            return torch.scalar_tensor(value, dtype=term.dtype, device="cpu")
        # scalar_tensor refuses a number that overflows.
        return torch.scalar_tensor(term.value, dtype=torch.float64, device="cpu").to(term.dtype)

    def emit(self, op: str, operands: Sequence[Term], dtype: torch.dtype) -> Tensor:
        tensors = list(map(self.tensor, operands))
        devices = [x.device for x in tensors if x.device.type != "cpu"]
        if devices and op.startswith(("logical", "pow")):  # these take no CPU scalars beside others
            tensors = [x.to(devices[0]) for x in tensors]
        if op == "cast":
            return tensors[0].to(dtype)
        if op == "trunc_divide":
            return torch.div(tensors[0], tensors[1], rounding_mode="trunc")
        if op == "fmod":
            # ATen's vector code gives NaN where the quotient overflows, so it is cut down in turns.
            (x, y), step = tensors, 2.0 ** (100 if dtype == torch.float32 else 700)
            return x.fmod(y * step * step).fmod(y * step).fmod(y)
        result: Tensor = getattr(torch, op)(*tensors)
        return result


def _laid_out(value: Tensor, layout: Layout, taken: Sequence[Tensor]) -> Tensor:
    """`value` in memory of its own, with the strides of our kernel's: later views rely on them."""
    if layout.has_strides_of(value) and not any(value is other for other in taken):
        return value
    order = list(layout.order)
    copy = value.permute(order).clone(memory_format=torch.contiguous_format)
    return copy.permute(sorted(range(len(order)), key=order.__getitem__))


def _triangle(name: str, arguments: Sequence[Any]) -> Tensor:
    x, diagonal, fill, upper = triangle_arguments(name, arguments)
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape[-2:])
    if diagonal is not None and diagonal.dim() != 0:
        diagonal = diagonal.reshape(()) if diagonal.numel() == 1 else with_trailing(diagonal, 2)
    aten = _ATen()

    def term(value: Tensor | None) -> Term:
        return Term(aten, 0, torch.int64) if value is None else Term(aten, value, value.dtype)

    offsets = term(columns - rows[:, None])
    masked = aten.triangle(term(x), offsets, term(diagonal), upper, term(fill))
    return aten.tensor(masked).contiguous()


def decomposition(name: str, *args: Any, **kwargs: Any) -> Any:
    """Takes the arguments of the op's schema."""
    arguments, weak = bind(name, args, kwargs)
    if name in TRIANGLES:
        return _triangle(name, arguments)
    call = as_program(name, arguments, weak)
    inputs = [x.to(torch.int64) if x.dtype == torch.uint64 else x for x in call.laid_out()]
    aten = _ATen()
    terms = aten.run(call.text, inputs, kinds_of(inputs, call.weak))
    results: list[Tensor] = []
    for term, layout in zip(terms, layouts_of(name, arguments, weak), strict=True):
        results.append(_laid_out(aten.tensor(term), layout, [*call.inputs, *inputs, *results]))
    return results if name == "fused" else results[0]
