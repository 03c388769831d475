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

    def behind(atom: Atom, skipped: Sequence[str]) -> Step | None:
        """The step that nothing else uses, past any that only keep a float32 as it is."""
        step = steps.get(atom) if isinstance(atom, str) and uses[atom] == 1 else None
        is_skipped = (
            step and step.op in skipped and dtypes.get(str(step.operands[-1])) == torch.float32
        )
        return behind(step.operands[-1], skipped) if step and is_skipped else step

    def with_sum(step: Step, skipped: Sequence[str]) -> Step:
        source = behind(step.operands[0], skipped)
        is_float = dtypes.get(str(step.operands[0]), torch.bool).is_floating_point
        if source is None or source.op != "add" or f"add_{step.op}" not in OPS or not is_float:
            return step
        return Step(f"add_{step.op}", source.operands, {})

    def quantized_operand(atom: Atom) -> tuple[Atom, ...]:
        if dtypes.get(str(atom)) != torch.float32:
            return ()
        step = steps.get(str(atom))
        return step.operands if step is not None and step.op == "dequantize" else (atom, 1.0, 0)

    for name in names:
        # Rounding commutes with relu.
        step = steps[name] = with_sum(steps[name], ["rounded"] if steps[name].op == "relu" else [])
        if step.op != "quantize" or dtypes.get(str(step.operands[0])) != torch.float32:
            continue
        if (source := behind(step.operands[0], ["rounded", "update"])) is None:
            continue
        source = with_sum(source, ["rounded", "update"])
        if source.op == "dequantize":
            op, operands = "requantize", [source.operands]
        else:
            op, operands = f"q{source.op}", list(map(quantized_operand, source.operands))
        if op in OPS and all(operands):
            options = {"out_dtype" if k == "dtype" else k: v for k, v in step.options.items()}
            atoms = [atom for operand in operands for atom in operand]
            atoms = [0 if x is None else x for x in (*atoms, *step.operands[1:])]
            steps[name] = Step(op, tuple(atoms), options)
