"""Looks after the nodes that a fused function leaves in the graph that Dynamo is building.

Dynamo calls these functions for real as it traces, since they are marked as constant.
"""

import hashlib
import itertools
import operator
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from torch_elemwise._fusion.executable import Executable
from torch_elemwise._fusion.tape import Entry
from torch_elemwise._runtime import torch_tracing

# In a node's metadata: 0 once it has been looked at, or the call whose unfused op it is.
_CALL = "elemwise_call"
# Dynamo reads sizes and float arguments with these.
_HARMLESS = ("size", "stride", "numel", "nelement", "item")
_calls = itertools.count(1)
# The functions that graphs call, by name, each with whether it writes to a tensor.
_functions: dict[str, tuple[Executable, bool]] = {}


def _new_nodes(call: int) -> list[Node]:
    nodes = reversed(torch_tracing.dynamo_graph().nodes)
    new = list(itertools.takewhile(lambda x: x.op != "placeholder" and _CALL not in x.meta, nodes))
    for node in new:
        node.meta[_CALL] = call
    return new


def _is_tensor(node: Node) -> bool:
    return isinstance(node.meta.get("example_value"), Tensor)


def _is_abs_of_an_input(node: Node) -> bool:
    return node.target is operator.abs and not node.all_input_nodes[0].meta.get(_CALL)


def run_planned(name: str, inputs: Sequence[Any], *_: Any) -> tuple[Tensor, ...]:
    """Runs a planned function. A graph calls this in place of that function's ops."""
    return tuple(_functions[name][0].run(tuple(inputs), ""))


def _remove_unfused_ops(root: GraphModule) -> None:
    """Those of a call stay together if the function has kept one, since some may write in place."""
    for module in (x for x in root.modules() if isinstance(x, GraphModule)):
        calls: dict[int, list[Node]] = defaultdict(list)
        fused_calls: dict[int, tuple[Node, Any]] = {}
        for node in reversed(module.graph.nodes):
            calls[node.meta.pop(_CALL, 0)].append(node)
            if node.target is run_planned and node.args[2:]:
                name, inputs, unfused, call = node.args
                fused_calls[call], node.args = (node, unfused), (name, inputs)
        for call, nodes in ((call, nodes) for call, nodes in calls.items() if call):
            members = set(nodes)
            if all(node.users.keys() <= members for node in nodes if _is_tensor(node)):
                for node in (x for x in nodes if not x.users):
                    module.graph.erase_node(node)
            elif (
                call in fused_calls and _functions[str((fused := fused_calls[call][0]).args[0])][1]
            ):
                fused.target, fused.args = tuple, (fused_calls[call][1],)  # or it would write twice
        module.recompile()


@torch_tracing.constant_under_dynamo
def begin_call() -> int:
    _new_nodes(0)
    torch_tracing.finish_dynamo_graph_with(_remove_unfused_ops)
    return next(_calls)


def register(executable: Executable, tape: Sequence[Entry], *rest: Any) -> str:
    """Gives the name under which `run_planned` finds a function, which follows from its tape.

    A call of it is then one node, which takes the unfused results and the call's number as well.
    """
    name = hashlib.sha256(repr((tape, rest)).encode()).hexdigest()[:32]
    _functions.setdefault(name, (executable, any(entry.returns == "written" for entry in tape)))
    torch.compiler.allow_in_graph(run_planned)
    return name


@torch_tracing.constant_under_dynamo
def claim_new_nodes(call: int) -> None:
    _new_nodes(call)


@torch_tracing.constant_under_dynamo
def has_hidden_ops(has_written: bool) -> bool:
    """Whether Dynamo has recorded work on tensors that it did not show to our mode.

    It does so for an autograd.Function, for control flow, and for a few functions of PyTorch's.
    """
    readers = [node for node in _new_nodes(0) if any(map(_is_tensor, node.all_input_nodes))]
    # Python's abs() stays an op of its own, and the program takes its result as an input. But it
    # would come before the program's write to an argument.
    is_stale = has_written and any(_is_abs_of_an_input(node) for node in readers)
    return is_stale or any(node.target not in (*_HARMLESS, operator.abs) for node in readers)
