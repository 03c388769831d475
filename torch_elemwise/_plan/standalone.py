"""Plans the passes of the standalone ops, which read their operands from memory."""

import torch

from torch_elemwise._ir import nodes
from torch_elemwise._ir.layouts import CPU, expanded_strides, reshaped_strides, resized
from torch_elemwise._ir.nodes import Node
from torch_elemwise._ir.scans import keeps_only_the_last
from torch_elemwise._ir.table import HALVES
from torch_elemwise._plan.passes import Access, Kernel, Pass, Standalone, Storage
from torch_elemwise._plan.products import plan_product


def _is_cast(node: Node, source: tuple[torch.dtype, ...], result: tuple[torch.dtype, ...]) -> bool:
    return node.is_cast_of_a_tensor and node.sources[0].dtype in source and node.dtype in result


def _may_round(node: Node) -> bool:
    """Says whether a standalone op can write halves. The CPU does so as it sums whole rows."""
    if node.op != "scatter_add":
        return node.op != "gather"
    (terms, indices), dim = node.operands, node.detail
    sums_rows = dim < len(node.shape) - 1 and all(n == 1 for n in resized(indices.shape, dim))
    return node.device == CPU and sums_rows and 0 not in terms.shape


def direct_target(node: Node, target: Access) -> tuple[Node, Access] | None:
    """Finds a standalone op that can write a node's target itself, and where its elements go."""
    while node.op not in nodes.STANDALONE:
        strides = target.strides
        if node.op == "reshape":
            strides = reshaped_strides(node.shape, strides, node.operands[0].shape)  # type: ignore[assignment]
        elif node.op == "permute":
            strides = tuple([strides[node.detail.index(dim)] for dim in range(len(strides))])
        elif node.op != "detach" and not _is_cast(node, (torch.float32,), HALVES):
            return None
        if strides is None:
            return None
        node, target = node.operands[0], target._replace(strides=strides)
    return (node, target) if target.dtype == node.dtype or _may_round(node) else None


def _before_widening(node: Node) -> Node:
    """Gives the halves that a float32 node is made of, if it is, since kernels widen them."""
    if _is_cast(node, HALVES, (torch.float32,)):
        return node.operands[0]
    if node.op in nodes.MOVES and node.op != "bitcast":
        source = _before_widening(node.operands[0])
        if source is not node.operands[0]:
            return nodes.moved(source, node.as_move(), node.device)
    return node


def _may_run_in_place(terms: Node, target: Access, storage: Storage) -> bool:
    """Says whether a scan's terms are best computed into its target, which spares a buffer."""
    # What a standalone op has written is read from there by others too.
    is_stored = storage.is_in_memory(terms) or direct_target(terms, target) is not None
    return terms.dtype == target.dtype and not is_stored


def _plan_scan(node: Node, target: Access, storage: Storage) -> None:
    op, dim, is_reversed = node.detail
    terms, *factors = map(_before_widening, node.operands)
    shape = terms.shape
    if keeps_only_the_last(node):
        target = target._replace(strides=resized(target.strides, dim, 0))
        inputs = storage.in_memory(terms)
    elif _may_run_in_place(terms, target, storage):
        inputs = [target, *storage.in_memory(*factors)]
        storage.compute([(terms, target)])
    else:
        inputs = storage.in_memory(terms, *factors)
    order = [*resized(tuple(range(len(shape))), dim), dim]
    output, *inputs = (
        x._replace(strides=tuple([x.strides[i] for i in order]))
        for x in (y.flipped(dim, shape[dim]) if is_reversed else y for y in (target, *inputs))
    )
    name = "prod" if keeps_only_the_last(node) else op.name
    work = Standalone(Kernel.SCAN, (int(op),), name + ", backwards" * is_reversed)
    storage.passes.append(
        Pass(work, tuple([shape[i] for i in order]), [output], inputs, 1, node.device)
    )


def _look_up_pass(
    node: Node, kernel: Kernel, table: Access, elements: Access, storage: Storage
) -> Pass:
    """Makes the pass that moves elements out of a table or, for a sum, into it."""
    (source, indices), dim, is_sum = node.operands, node.detail, kernel is Kernel.SCATTER_ADD
    axes, table_shape = (source.shape, node.shape) if is_sum else (node.shape, source.shape)
    (chosen,) = storage.in_memory(indices)
    chosen = chosen._replace(strides=expanded_strides(indices.shape, chosen.strides, axes))
    work = Standalone(kernel, (table_shape[dim], table.strides[dim]), node.op)
    table = table._replace(strides=resized(table.strides, dim, 0))
    output, read = (table, elements) if is_sum else (elements, table)
    return Pass(work, axes, [output], [read, chosen], 0, node.device)


def _plan_gather(node: Node, target: Access, storage: Storage) -> None:
    (table,) = storage.in_memory(node.operands[0])
    storage.passes.append(_look_up_pass(node, Kernel.GATHER, table, target, storage))


def _plan_scatter_add(node: Node, target: Access, storage: Storage) -> None:
    if target.dtype == node.dtype:  # or else the kernel sets every half itself
        storage.compute([(nodes.zeros_like(node, node.dtype), target)])
    if 0 not in node.operands[0].shape:
        (terms,) = storage.in_memory(_before_widening(node.operands[0]))
        storage.passes.append(_look_up_pass(node, Kernel.SCATTER_ADD, target, terms, storage))


_PLANNERS = {
    "scan": _plan_scan,
    "gather": _plan_gather,
    "scatter_add": _plan_scatter_add,
    "product": plan_product,
}


def plan_standalone(node: Node, target: Access, storage: Storage) -> None:
    """Adds the passes that write a standalone node to a new buffer."""
    if 0 not in node.shape:
        _PLANNERS[node.op](node, target, storage)
