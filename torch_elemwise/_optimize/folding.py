"""Finds our compound ops in a graph of steps: f(x + y), and dequantize-op-quantize."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from torch_elemwise._ir.program import Atom, Graph, Step
from torch_elemwise._ir.table import OPS


def fold(graph: Graph, outputs: Sequence[str], dtypes: Mapping[str, torch.dtype]) -> None:
    """Rewrites steps in place, changing no bit. `dtypes` has those of the values that are known."""
    steps = graph.steps
    names = graph.reach(outputs)[1]
    uses = Counter([*outputs, *(operand for name in names for operand in steps[name].names())])

    def private_step(atom: Atom) -> Step | None:
        return steps.get(atom) if isinstance(atom, str) and uses[atom] == 1 else None

    def quantized_operand(atom: Atom) -> tuple[Atom, ...] | None:
        step = steps.get(atom) if isinstance(atom, str) else None
        if step is not None and step.op == "dequantize":
            return step.operands if dtypes.get(str(atom)) == torch.float32 else None
        return (atom, 1.0, 0) if dtypes.get(str(atom)) == torch.float32 else None

    for name in names:
        step = steps[name]
        source = private_step(step.operands[0])
        dtype = dtypes.get(str(step.operands[0]))
        if source is None or dtype is None or not dtype.is_floating_point:
            continue
        if source.op == "add" and f"add_{step.op}" in OPS:
            steps[name] = Step(f"add_{step.op}", source.operands, {})
        elif step.op == "quantize" and dtype == torch.float32:
            if source.op == "dequantize":
                op, operands = "requantize", [source.operands]
            elif f"q{source.op}" in OPS:
                op, operands = (
                    f"q{source.op}",
                    [quantized_operand(x) or () for x in source.operands],
                )
            else:
                continue
            if all(operands):
                options = {"out_dtype" if k == "dtype" else k: v for k, v in step.options.items()}
                atoms = [atom for operand in operands for atom in operand]
                atoms = [0 if x is None else x for x in (*atoms, *step.operands[1:])]
                steps[name] = Step(op, tuple(atoms), options)
