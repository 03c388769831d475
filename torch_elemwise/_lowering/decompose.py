"""te.decompose."""

from functools import partial

import torch
from torch.export import ExportedProgram

from torch_elemwise._lowering.aten import decomposition
from torch_elemwise._table import OPS


def decompose(exported: ExportedProgram) -> ExportedProgram:
    """A copy of an exported program with ATen ops in place of ours.

    It loads, runs and builds with AOTInductor where this package is not installed. Dtypes, integer
    results and special values stay ours; rounding becomes PyTorch's.
    """
    if not isinstance(exported, ExportedProgram):
        raise TypeError(
            f"te.decompose takes the result of torch.export.export, not {type(exported).__name__}"
        )
    table = {
        getattr(torch.ops.elemwise, name).default: partial(decomposition, name)
        for name in (*OPS, "fused")
    }
    return exported.run_decompositions(table)
