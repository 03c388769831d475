"""The module that takes the place of nodes with views, cat or writes among them."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_elemwise._flow.runner import MAX_GEOMETRIES, runner_of
from torch_elemwise._runtime.extension import _C


class Submodule(nn.Module):
    """One that the pass has made. Its results are new tensors, unless it has writes."""

    has_writes = False


class Region(Submodule):
    """Runs a recipe where that is sure to keep PyTorch's meaning, and otherwise `apart`.

    That module has the same nodes, with only the pointwise ones fused. So it is also what export,
    compilers and transforms see.
    """

    def __init__(
        self, text: str, apart: nn.Module, dtypes: Sequence[torch.dtype], allows_gradients: bool
    ) -> None:
        super().__init__()
        self.apart = apart
        self._settings = text, list(dtypes), allows_gradients
        self._runner = runner_of(text)
        self.has_writes = self._runner.recipe.writes()
        self._suits: dict[bytes | None, bool] = {None: False}

    def forward(self, *inputs: Tensor) -> Sequence[Tensor]:
        if is_dynamo_compiling():
            return self.apart(*inputs)
        geometry = _C.plain_geometry_of(inputs)
        if self._suits.get(geometry) or (
            geometry not in self._suits and self._learn(geometry, inputs)
        ):
            try:
                return self._runner(inputs)
            except RuntimeError as error:  # nothing was written
                self._suits[geometry] = _C.shares_memory in str(error)
        return self.apart(*inputs)

    def _learn(self, geometry: bytes | None, inputs: Sequence[Tensor]) -> bool:
        _, dtypes, allows_gradients = self._settings
        needs_gradients = torch.is_grad_enabled() and any(x.requires_grad for x in inputs)
        suits = [x.dtype for x in inputs] == dtypes and not torch.is_autocast_enabled("cuda")
        suits &= allows_gradients or not needs_gradients
        if len(self._suits) > MAX_GEOMETRIES:
            return False
        self._suits[geometry] = suits
        return suits

    def __deepcopy__(self, memo: dict[int, Any]) -> "Region":
        text, *settings = self._settings
        return Region(text, copy.deepcopy(self.apart, memo), *settings)  # type: ignore[arg-type]
