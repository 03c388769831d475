"""The autograd function of program text that has reductions, whose gradients depend on shapes."""

from typing import Any

import torch

from torch_elemwise._autograd.functions import Elementwise
from torch_elemwise._flow import composite, gradient, nodes
from torch_elemwise._flow.nodes import CPU, Node
from torch_elemwise._ops.fake import View, dense_layout


def _node(position: int, value: Any, dtype: torch.dtype) -> Node:
    if isinstance(value, torch.Tensor):
        return Node("input", [], position, value.shape, dtype, value.device)
    return Node("number", [], position, (), dtype, CPU)


class Reducing(Elementwise):
    @staticmethod
    def backward(ctx: Any, *grads: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # compiled autograd, which cannot follow this
            return torch.compiler.disable(Reducing.backward)(ctx, *grads)
        kinds = ctx.typing.kinds
        known = ctx.numbers | dict(zip(ctx.places, ctx.saved_tensors, strict=True))
        inputs = [known[i] for i in range(len(kinds))]
        sources = [
            _node(i, x, kind[0]) for i, (x, kind) in enumerate(zip(inputs, kinds, strict=True))
        ]
        seeds = []
        for output, grad in zip(nodes.inlined(ctx.text, sources, kinds), grads, strict=True):
            if grad is not None:
                seeds.append((output, _node(len(inputs), grad, grad.dtype)))
                inputs.append(grad)
        found = gradient.gradients(seeds, ctx.targets)
        views = [View(inputs[i].device, inputs[i].shape, inputs[i].stride()) for i in found]
        results = [
            (x, dense_layout(view, x.dtype)) for x, view in zip(found.values(), views, strict=True)
        ]
        computed = dict(zip(found, composite.compute(inputs, results), strict=True))
        return None, *map(computed.get, range(len(kinds)))
