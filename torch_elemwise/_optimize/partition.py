"""Groups pointwise nodes, in one walk over the graph.

A group stays open until something outside it reads one of its values, or until anything is
mutated. So it can run where its last node stood, and no cycle can arise, whatever lies between a
residual connection's two ends.
"""

from collections.abc import Container, Iterable, Sequence

from torch.fx import Node


def partition(
    nodes: Sequence[Node],
    members: Container[Node],
    barriers: Container[Node],
    returned: Container[Node],
) -> Iterable[list[Node]]:
    """Each group is in the graph's order. `barriers` are the other nodes that may mutate.

    What reads a `returned` node is not in that node's group, and so is linked to it in autograd.
    """
    position = {node: i for i, node in enumerate(nodes)}
    groups: dict[Node, list[Node]] = {}
    closed: set[Node] = set()  # the first nodes of groups
    last_barrier = -1
    for node in nodes:
        feeding = {groups[x][0]: groups[x] for x in node.all_input_nodes if x in groups}
        if node not in members:
            closed.update(feeding)
            last_barrier = position[node] if node in barriers else last_barrier
            continue
        closed.update(groups[x][0] for x in node.all_input_nodes if x in groups and x in returned)
        joined = [
            group
            for first, group in feeding.items()
            if first not in closed and position[group[-1]] > last_barrier
        ]
        merged = max(joined, key=len, default=[])
        for other in (group for group in joined if group is not merged):
            merged += other
            groups.update(dict.fromkeys(other, merged))
        merged.append(node)
        groups[node] = merged
    distinct = {group[0]: group for group in groups.values()}
    return [sorted(group, key=position.__getitem__) for group in distinct.values()]
