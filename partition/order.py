"""The one order that all devices' programs follow.

A node's stage is the number of hops between devices before it, plus its micro-batch. So what a device sends at
one stage can share a message, and micro-batches overlap:

    stage    0      1      2      3
    cpu:0    f0     f1     b0     b1
    cpu:1           g0     g1

Products and lookups run at their first stage, while messages travel. Light work waits for its readers, and joins
their loop. If devices have like work after unlike numbers of hops, they would take turns at it. So in a `late` order,
every node runs at its last stage.

A conditional or a loop stays in one piece: it is ordered as one item among its neighbours, and then within itself.
"""

from collections.abc import Mapping, Sequence

from sparcel.graph.alignment import REDUCTIONS
from sparcel.graph.ir import Node
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS
from sparcel.partition.regions import MARKS, Construct, Region, enclosing

Item = Node | Construct
Stage = tuple[int, int]
_LIGHT = (*REDUCTIONS, "Reshape", "Scatter", "Unslice")  # besides the element-wise ops


def global_order(
    nodes: Sequence[Node], placement: Mapping[str, int], waves: Mapping[str, int], late: bool
) -> tuple[list[Node], dict[Node, Stage]]:
    """The nodes in order, and each one's stage within its region."""
    before: dict[Item, dict[Item, None]] = {}
    items: dict[Region, list[Item]] = {}
    marks: dict[Construct, list[Node]] = {}
    for node in nodes:
        levels = _levels(node)
        for region, item in levels.items():
            if item not in before:
                before[item] = {}
                items.setdefault(region, []).append(item)
        if node.op in MARKS:
            marks.setdefault(node.attrs["construct"], []).append(node)
        for other in (*(value.node for value in node.inputs), *node.control):
            if other.region in levels:
                before[levels[other.region]][other.attrs["construct"] if other.op in MARKS else other] = None
    stages = _stages(before, placement, waves, late)

    def ordered(region: Region) -> list[Node]:
        found: list[Node] = []
        for item in sorted(items.get(region, ()), key=stages.__getitem__):
            found += [item] if isinstance(item, Node) else [*ordered((item, 0)), *ordered((item, 1)), *marks[item]]
        return found

    order = ordered(None)
    return order, {node: stages[node.attrs["construct"] if node.op in MARKS else node] for node in order}


def _levels(node: Node) -> dict[Region, Item]:
    """What stands for a node in its own region, and in each around it."""
    if node.region is None and node.op not in MARKS:
        return {None: node}
    own: dict[Region, Item] = {node.region: node}
    return own | {construct.region: construct for construct in enclosing(node)}


def _stages(
    before: Mapping[Item, Mapping[Item, None]], placement: Mapping[str, int], waves: Mapping[str, int], late: bool
) -> dict[Item, Stage]:
    """A construct is on no one device, so there is a hop into it and one out of it."""
    device = {item: placement[item.name] if isinstance(item, Node) else item for item in before}
    hops: dict[Item, int] = {}
    wave: dict[Item, int] = {}
    waiting = list(before)[::-1]
    while waiting:
        item = waiting[-1]
        if missing := [other for other in before[item] if other not in hops]:
            waiting += missing
            continue
        here = device[waiting.pop()]
        hops[item] = max([hops[other] + (device[other] != here) for other in before[item]], default=0)
        wave[item] = max([waves.get(item.name, 0), *[wave[other] for other in before[item]]])
    if late:
        latest = dict.fromkeys(hops, max(hops.values(), default=0))
        for item in reversed(hops):
            for other in before[item]:
                latest[other] = min(latest[other], latest[item] - (device[other] != device[item]))
        hops = latest
    return _put_off({item: (hops[item] + wave[item], wave[item]) for item in before}, before, device)


def _put_off(
    first: Mapping[Item, Stage], before: Mapping[Item, Mapping[Item, None]], device: Mapping[Item, object]
) -> dict[Item, Stage]:
    """A light node moves to its first reader's stage, but no further than its device has come where it is written."""
    stages, reached, limits, wanted = dict(first), dict[object, Stage](), dict[Item, Stage](), dict[Item, Stage]()
    for item, stage in first.items():
        if isinstance(item, Node):
            track = device[item], item.region, stage[1]
            reached[track] = max(stage, reached.get(track, stage))
            if item.op in _LIGHT or OPS[item.op].axes is broadcast_axes:
                limits[item] = reached[track]
        for other in before[item]:
            if device[other] != device[item]:
                wanted[other] = first[other]
    for item in reversed(stages):
        if item in limits and item in wanted:
            stages[item] = min(limits[item], wanted[item])
        for other in before[item]:
            wanted[other] = min(stages[item], wanted.get(other, stages[item]))
    return stages
