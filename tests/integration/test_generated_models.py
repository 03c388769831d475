"""Three calls in a row give what eager PyTorch gives, through each way in.

ELEMWISE_MODELS multiplies the number of models.
"""

import os
import re
from collections import Counter

import pytest
import torch

import torch_elemwise as te
from tests.support.generated_models import calls, model_class

SCALE = int(os.environ.get("ELEMWISE_MODELS", "1"))


def observe(run, model, arguments, has_autocast):
    """What a call does, and then the gradients of each result by the arguments and parameters."""
    given = arguments()
    leaves = [x for x in (*given[:2], *model.parameters()) if x.requires_grad]
    with torch.autocast("cpu", enabled=has_autocast):
        results = run(*given)
    buffers = [x for name, x in model.named_buffers() if not name.startswith("frozen_")]
    state = [*buffers, *[x for x in [getattr(model, "last", None)] if x is not None]]
    tensors = [*results, *given[:2], *state]
    seen = {
        "values": [x.detach().clone() for x in tensors],
        "strides": [x.stride() if x.shape == (4, 4) else () for x in results],
        "requires_grad": [x.requires_grad for x in tensors],
        "python": [getattr(model, "gain", 0), *getattr(model, "log", ())],
    }

    def gradients():
        return [
            torch.autograd.grad(x.sum(), leaves, retain_graph=True, materialize_grads=True)
            for x in results
            if x.requires_grad
        ]

    return seen, gradients


def compare(ours, reference, seed, varies_python, is_fused=False):
    """`ours` and `reference` are each what to call, and the module that has its state."""
    outcome = "agrees"
    for arguments, has_autocast in calls(seed, varies_python):
        try:
            expected, expected_gradients = observe(*reference, arguments, has_autocast)
        except RuntimeError:
            with pytest.raises(Exception):  # noqa: B017, PT011
                observe(*ours, arguments, has_autocast)
            return "both raise"
        try:
            found, gradients = observe(*ours, arguments, has_autocast)
        except RuntimeError as error:
            if not (is_fused and re.search("detach|shares memory", str(error))):
                raise
            return "refused"
        torch.testing.assert_close(found, expected, rtol=0, atol=0)
        try:
            expected = expected_gradients()
        except RuntimeError:  # PyTorch has saved a tensor that was then written to
            outcome = "agrees, with no gradient to compare"
            continue
        try:
            found = gradients()
        except RuntimeError as error:
            # As the manual says, it may read the buffer, which the model has written to since.
            if not (is_fused and "modified by an inplace operation" in str(error)):
                raise
            outcome = "agrees, but its backward pass refuses"
            continue
        # We round a half's gradient once, where PyTorch does so at each op.
        largest = max([x.abs().max().item() for some in expected for x in some], default=0)
        torch.testing.assert_close(found, expected, rtol=0, atol=largest / 50)
    return outcome


def fused(seed):
    kind = model_class(seed, has_python=True, rounds_by_hand=True)
    model, plain = type("Fused", (kind,), {"body": te.fuse(kind.body)})(), kind()
    return compare((model, model), (plain, plain), seed, True, is_fused=True)


def compiled(seed):
    torch.compiler.reset()
    kind = model_class(seed, has_python=True)
    model, plain = kind(), kind()
    run = torch.compile(model, backend="elemwise")
    # torch.compile itself differs from eager in which results need a gradient.
    reference = torch.compile(lambda *given: plain(*given), backend="aot_eager")
    return compare((run, model), (reference, plain), seed, True)


def optimized(seed, freeze=False):
    kind, example = model_class(seed, has_python=False), next(calls(seed, False))[0]
    try:
        programs = [torch.export.export(kind(), example()) for _ in range(2)]
    except RuntimeError:
        return "not exported"
    # Under autocast, export's checks of dtypes would stop either module.
    for program in programs:
        check = torch.ops.aten._assert_tensor_metadata.default
        for node in program.graph.find_nodes(op="call_function", target=check):
            program.graph.erase_node(node)
    module, plain = te.optimize(programs[0], freeze=freeze)[0], programs[1].module()
    return compare((module, module), (plain, plain), seed, False)


@torch.no_grad()
def frozen(seed):
    return optimized(seed, freeze=True)


@pytest.mark.parametrize(
    ("way", "count"), [(fused, 300), (optimized, 40), (frozen, 40), (compiled, 8)]
)
def test_generated_models(way, count):
    outcomes = Counter()
    for seed in range(count * SCALE):
        try:
            outcomes[way(seed)] += 1
        except (Exception, pytest.fail.Exception) as error:
            source = model_class(seed, way in (fused, compiled), way is fused)().source
            raise AssertionError(f"seed {seed}:\n{source}") from error
    print(way.__name__, dict(outcomes))
    assert outcomes["agrees"] >= 0.4 * outcomes.total()
