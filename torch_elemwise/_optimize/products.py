"""Gives the linear layers of a graph the kernels that a fused function would take for them.

This is done only to a graph that is about to be run, so what is exported keeps PyTorch's ops.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, fx
from torch.fx import Node

from torch_elemwise._fusion.function import fuse
from torch_elemwise._ir.nodes import input_node
from torch_elemwise._ir.products import Product, Route
from torch_elemwise._optimize.nodes import value_of
from torch_elemwise._runtime import torch_private
from torch_elemwise._runtime.extension import _C

aten = torch.ops.aten


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return F.linear(x, weight, bias)


def addmm(bias: Tensor, x: Tensor, weight: Tensor) -> Tensor:
    return torch.addmm(bias, x, weight)


@functools.cache
def _fused_for_inference(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """All layers share the one fused function, and so its plans."""
    fused = fuse(function)

    def product(*operands: Any) -> Tensor:
        is_recorded = torch.is_grad_enabled() and torch_private.any_requires_grad(*operands)
        # Autocast keeps its casts of weights for later calls.
        if is_recorded or torch.is_autocast_enabled("cpu") or not _C.are_plain(operands):
            return function(*operands)
        return fused(*operands)

    return product


def _may_gain(left: Node, right: Node, is_transposed: bool) -> bool:
    """Says whether another kernel than PyTorch's would run it, if each size that varies were 1."""
    x, weight = value_of(left), value_of(right)
    if not (isinstance(x, Tensor) and isinstance(weight, Tensor)):
        return False
    if not (x.is_cpu and x.is_floating_point() and x.dtype == weight.dtype and x.dim() > 1):
        return False
    if weight.layout != torch.strided or not all(isinstance(n, int) for n in weight.shape):
        return False
    rows = math.prod(n for n in x.shape[:-1] if isinstance(n, int))
    operands = input_node(0, x, (rows, x.shape[-1])), input_node(1, weight, tuple(weight.shape))
    return Product(*operands, is_transposed).route != Route.PYTORCH


def route_products(graph: fx.Graph) -> None:
    node: Any
    for target, function, first in (aten.linear.default, linear, 0), (aten.addmm.default, addmm, 1):
        is_linear = function is linear
        for node in graph.find_nodes(op="call_function", target=target):
            if not node.kwargs and _may_gain(node.args[first], node.args[first + 1], is_linear):
                node.target = _fused_for_inference(function)
