"""Each op of PyTorch's OpInfo database runs between fusible ones, with `fallback=True`.

ELEMWISE_MODELS multiplies the number of samples of each op, and from 2 on adds further dtypes.
"""

import os
import random
import re
import warnings

import hypothesis
import pytest
import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from tests.support.fallbacks import fusing_at_any_cost, in_segments

with (
    warnings.catch_warnings(),
    torch.random.fork_rng(),
    torch.backends.__allow_nonbracketed_mutation(),
):
    warnings.simplefilter("ignore")
    # The import would forbid every later test to set the backends' flags.
    from torch.testing._internal.common_methods_invocations import op_db

hypothesis.settings.load_profile("seeded")  # that import has loaded one with far fewer examples

SCALE = int(os.environ.get("ELEMWISE_MODELS", "1"))
DTYPES = [torch.float64, torch.int64, torch.float32, torch.bool][: 1 if SCALE == 1 else None]
# Their results are whatever the memory held, or they read memory around their operand.
UNDEFINED = ("empty", "new_empty", "resize_", "resize_as_", "as_strided")


def name_of(op):
    return ".".join(filter(None, (op.name, op.variant_test_name)))


def is_dense(x):
    return type(x) is Tensor and x.layout == torch.strided and not x.is_meta


def through_fusible_ops(x):
    """Gives the same values, and so keeps what an op demands of them, but as a computed tensor."""
    if not is_dense(x):
        return x
    return x.logical_not().logical_not() if x.dtype == torch.bool else x.neg().neg()


def copy_of(x):
    return x.detach().clone().requires_grad_(x.requires_grad) if is_dense(x) else x


def between_fusible_ops(call):
    def function(*given):
        first, args, kwargs = operands = tree_map(through_fusible_ops, given)
        result = call(first, *args, **kwargs)
        # The operands show the op's writes.
        return tree_map(through_fusible_ops, (result, operands))

    return function


def writing_to_an_argument(call):
    def function(first, args, kwargs):
        first.copy_(through_fusible_ops(first))
        call(first, *tree_map(through_fusible_ops, args), **kwargs)
        return through_fusible_ops(first)

    return function


def into_out(call):
    def function(first, args, kwargs, out):
        call(tree_map(through_fusible_ops, first), *args, **kwargs, out=out)
        return tree_map(through_fusible_ops, out)

    return function


def observe(function, given):
    given = tree_map(copy_of, given)
    torch.manual_seed(1)
    leaves = tree_leaves((function(*given), given))
    tensors = [x for x in leaves if isinstance(x, Tensor) and not x.is_meta]
    seen = {
        "values": [x.detach() for x in tensors],
        "numbers": [x for x in leaves if isinstance(x, (int, float))],
        "requires_grad": [x.requires_grad for x in tensors],
        "random": torch.rand(1),
    }
    roots = [x for x in tensors if is_dense(x) and x.grad_fn is not None]
    wanted = [x for x in tree_leaves(given) if is_dense(x) and x.requires_grad]

    def gradients():
        seeds = [torch.arange(x.numel()).view(x.shape).cos().to(x.dtype) for x in roots]
        return torch.autograd.grad(roots, wanted, seeds, materialize_grads=True) if roots else ()

    return seen, gradients


def compare(function, given):
    fused = in_segments(function)
    try:
        expected, gradients = observe(function, given)
    except Exception as error:
        with pytest.raises(type(error)):
            observe(fused, given)
        return
    found, our_gradients = observe(fused, given)
    has_elements = all(x.numel() for x in tree_leaves(given) if is_dense(x))
    if is_dense(given[0]) and given[0].dtype == torch.float64 and has_elements:
        assert re.search("version|the ops up to", repr(fused)), "nothing was recorded"
    is_single = any(is_dense(x) and x.dtype == torch.float32 for x in expected["values"])
    close = {"equal_nan": True} | ({"rtol": 1e-4, "atol": 1e-4} if is_single else {})
    torch.testing.assert_close(found, expected, **close)
    try:
        expected = gradients()
    except RuntimeError:  # PyTorch has no gradient here
        return
    torch.testing.assert_close(our_gradients(), expected, **close)


def calls_of(op, dtype):
    """Yields functions, each with its arguments."""
    has_gradients = dtype.is_floating_point and op.supports_autograd
    torch.manual_seed(0)
    samples = list(op.sample_inputs("cpu", dtype, requires_grad=has_gradients))
    for sample in random.Random(0).sample(samples, min(len(samples), 2 * SCALE)):
        given = sample.input, sample.args, sample.kwargs
        yield between_fusible_ops(op.op), given
        detached = tree_map(lambda x: x.detach() if is_dense(x) else x, given)
        if op.inplace_variant and is_dense(sample.input):
            yield between_fusible_ops(op.inplace_variant), given
            yield writing_to_an_argument(op.inplace_variant), detached
        if op.supports_out:
            try:
                result = op.op(copy_of(detached[0]), *detached[1], **detached[2])
            except Exception:
                continue
            if all(map(is_dense, tree_leaves(result))):
                out = result if is_dense(result) else tuple(result)
                yield into_out(op.op), (*detached, tree_map(torch.zeros_like, out))


OPS = [x for x in op_db if x.supported_dtypes("cpu") and not x.name.startswith(UNDEFINED)]


@pytest.mark.parametrize("op", OPS, ids=name_of)
@pytest.mark.filterwarnings("ignore")
def test_an_op_between_fusible_ones(op):
    supported = op.supported_dtypes("cpu")
    dtypes = [x for x in DTYPES if x in supported] or [max(supported, key=str)]
    with fusing_at_any_cost():
        for dtype in dtypes:
            for function, given in calls_of(op, dtype):
                try:
                    compare(function, given)
                except AssertionError as error:
                    raise AssertionError(f"{function.__qualname__} of {given}") from error
