"""A device for every node: first what is allowed (pins, lanes, homes, colocation), then what is cheapest."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from sparcel.graph.errors import PlacementError, at
from sparcel.graph.ir import Node, Value
from sparcel.partition import costs
from sparcel.partition.devices import Hardware
from sparcel.partition.duplicate import FREE
from sparcel.partition.emitter import Duplicated, device_number
from sparcel.partition.problem import Problem, solve
from sparcel.partition.strategy import Home


@dataclass(frozen=True)
class Group:
    """Nodes that share a device, which is one of `allowed`."""

    nodes: list[Node]
    allowed: frozenset[int]


class UnionFind:
    def __init__(self) -> None:
        self._parent: dict[object, object] = {}

    def find(self, item: object) -> object:
        while (parent := self._parent.get(item, item)) != item:
            self._parent[item] = self._parent.get(parent, parent)
            item = parent
        return item

    def union(self, first: object, second: object) -> None:
        self._parent[self.find(first)] = self.find(second)


def place(
    duplicated: Duplicated, types: costs.Sizes, hardware: Hardware, homes: Mapping[str, Home], objective: str
) -> dict[str, int]:
    """Sources that are free to have anywhere are left out; `cut` puts one wherever they are read."""
    groups = colocation_groups(duplicated, hardware, homes)
    if all(len(group.allowed) == 1 for group in groups):
        return {node.name: device for group in groups for device in group.allowed for node in group.nodes}
    nodes = [node for node in duplicated.graph.nodes if node.op not in FREE]
    solution = solve(_problem(duplicated, nodes, groups, types, hardware), objective)
    return {node.name: int(device) for node, device in zip(nodes, solution.device, strict=True)}


def colocation_groups(duplicated: Duplicated, hardware: Hardware, homes: Mapping[str, Home]) -> list[Group]:
    nodes, sets = [node for node in duplicated.graph.nodes if node.op not in FREE], UnionFind()
    for first, second in duplicated.ties:
        sets.union(first, second)
    for node in nodes:
        lane = duplicated.lanes.get(node.name)
        if node.op == "Variable":  # slots stay with their variable
            sets.union(node.name, ("state", node.attrs.get("follows", node.attrs["variable"]), lane))
        elif lane and len(lane.devices) > 1 and not node.device:  # micro-batches take the same way through a replica
            sets.union(node.name, ("stage", node.name.partition("/")[2], lane.replica))
    members: dict[object, list[Node]] = {}
    for node in nodes:
        members.setdefault(sets.find(node.name), []).append(node)
    everywhere = frozenset(range(len(hardware.devices)))
    return [Group(group, _allowed(group, duplicated, everywhere, homes)) for group in members.values()]


def _allowed(
    group: list[Node], duplicated: Duplicated, everywhere: frozenset[int], homes: Mapping[str, Home]
) -> frozenset[int]:
    """Pins and the places of variables bind. A lane binds only where nothing else does."""
    allowed, reason = everywhere, ""
    for node in group:
        lane = duplicated.lanes.get(node.name)
        if node.device:
            mine, why = [device_number(node.device)], f"{node.name!r} is pinned to {node.device}{at(node.source)}"
        elif node.op == "Variable" and (home := homes.get(node.attrs["variable"])):
            piece = 0 if lane is None else lane.devices[0] if home.layout == "rows" else lane.replica
            mine, why = [home.devices[piece]], f"{node.name!r} already lives on cpu:{home.devices[piece]}"
        elif node.op == "Variable" and lane:
            mine, why = list(lane.devices), f"its layout puts {node.name!r} on cpu:{lane.devices[0]}"
        else:
            continue
        if allowed.isdisjoint(mine):
            raise PlacementError(
                f"{reason}, and {why}, but they must share a device, as a table does with its lookups, its update "
                "and its slots; drop a pin, or choose another layout"
            )
        allowed, reason = allowed.intersection(mine), why if len(mine) < len(allowed) else reason
    for node in group:
        if (lane := duplicated.lanes.get(node.name)) and len(allowed) > 1:
            allowed = allowed.intersection(lane.devices) or allowed
    return allowed


def _problem(
    duplicated: Duplicated, nodes: list[Node], groups: list[Group], types: costs.Sizes, hardware: Hardware
) -> Problem:
    count, task = len(hardware.devices), {node: k for k, node in enumerate(nodes)}
    times = np.full((len(nodes), count), np.inf)
    for group in groups:
        allowed = list(group.allowed)
        for node in group.nodes:
            times[task[node], allowed] = costs.seconds(node, types, hardware)
    readers: dict[Value, list[int]] = {}
    for node in nodes:
        for value in node.inputs:
            if value.node in task:
                readers.setdefault(value, []).append(task[node])
    links = [[hardware.link(source, target) for target in range(count)] for source in range(count)]
    return Problem(
        times,
        [(task[value.node], consumers, costs.nbytes(types[value])) for value, consumers in readers.items()],
        latency=[[link.latency for link in row] for row in links],
        bandwidth=[[link.bandwidth for link in row] for row in links],
        memory=[costs.nbytes(types[node.outputs[0]]) if node.op == "Variable" else 0 for node in nodes],
        capacity=[np.inf if device.memory is None else device.memory for device in hardware.devices],
        groups=[[task[node] for node in group.nodes] for group in groups if len(group.nodes) > 1],
    )
