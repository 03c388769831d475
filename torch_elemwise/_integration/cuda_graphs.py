"""Takes the 0-dim CPU tensors out of a call that a CUDA graph is to capture.

Our kernels read those at launch, so a replay would repeat the values of the capture. Inductor moves
them to the GPU only for ATen's ops, and for none of them if one of ours reads the same tensor.

Calls that are to be expanded need this too. Where a value that is computed on the CPU is saved for
the backward pass, Inductor moves it, and the backward graph still reads it as CPU memory.
"""

from typing import Any

import torch
from torch import Tensor

from torch_elemwise._ir.program import Atom, Boxed, Graph, kind_of, unboxed
from torch_elemwise._ops.calls import ProgramCall, TriangleCall
from torch_elemwise._ops.dispatch import call_fused
from torch_elemwise._ops.fake import layouts_of, travels_by_value
from torch_elemwise._runtime import torch_private


def _literal_in(value: Any) -> Atom:
    number = torch_private.traced_literal(value.tensor) if isinstance(value, Boxed) else None
    # A box that was made by hand may have rounded its number.
    return number if number is not None and kind_of(number) == kind_of(value) else None


def _with_literals(call: ProgramCall) -> ProgramCall:
    """In the program's text they are checked and used exactly as they were in their boxes."""
    program = call.program
    graph, inputs = Graph(program.follows_strides), {}
    atoms = []
    for value in call.laid_out():
        if (atom := _literal_in(value)) is None:
            inputs[atom := graph.input()] = value
        atoms.append(atom)
    outputs = graph.inline(program, atoms, is_apart=True)
    program, names = graph.write(list(map(str, outputs)))
    return ProgramCall(program, tuple([inputs[name] for name in names]))


def _on_device(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device) if travels_by_value(tensor) else tensor


def capturable_triangle(call: TriangleCall) -> TriangleCall:
    """For expanding. Its literals become constants of the generated kernel as they are."""
    device = unboxed(call.x).device
    if device.type != "cuda":
        return call
    return call.map(
        lambda x: _on_device(x, device) if torch_private.traced_literal(x) is None else x
    )


def run_capturably(call: ProgramCall) -> Any:
    """What the call's schema returns, or None if the call need not or cannot be changed."""
    if not any(travels_by_value(unboxed(x)) for x in call.inputs):
        return None
    layouts = layouts_of(call)
    if any(layout.device.type != "cuda" for layout in layouts):
        return None
    moved = _with_literals(call).map(lambda x: _on_device(x, layouts[0].device))
    results = call_fused(moved.inputs, moved.program.text)
    return call.packed([layout.given_to(x) for x, layout in zip(results, layouts, strict=True)])
