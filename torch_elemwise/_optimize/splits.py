"""Splits the ops that hold a view, a size or an index, or give two results, into fusible ones.

Each split rounds once, as the op does. It gets a function that calls an op, and the op's arguments.
"""

import contextlib
import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import fx

from torch_elemwise._ir.table import compute_type
from torch_elemwise._optimize.nodes import add_call, value_of
from torch_elemwise._runtime import torch_private
from torch_elemwise._spellings.pointwise.losses import MEAN

aten = torch.ops.aten
Call = Callable[..., Any]
# As a softplus with a beta of -1, log_sigmoid needs no buffer. Past 40 it is x in float64 too.
_MIRRORED = (-1, 40)
_NO_REDUCTION = 0


def _widened(call: Call, x: Any) -> Any:
    return _to(call, x, compute_type(value_of(x).dtype))


def _to(call: Call, x: Any, dtype: torch.dtype) -> Any:
    return x if value_of(x).dtype == dtype else call(torch_private.convert, x, dtype=dtype)


def _halves(call: Call, x: Any, dim: int) -> list[Any]:
    halves = call(aten.chunk.default, x, 2, dim)
    return [_widened(call, call(operator.getitem, halves, i)) for i in range(2)]


def _glu(call: Call, x: Any, dim: int = -1) -> Any:
    value, gate = _halves(call, x, dim)
    product = call(aten.mul.Tensor, value, call(aten.sigmoid.default, gate))
    return _to(call, product, value_of(x).dtype)


def _glu_backward(call: Call, g: Any, x: Any, dim: int) -> Any:
    (value, gate), g = _halves(call, x, dim), _widened(call, g)
    gate = call(aten.sigmoid.default, gate)
    of_gate = call(aten.sigmoid_backward.default, call(aten.mul.Tensor, g, value), gate)
    parts = [_to(call, part, x.dtype) for part in (call(aten.mul.Tensor, g, gate), of_gate)]
    return call(aten.cat.default, parts, dim)


def _diff(call: Call, x: Any, n: int = 1, dim: int = -1, *ends: Any, **named_ends: Any) -> Any:
    if n < 1 or any((*ends, *named_ends.values())) or value_of(x).dtype == torch.bool:
        return NotImplemented
    for _ in range(n):
        later, earlier = call(aten.slice.Tensor, x, dim, 1), call(aten.slice.Tensor, x, dim, 0, -1)
        x = call(aten.sub.Tensor, later, earlier)
    return x


def _prelu(call: Call, x: Any, weight: Any) -> Any:
    # This is the weight, in the dtype that autocast gives prelu when the graph runs.
    weight = call(aten.prelu.default, weight, call(aten.new_ones.default, weight, []))
    rank = value_of(x).dim()
    weight = call(aten.view.default, weight, [-1, *[1] * (rank - 2)][:rank])
    return call(torch_private.prelu_kernel, call(aten.type_as.default, x, weight), weight)


def _prelu_backward(call: Call, g: Any, x: Any, weight: Any) -> Any:
    is_positive = x > 0
    return torch.where(is_positive, g, g * weight), torch.where(is_positive, 0, g * x)


def _log_sigmoid_forward(call: Call, x: Any) -> Any:
    result = aten.softplus(x, *_MIRRORED)
    return result.contiguous() if x.is_cpu else result, x.new_empty([0])


def _log_sigmoid_backward(call: Call, g: Any, x: Any, buffer: Any) -> Any:
    return aten.softplus_backward(g, x, *_MIRRORED)


def _nll_loss_backward(
    call: Call, g: Any, x: Any, target: Any, weight: Any, reduction: int, ignored: int, total: Any
) -> Any:
    """Spells the rows of zeros with one entry each, so that they are never stored."""
    if weight is not None or x.dim() != 2:
        return NotImplemented
    count = x.shape[1]
    # Floats are compared fastest, and hold these classes exactly.
    dtype = torch.float32 if isinstance(count, int) and count <= 2**24 else torch.int64
    classes = torch.where(target == ignored, -1, target.long()).to(dtype).unsqueeze(1)
    entry = -(g / total if reduction == MEAN else g)
    is_target = torch.arange(count, dtype=dtype, device=x.device) == classes
    return torch.where(is_target, entry.unsqueeze(-1), 0)


