"""Graphs for te.optimize, and what is in them afterwards."""

import torch

from torch_elemwise._optimize.translate import is_pointwise
from torch_elemwise._runtime.plans import plan_of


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


def passes_of(module, *inputs):
    """Gives the number of our passes, and then the names of PyTorch's ops that are not views."""
    module(*inputs)
    with torch.profiler.profile() as profile:
        plan = plan_of(module, *inputs)
    names = {event.name.removeprefix("aten::") for event in profile.events()}
    return plan.count("program\n"), *sorted(names & {"cat", "copy_", "mul", "add", "neg", "zero_"})
