"""The module that takes the place of nodes with views, cat or writes among them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_elemwise._execute.function import PlannedFunction
from torch_elemwise._runtime.extension import _C


class Submodule(nn.Module):
    """One that the pass has made. Its results are new tensors, unless it has writes."""

    has_writes = False


class Region(Submodule):
    """Runs a subgraph where that is sure to keep PyTorch's meaning, and otherwise `apart`.

    That module has the same nodes, with only the pointwise ones fused. So it is also what export,
    compilers and transforms see.
    """

    def __init__(
        self,
        subgraph: Any,
        apart: nn.Module,
        dtypes: Sequence[torch.dtype | None],
        allows_gradients: bool,
    ) -> None:
        super().__init__()
        self.apart = apart
        self._settings = subgraph, list(dtypes), allows_gradients
        self._function = PlannedFunction(subgraph.build, buffers=subgraph.buffers)
        self.has_writes = subgraph.has_writes

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        is_fused = not is_dynamo_compiling() and self._suits(inputs)
        return self.run(*inputs) if is_fused else self.apart(*inputs)

    def run(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Takes inputs that are known to suit it, as those of a final graph are."""
        if _C.are_plain(inputs):
            try:
                return self._function.run(inputs)
            except RuntimeError:  # nothing was written
                pass
        return self.apart(*inputs)

    def _suits(self, inputs: Sequence[Tensor]) -> bool:
        _, dtypes, allows_gradients = self._settings
        if [getattr(x, "dtype", None) for x in inputs] != dtypes or torch.is_autocast_enabled(
            "cuda"
        ):
            return False
        return allows_gradients or not (
            torch.is_grad_enabled() and any(getattr(x, "requires_grad", False) for x in inputs)
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "Region":
        subgraph, *settings = self._settings
        return Region(subgraph, copy.deepcopy(self.apart, memo), *settings)  # type: ignore[arg-type]
