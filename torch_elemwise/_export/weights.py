"""The constants of an exported program."""

from torch import Tensor
from torch.export import ExportedProgram


def weights_of(exported: ExportedProgram) -> dict[str, Tensor]:
    """By the names of their placeholders. Buffers that the program changes are left out."""
    signature = exported.graph_signature
    stored = {**exported.state_dict, **exported.constants}
    mutated = set(signature.buffers_to_mutate.values())
    return {
        spec.arg.name: value
        for spec in signature.input_specs
        if spec.target not in mutated and isinstance(value := stored.get(spec.target or ""), Tensor)
    }
