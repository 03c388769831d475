"""Graphs for te.optimize, and what is in them afterwards."""

import torch

from torch_elemwise._optimize.translate import is_pointwise


class Of(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def ours(module):
    return [node for node in module.graph.nodes if str(node.target).startswith("elemwise.")]


def left(module):
    return [str(node.target) for node in module.graph.nodes if is_pointwise(node)]
