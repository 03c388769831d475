"""te.decompose."""

from functools import partial

import torch
from torch.export import ExportedProgram

from torch_elemwise._execute import block_ops
from torch_elemwise._export.aten import decomposition
from torch_elemwise._export.losses import linear_cross_entropy
from torch_elemwise._ops.calls import OVERLOADS


def decompose(exported: ExportedProgram) -> ExportedProgram:
    """Give a copy of an exported program that has PyTorch's own ops in place of ours.

    It loads, runs and builds with AOTInductor where this package is not installed. Dtypes, integer
    results and special values stay ours, and rounding becomes PyTorch's.
    """
    if not isinstance(exported, ExportedProgram):
        raise TypeError(
            f"te.decompose takes the result of torch.export.export, not {type(exported).__name__}"
        )
    table = {op: partial(decomposition, name) for name, op in OVERLOADS.items()}
    table |= {op: partial(block_ops.kernel, name) for name, op in block_ops.OVERLOADS.items()}
    table[torch.ops.elemwise.linear_cross_entropy.default] = partial(linear_cross_entropy)
    return exported.run_decompositions(table)
