"""A frozen linear layer, which chooses its kernel by the number of rows."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torch_elemwise._ir.products import Product, Route
from torch_elemwise._optimize.freezing.layers import Layer, Original
from torch_elemwise._optimize.freezing.stored_weights import StoredWeight, fused
from torch_elemwise._optimize.region import MAX_GEOMETRIES
from torch_elemwise._runtime import packed_kernels
from torch_elemwise._runtime.packed_kernels import Kernel, Packing
from torch_elemwise._spellings.tensors import input_value

# Where the rows vary, a weight is packed for so many.
_USUAL_ROWS = 128
# From here on panels beat our kernel for few rows, by enough to repay a copy of the weight.
_FEWEST_ROWS_FOR_PANELS = 7


def _route(rows: int, weight: Tensor) -> Route:
    """Gives the kernel that a fused function takes for a weight that is not packed."""
    x = weight[:1].expand(rows, -1)
    left, right = (input_value(i, each).read() for i, each in enumerate((x, weight)))
    return Product(left, right, True).route


class LinearLayer(Layer):
    """Runs many rows on a packed copy of a float weight, and all else as a fused function.

    That function reads the weight as it is stored. The copy is made when it is first needed.
    """

    def __init__(
        self,
        original: Original,
        stored: StoredWeight,
        bias: Tensor | None,
        dtype: torch.dtype,
        shape: Sequence[int],
        is_static: bool,
    ) -> None:
        """`shape` is that of the example's input, and with `is_static` that of every input."""
        weight = stored.operands[0]
        is_float = type(weight) is Tensor and weight.dtype == dtype
        super().__init__(original, None, dtype, weight if is_float else None)
        self._function, self._operands, self.bias = stored.function, stored.operands, bias
        self._rows, self._width, self._is_static = math.prod(shape[:-1]), shape[-1], is_static

    def _packing_for(self, rows: int) -> Packing | None:
        """Gives None for rows that the fused function takes."""
        weight = self.weight
        if weight is None or not rows:
            return None
        route = _route(rows, weight)
        if route & Route.WIDENED or (route & Route.OURS and rows < _FEWEST_ROWS_FOR_PANELS):
            return None
        packing = packed_kernels.linear_packing(weight, rows, self._is_static)
        return (
            None if route & Route.OURS and packing is not packed_kernels.panel_linear else packing
        )

    def _new_kernel(self) -> Kernel:
        function, operands = fused(self._function), (*self._operands, self.bias)
        by_packing: dict[Packing | None, Kernel] = {None: lambda x: function(x, *operands)}
        by_count: dict[int, Kernel] = {}

        def kernel_for(count: int) -> Kernel:
            packing = self._packing_for(count // self._width)
            if packing is not None and packing not in by_packing:
                rows = self._rows if self._is_static else _USUAL_ROWS
                by_packing[packing] = packing(self._operands[0], self.bias, rows)
            if len(by_count) >= MAX_GEOMETRIES:
                by_count.clear()
            return by_count.setdefault(count, by_packing[packing])

        for_example = kernel_for(self._rows * self._width)
        if self._is_static:
            return for_example
        return lambda x: (by_count.get(count := x.numel()) or kernel_for(count))(x)

    def function_for(self, inputs: tuple[Any, ...]) -> Callable[..., Tensor]:
        return self.kernel() if self._cached_plan(inputs).uses_kernel else self.forward
