"""The module that takes the place of nodes with views, cat, reductions or writes among them."""

import copy
import uuid
import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from torch_elemwise._execute.function import PlannedFunction
from torch_elemwise._runtime import torch_private, torch_tracing
from torch_elemwise._runtime.extension import _C


class Submodule(nn.Module):
    """A module that the pass has made. Its results are new tensors, unless it has writes."""

    has_writes = False


class _Subgraph(Protocol):
    buffers: list[int]
    has_writes: bool

    def build(self, inputs: Sequence[Any]) -> Sequence[Any]: ...


_regions = weakref.WeakValueDictionary[str, "Region"]()


def _call_region(key: str, *inputs: Any) -> Sequence[Tensor]:
    """Stands for a region in Dynamo's graph, since Dynamo cannot follow the planning."""
    return _regions[key].forward(*inputs)


class Region(Submodule):
    """Runs a subgraph as one planned function where that keeps PyTorch's meaning, or else `apart`.

    That module has the same nodes, with only the pointwise ones fused.
    """

    def __init__(
        self,
        subgraph: _Subgraph,
        apart: nn.Module,
        dtypes: Sequence[torch.dtype | None],
        allows_gradients: bool,
    ) -> None:
        """Takes the dtypes for which the nodes were spelled, with None for a number."""
        super().__init__()
        self.apart, self.has_writes = apart, subgraph.has_writes
        self._subgraph, self._dtypes = subgraph, list(dtypes)
        self._allows_gradients = allows_gradients
        self._run = PlannedFunction(subgraph.build, buffers=subgraph.buffers).run
        self._key = uuid.uuid4().hex  # no cache of compiled graphs can take it for another's
        _regions[self._key] = self
        torch.compiler.allow_in_graph(_call_region)

    def forward(self, *inputs: Any) -> Sequence[Tensor]:
        if is_dynamo_compiling():
            is_whole = self._allows_gradients
            return _call_region(self._key, *inputs) if is_whole else self.apart(*inputs)
        if self._suits(inputs):
            try:
                return self._run(inputs)
            except RuntimeError:  # nothing was written, and PyTorch runs the case or says why not
                pass
        return self.apart(*inputs)

    def _suits(self, inputs: tuple[Any, ...]) -> bool:
        dtypes = [getattr(x, "dtype", None) for x in inputs]
        if dtypes != self._dtypes or torch.is_autocast_enabled("cuda"):
            return False
        if _C.are_plain(inputs):
            return self._allows_gradients or not (
                torch.is_grad_enabled() and torch_private.any_requires_grad(*inputs)
            )
        # A graph that is traced without gradients may yet be run with them.
        is_traced = any(map(torch_tracing.is_traced, inputs))
        return is_traced and self._allows_gradients and not torch_private.hides_derivatives()

    def as_final_function(self) -> Callable[..., Sequence[Tensor]]:
        """Gives a quicker `forward` for a final graph, whose dtypes and modes cannot change."""
        run, apart, are_plain = self._run, self.apart, _C.are_plain

        def region(*inputs: Any) -> Sequence[Tensor]:
            try:
                if are_plain(inputs):
                    return run(inputs)
            except RuntimeError:  # as in `forward`
                pass
            return apart(*inputs)

        return region

    def __deepcopy__(self, memo: dict[int, Any]) -> "Region":
        apart = copy.deepcopy(self.apart, memo)
        return Region(self._subgraph, apart, self._dtypes, self._allows_gradients)
