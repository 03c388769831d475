"""PyTorch's ops that take elements by a tensor of indices, and Python's indexing."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import (
    CPU,
    View,
    broadcast,
    elementwise_strides,
    resized,
)
from torch_elemwise._ir.look_ups import from_either_end, gathered, taken
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.table import compute_type
from torch_elemwise._ir.terms import where
from torch_elemwise._runtime.torch_sizes import assumed
from torch_elemwise._runtime.torch_tracing import is_in_forward_mode
from torch_elemwise._spellings import rows
from torch_elemwise._spellings.arguments import demand, dim_of, integer
from torch_elemwise._spellings.indices import compared_with, picked
from torch_elemwise._spellings.rows import RowView
from torch_elemwise._spellings.tensors import Value
from torch_elemwise._spellings.views import Spelling, along, select, slice_of, unsqueeze, view

INDEX_DTYPES = (torch.int32, torch.int64)


def _indices(index: Value, table: Value, dim: int, device: torch.device | None = None) -> Node:
    """Checks a tensor of indices into a table, which must be on the table's device or `device`."""
    demand(index.dtype in INDEX_DTYPES, "the indices are {}", index.dtype)
    is_near = index.view.device in (table.view.device, device)
    demand(is_near, "the indices and the tensor are on different devices")
    if assumed(table.shape[dim] == 0) and not assumed(math.prod(index.shape) == 0):
        raise IndexError("an index is out of range for a dimension of size 0")
    return index.read()


def _with_a_dimension(x: Value) -> Value:
    return x if x.rank else unsqueeze(x, 0)


def _gather(
    input: Value, dim: Any, index: Value, *, sparse_grad: bool = False, grad_enabled: bool
) -> Value:
    if sparse_grad:
        raise NotImplementedError("its gradient is sparse")
    table, chosen = _with_a_dimension(input), _with_a_dimension(index)
    dim = dim_of(dim, table.rank)
    if table.rank != chosen.rank and assumed(math.prod(index.shape) == 0):
        raise NotImplementedError("the indices have another rank")
    demand(table.rank == chosen.rank, "the indices have {} dimensions", index.rank)
    indices = _indices(chosen, table, dim)
    for other in (x for x in range(table.rank) if x != dim):
        count = chosen.shape[other]
        demand(count <= table.shape[other], "the indices are too many in dimension {}", other)
        table = table.sliced(other, 0, count)
    # The pass that computes a row, as that of a log-softmax does, can pick its element too. In
    # that form an exported function also stays one op.
    may_pick = input.memory.node.op != "input" or torch.compiler.is_exporting()
    if may_pick and assumed(chosen.shape[dim] == 1):
        x = RowView(table, dim, input.dtype, grad_enabled)
        one = rows.reshaped(nodes.term(indices).to(torch.int64), (*x.shape[:-1], 1))
        node = x.collapsed(picked(x.terms, *compared_with(one, x.terms)), True, input.dtype).read()
    else:
        node = gathered(table.read(grad_enabled), dim, indices)
    return Value.of(nodes.reshaped(node, index.shape), None, input.dtype)


def _take_along_dim(input: Value, indices: Value, dim: Any = None, *, grad_enabled: bool) -> Value:
    if dim is None:
        input, indices, dim = view(input, -1), view(indices, -1), 0
    else:
        demand(indices.dtype == torch.int64, "the indices are {}", indices.dtype)
        demand(input.rank == indices.rank, "the indices have {} dimensions", indices.rank)
        dim, size = along(input, dim)
        wrapped = from_either_end(indices.read(), size)
        indices = Value.of(wrapped, None, torch.int64)
    common = tuple(broadcast("fused", [resized(x.shape, dim, 1) for x in (input, indices)]))
    input, indices = (x.expanded(resized(common, dim, x.shape[dim])) for x in (input, indices))
    return _gather(input, dim, indices, grad_enabled=grad_enabled)


def _index_select(input: Value, dim: Any, index: Value, *, grad_enabled: bool) -> Value:
    demand(index.rank <= 1, "the indices have {} dimensions", index.rank)
    table, dim = _with_a_dimension(input), dim_of(dim, input.rank)
    indices = _indices(_with_a_dimension(index), table, dim)
    demand(input.rank != 0 or indices.count == 1, "a tensor with no dimensions takes one index")
    node = taken(table.read(grad_enabled), dim, indices)
    return Value.of(node if input.rank else nodes.reshaped(node, ()), None, input.dtype)


