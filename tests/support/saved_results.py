"""The results that a .pt2 file in tests/saved holds beside its program."""

import json

import torch

FILE = "results.json"


def _seed(result, position):
    """Each result has its own, so that errors in the gradients of two do not cancel."""
    return ((torch.arange(result.numel()) + position) % 29 / 16 - 0.9375).view_as(result).to(result)


def results_and_gradients(function, inputs):
    """The gradients, of the inputs that need one, come from all results of 32 or 64 bits."""
    results = list(function(*inputs))
    wanted = [x for x in inputs if x.requires_grad]
    wide = [x for x in results if x.requires_grad and x.itemsize >= 4]
    seeds = [_seed(x, i) for i, x in enumerate(wide)]
    return [*results, *(torch.autograd.grad(wide, wanted, seeds) if wanted else ())]


def flat(tensors):
    return [x.detach().double().flatten() for x in tensors]


def to_text(tensors):
    return json.dumps([x.tolist() for x in flat(tensors)])


def from_text(text):
    return [torch.tensor(x, dtype=torch.float64) for x in json.loads(text)]