def _of_a_mean(op: Any) -> Call:
    """Splits off the division in the gradient of a mean, where the count is no constant."""
    place = [x.name for x in torch_private.schema_of(op).arguments].index("reduction") - 2

    def split(call: Call, g: Any, x: Any, *rest: Any) -> Any:
        if isinstance(x.numel(), int) or (len(rest) > place and rest[place] != MEAN):
            return NotImplemented
        before = [*rest, None][:place]  # a weight may have been left out
        return op(g / x.numel(), x, *before, _NO_REDUCTION, *rest[place + 1 :])

    return split


def _with_own_reduction(op: Any) -> Call:
    """Splits a loss on CUDA into its terms and their mean or sum, which then fuse."""
    names = [x.name for x in torch_private.schema_of(op).arguments]

    def split(call: Call, *args: Any, **kwargs: Any) -> Any:
        named = dict(zip(names, args, strict=False)) | kwargs
        x, target, reduction = named.pop("self"), named.pop("target"), named.get("reduction", MEAN)
        if reduction == _NO_REDUCTION or not value_of(x).is_cuda:
            return NotImplemented
        terms = call(op, x, target, **named | {"reduction": _NO_REDUCTION})
        return call(aten.mean.default if reduction == MEAN else aten.sum.default, terms)

    return split


def _run(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*args, **kwargs)


# For the graphs of torch.compile, which autograd has been through.
_IN_COMPILED: dict[Any, Call] = {
    aten.glu.default: _glu,
    aten.glu_backward.default: _glu_backward,
    torch_private.prelu_kernel_backward: _prelu_backward,
    aten.log_sigmoid_forward.default: _log_sigmoid_forward,
    aten.log_sigmoid_backward.default: _log_sigmoid_backward,
    aten.nll_loss_backward.default: _nll_loss_backward,
}
_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss", "soft_margin_loss", "binary_cross_entropy")
for _loss in _LOSSES:
    _backward = getattr(aten, f"{_loss}_backward").default
    _IN_COMPILED[_backward] = _of_a_mean(_backward)
_REDUCED = [getattr(aten, x).default for x in (*_LOSSES, "binary_cross_entropy_with_logits")]
_IN_COMPILED |= {op: _with_own_reduction(op) for op in _REDUCED}
DECOMPOSITIONS = {op: functools.partial(split, _run) for op, split in _IN_COMPILED.items()}
_IN_EXPORTED: dict[Any, Call] = {
    aten.glu.default: _glu,
    aten.prelu.default: _prelu,
    aten.diff.default: _diff,
}
_EXPORTED_LOSSES = (*_REDUCED, aten.l1_loss.default)
_IN_EXPORTED |= {op: _with_own_reduction(op) for op in _EXPORTED_LOSSES}


def _was_widened(node: fx.Node) -> bool:
    """Says whether autocast widened a loss of halves, which its new nodes' examples would miss."""
    dtypes = {value_of(x).dtype for x in node.all_input_nodes[:2]}
    return node.target in _EXPORTED_LOSSES and value_of(node).dtype not in dtypes


def split_nodes(graph: fx.Graph) -> None:
    """Of an exported graph."""
    call = functools.partial(add_call, graph)
    for node in [x for x in graph.nodes if x.target in _IN_EXPORTED and value_of(x) is not None]:
        if _was_widened(node):
            continue
        mode = torch_private.fake_mode_of([value_of(node)])
        with graph.inserting_before(node), mode or contextlib.nullcontext():
            result = _IN_EXPORTED[node.target](call, *node.args, **node.kwargs)
        if result is not NotImplemented:
            node.replace_all_uses_with(result)
            graph.erase_node(node)