def _embedding(
    weight: Value,
    indices: Value,
    padding_idx: Any = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
    *,
    grad_enabled: bool,
) -> Value:
    demand(weight.rank == 2, "the weight has {} dimensions", weight.rank)
    chosen = _indices(indices, weight, 0)
    node = taken(weight.read(grad_enabled), 0, chosen)
    if node.may_require_grad and (sparse or scale_grad_by_freq):
        raise NotImplementedError("its gradient is sparse, or scaled by the counts of the indices")
    if node.may_require_grad and not assumed(integer(padding_idx) < 0):
        if is_in_forward_mode():
            raise NotImplementedError("its padding stops gradients, but lets tangents pass")
        is_padding = nodes.term(chosen) == nodes.operand_term(padding_idx, chosen.dtype)
        found = nodes.term(node).to(compute_type(node.dtype))
        column = rows.reshaped(is_padding, (*chosen.shape, 1))
        node = where(column, rows.detached(found), found).value
    return Value.of(node, None, weight.dtype)


def _one_hot(input: Value, num_classes: Any = -1, *, grad_enabled: bool) -> Value:
    demand(input.dtype == torch.int64, "the classes are {}", input.dtype)
    if assumed(integer(num_classes) == -1):
        raise NotImplementedError("without num_classes, its shape depends on the values")
    demand(num_classes > 0, "there are {} classes", num_classes)
    shape = (*input.shape, num_classes)
    model = nodes.term(nodes.zeros(shape, torch.int64, input.view.device))
    classes = rows.reshaped(nodes.term(input.read()), (*input.shape, 1))
    is_chosen, is_inside = compared_with(classes, model)
    return Value.of((is_chosen & is_inside).to(torch.int64).value, None, torch.int64)


def _index_by_tensor(input: Value, dim: int, index: Value, grad_enabled: bool) -> Value:
    """Gives a copy, whose layout follows those of the tensor and the indices."""
    if index.rank and index.view.device == CPU != input.view.device:
        raise NotImplementedError("the indices would have to move to the tensor's device")
    indices = from_either_end(_indices(index, input, dim, CPU), input.shape[dim])
    node = taken(input.read(grad_enabled), dim, indices)
    padded = index.reshaped((*[1] * dim, *index.shape, *[1] * (input.rank - dim - 1)))
    views = [
        View(node.device, node.shape, resized(input.strides, dim, *[0] * index.rank)),
        padded.view,
    ]
    return Value.of(node, elementwise_strides(node.shape, views), input.dtype)


def _index(input: Value, indices: Sequence[Value | None], *, grad_enabled: bool) -> Value:
    given = [(dim, x) for dim, x in enumerate(indices) if x is not None]
    if len(given) != 1 or given[0][1].dtype not in INDEX_DTYPES:
        raise NotImplementedError("only one tensor of integers can be fused as an index")
    if len(indices) > input.rank:
        raise IndexError(f"there are too many indices for {input.rank} dimensions")
    return _index_by_tensor(input, *given[0], grad_enabled)


def _select_by_tensor(input: Value, dim: int, index: Value) -> Value:
    if index.view.device not in (CPU, input.view.device):
        raise NotImplementedError("the index would have to move to the tensor's device")
    # It is checked here, since a view that is only returned is made after the call's writes.
    at = nodes.term(from_either_end(_indices(index, input, dim, CPU), input.shape[dim]))
    size = nodes.operand_term(input.shape[dim], torch.int64)
    return input.selected_by(dim, where(((at >= 0) & (at < size)).check_index(), at, size).value)


def _getitem(input: Value, index: Any, *, grad_enabled: bool) -> Value:
    items = index if type(index) is tuple else (index,)
    tensors = [x for x in items if isinstance(x, Value)]
    if (
        any(type(x) in (list, tuple, bool) for x in items)
        or any(x.dtype not in INDEX_DTYPES for x in tensors)
        or sum(x.rank != 0 for x in tensors) > 1
    ):
        raise NotImplementedError(
            "only integers, slices, None, ... and one tensor of integers can be fused as an index"
        )
    spare = input.rank - sum(x is not None and x is not ... for x in items)
    if sum(x is ... for x in items) > 1:
        raise NotImplementedError("it has more than one ...")
    if spare < 0:
        raise IndexError(f"there are too many indices for {input.rank} dimensions")
    dim, look_up = 0, None
    for item in items:
        if item is None:
            input = unsqueeze(input, dim)
        elif isinstance(item, slice):
            input = slice_of(
                input, dim, item.start, item.stop, 1 if item.step is None else item.step
            )
        elif isinstance(item, Value) and item.rank:
            look_up = dim, item
        elif isinstance(item, Value):
            input, dim = _select_by_tensor(input, dim, item), dim - 1
        elif item is not ...:
            input, dim = select(input, dim, item), dim - 1
        dim += spare if item is ... else 1
    return _index_by_tensor(input, *look_up, grad_enabled) if look_up else input


# Its result is a view, unless an index is a tensor with dimensions.
ALIASING: dict[str, Spelling] = {"__getitem__": _getitem}
SPELLINGS: dict[str, Spelling] = {
    **ALIASING,
    "embedding": _embedding,
    "gather": _gather,
    "index": _index,
    "index_select": _index_select,
    "one_hot": _one_hot,
    "take_along_dim": _take_along_dim,
}
