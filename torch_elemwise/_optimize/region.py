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

# What is worked out for one set of shapes and strides is kept for so many of them.
MAX_GEOMETRIES = 256


class Submodule(nn.Module):
    """A module that the pass has made. Its results are new tensors, unless it has writes."""

    has_writes = False

    def function_for(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        """Gives a `forward` for calls that differ from this only in sizes, strides and values."""
        return self.forward


# Whether the CPU's and CUDA's autocast are on, and each input tensor's `dtype` and `is_cuda`.
Case = tuple[bool, bool, tuple[tuple[torch.dtype, bool] | None, ...]]


def case_of(inputs: Sequence[Any]) -> Case:
    """Gives all that the dtypes of a region's nodes depend on."""
    kinds = tuple([(x.dtype, x.is_cuda) if isinstance(x, Tensor) else None for x in inputs])
    return torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda"), kinds


class _Subgraph(Protocol):
    buffers: list[int]

    def build(self, inputs: Sequence[Any]) -> Sequence[Any]: ...


class _Variants(Protocol):
    has_writes: bool

    def subgraph_for(self, case: Case) -> _Subgraph | None: ...


_regions = weakref.WeakValueDictionary[str, "Region"]()


def _call_region(key: str, *inputs: Any) -> Sequence[Tensor]:
    """Stands for a region in Dynamo's graph, since Dynamo cannot follow the planning."""
    return _regions[key].forward(*inputs)


class Region(Submodule):
    """Runs a subgraph as one planned function where that keeps PyTorch's meaning, or else `apart`.

    That module has the same nodes, with only the pointwise ones fused.
    """

    def __init__(
        self, variants: _Variants, case: Case, apart: nn.Module, allows_gradients: bool
    ) -> None:
        """`case` is that of the graph's examples."""
        super().__init__()
        self.apart, self.has_writes = apart, variants.has_writes
        self._variants, self._case = variants, case
        self._allows_gradients = allows_gradients
        self._runs: dict[Case, Callable[..., Sequence[Tensor]] | None] = {}
        self._key = uuid.uuid4().hex  # no cache of compiled graphs can take it for another's
        _regions[self._key] = self
        torch.compiler.allow_in_graph(_call_region)

    def forward(self, *inputs: Any) -> Sequence[Tensor]:
        if is_dynamo_compiling():
            is_whole = self._allows_gradients
            return _call_region(self._key, *inputs) if is_whole else self.apart(*inputs)
        if self._suits(inputs) and (run := self._run_for(case_of(inputs))):
            try:
                return run(inputs)
            except RuntimeError:  # nothing was written, and PyTorch runs the case or says why not
                pass
        return self.apart(*inputs)

    def _run_for(self, case: Case) -> Callable[..., Sequence[Tensor]] | None:
        try:
            return self._runs[case]
        except KeyError:
            subgraph = self._variants.subgraph_for(case)
        run = PlannedFunction(subgraph.build, buffers=subgraph.buffers).run if subgraph else None
        return self._runs.setdefault(case, run)

    def _suits(self, inputs: tuple[Any, ...]) -> bool:
        if _C.are_plain(inputs):
            return self._allows_gradients or not (
                torch.is_grad_enabled() and torch_private.any_requires_grad(*inputs)
            )
        # A graph that is traced without gradients may yet be run with them.
        is_traced = any(map(torch_tracing.is_traced, inputs))
        return is_traced and self._allows_gradients and not torch_private.hides_derivatives()

    def as_final_function(self) -> Callable[..., Sequence[Tensor]]:
        """Gives a quicker `forward` for a final graph, whose dtypes and modes cannot change."""
        run = self._run_for(self._case)
        assert run is not None
        return self._without_checks(run)

    def function_for(self, inputs: tuple[Any, ...]) -> Callable[..., Any]:
        run = self._suits(inputs) and self._run_for(case_of(inputs))
        return self._without_checks(run) if run else self.forward

    def _without_checks(self, run: Callable[..., Sequence[Tensor]]) -> Callable[..., Any]:
        apart, are_plain = self.apart, _C.are_plain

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
        return Region(self._variants, self._case, apart, self._allows_gradients)
