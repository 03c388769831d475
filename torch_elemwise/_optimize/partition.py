"""Groups the nodes that can be fused, in one walk over the graph.

A node joins the open groups that it reads. A group stays open until something outside it reads one
of its values, or until anything else is mutated. So it can run where its last node stood, and no
cycle can arise, whatever lies between a residual connection's two ends.

Nothing that touches memory may move past a write. So a group that holds one takes the members that
follow even if they do not read it, and closes at any other node that reads a tensor.
"""

import math
from collections.abc import Container, Sequence

from torch.fx import Node

from torch_elemwise._optimize.memory import ignores_memory, is_view


def partition(
    nodes: Sequence[Node],
    members: Container[Node],
    barriers: Container[Node],
    stored: Container[Node],
    most_nodes: float = math.inf,
) -> list[list[Node]]:
    """Gives the groups of `members` in the order in which they run, each in the graph's order.

    `barriers` are the nodes, members or not, that may mutate what others see. What reads a
    `stored` node is not in that node's group, and so is linked to it in autograd.
    """
    position = {node: i for i, node in enumerate(nodes)}
    last_use = {x: position[node] for node in nodes[:-1] for x in node.all_input_nodes}

    def last_read(node: Node) -> int:
        """Gives the last position at which a node, or the tensor that it aliases, is read."""
        base = node.all_input_nodes[:1] if node in barriers or is_view(node) else []
        return max(last_use.get(x, -1) for x in (node, *base))

    groups: dict[Node, list[Node]] = {}  # each is known by its first node
    opened: set[Node] = set()
    writer: list[Node] = []  # the last group with a write
    writer_is_read_until = -1
    for node in nodes:
        sources = [x for x in node.all_input_nodes if x in groups]
        feeding = {groups[x][0]: groups[x] for x in sources}
        if node not in members:
            opened -= feeding.keys()
            if node in barriers or (writer and writer[0] in opened and not ignores_memory(node)):
                opened.clear()
            continue
        opened -= {groups[x][0] for x in sources if x in stored}
        if writer and writer[0] in opened:
            feeding[writer[0]] = writer
            if position[node] > writer_is_read_until:
                opened.clear()
        joined = [group for first, group in feeding.items() if first in opened]
        opened -= feeding.keys()
        if sum(map(len, joined)) >= most_nodes:
            joined = []
        merged = max(joined, key=len, default=[])
        for other in (group for group in joined if group is not merged):
            merged += other
            groups.update(dict.fromkeys(other, merged))
        merged.append(node)
        groups[node] = merged
        if node in barriers or merged is writer:
            opened.clear()
            if merged is writer:
                writer_is_read_until = max(writer_is_read_until, last_read(node))
            else:
                writer, writer_is_read_until = merged, max(map(last_read, merged))
        opened.add(merged[0])
    distinct = {group[0]: group for group in groups.values()}
    ordered = [sorted(group, key=position.__getitem__) for group in distinct.values()]
    return sorted(ordered, key=lambda group: position[group[-1]])
