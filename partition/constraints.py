"""What is allowed: pins, the homes of variables, lanes, and the groups of nodes that share a device."""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

from sparcel.graph.errors import PlacementError, at
from sparcel.graph.ir import Graph, Node
from sparcel.graph.ops.elementwise import broadcast_axes
from sparcel.graph.registry import OPS
from sparcel.graph.union_find import UnionFind
from sparcel.partition.distribution import Lane
from sparcel.partition.duplicate import FREE
from sparcel.partition.emitter import Duplicated, device_number
from sparcel.partition.strategy import Home


class Conflict(PlacementError):
    """Two constraints that cannot both hold. `pins` is how many of the two are pins."""

    def __init__(self, message: str, pins: int = 0) -> None:
        super().__init__(message)
        self.pins = pins


@dataclass(eq=False)
class Group:
    """Nodes that share a device, which is one of `allowed`."""

    nodes: list[Node]
    allowed: Sequence[int]
    why: str = ""  # what narrowed `allowed`


@dataclass
class Constraints:
    """Free nodes are left out; `cut` puts one wherever they are read."""

    bound: dict[str, int] = field(default_factory=dict)
    reasons: dict[str, str] = field(default_factory=dict)
    open: list[Group] = field(default_factory=list)


def is_free(node: Node) -> bool:
    """Whether any device can have its own. With its own check of fed ids, a table's device waits for no replica."""
    if node.op not in ("CheckIds", "Broadcast") or node.device or node.region or node.control:
        return node.op in FREE
    return all(value.node.op in FREE for value in node.inputs)


def constraints(duplicated: Duplicated, devices: int, homes: Mapping[str, Home]) -> Constraints:
    found, sets, members = Constraints(), _colocation(duplicated), dict[Hashable, list[Node]]()
    lane_reasons = {lane.name: _lane_reason(lane) for lane in duplicated.lanes.values()}
    for node in duplicated.graph.nodes:
        if is_free(node):
            continue
        lane = duplicated.lanes.get(node.name)
        if node.name in sets:
            members.setdefault(sets.find(node.name), []).append(node)
        elif lane and len(lane.devices) == 1 and not node.device:
            found.bound[node.name], found.reasons[node.name] = lane.devices[0], lane_reasons[lane.name]
        else:
            members[node] = [node]
    groups = [_narrowed(nodes, duplicated.lanes, devices, homes) for nodes in members.values()]
    for group in _with_their_variables(groups, duplicated.graph):
        if len(group.allowed) > 1:
            found.open.append(group)
            continue
        for node in group.nodes:
            found.bound[node.name] = group.allowed[0]
            found.reasons[node.name] = f"it is pinned{at(node.source)}" if node.device else group.why
    return found


def _colocation(duplicated: Duplicated) -> UnionFind:
    sets = UnionFind()
    for first, second in duplicated.ties:
        sets.union(first, second)
    waves = any(lane.wave for lane in duplicated.lanes.values())
    for node in duplicated.graph.nodes:
        if node.op == "Variable":  # slots stay with their variable
            lane = duplicated.lanes.get(node.name)
            sets.union(node.name, ("state", node.attrs.get("follows", node.attrs["variable"]), lane))
        elif waves and (lane := duplicated.lanes.get(node.name)) and len(lane.devices) > 1 and not node.device:
            # Micro-batches take the same way through a replica.
            sets.union(node.name, ("stage", node.name.partition("/")[2], lane.replica))
    return sets


def _lane_reason(lane: Lane) -> str:
    return f"it is part of {lane.name}, which lives there"


def _narrowed(nodes: list[Node], lanes: Mapping[str, Lane], devices: int, homes: Mapping[str, Home]) -> Group:
    """Pins and the places of variables bind. A lane binds only where nothing else does."""
    group, pinned = Group(nodes, range(devices), "there is only one device"), False
    for node in sorted(nodes, key=lambda node: not node.device):
        lane = lanes.get(node.name)
        mine: Sequence[int]
        if node.device:
            mine, why = [device_number(node.device)], f"{node.name!r} is pinned to {node.device}{at(node.source)}"
        elif node.op == "Variable" and (home := homes.get(node.attrs["variable"])):
            piece = 0 if lane is None else lane.devices[0] if home.layout == "rows" else lane.replica
            mine, why = [home.devices[piece]], f"{node.name!r} already lives on cpu:{home.devices[piece]}"
        elif node.op == "Variable" and lane:
            mine, why = lane.devices, f"its layout puts {node.name!r} on cpu:{lane.devices[0]}"
        else:
            continue
        if not (both := [device for device in mine if device in group.allowed]):
            raise Conflict(
                f"{group.why}, and {why}, but they must share a device, as a table does with its lookups, its update "
                "and its slots; drop a pin, or choose another layout",
                pinned + bool(node.device),
            )
        if len(both) < len(group.allowed):
            group.allowed, group.why, pinned = both, why, bool(node.device)
    for node in nodes:
        if len(group.allowed) > 1 and (lane := lanes.get(node.name)):
            _narrow(group, lane.devices, _lane_reason(lane))
    return group


def _narrow(group: Group, devices: Sequence[int], why: str) -> bool:
    """Whether the group can keep to `devices`, which it then does."""
    both = group.allowed if devices == group.allowed else [device for device in devices if device in group.allowed]
    if 0 < len(both) < len(group.allowed):
        group.allowed, group.why = both, why
    return bool(both)


def _with_their_variables(groups: list[Group], graph: Graph) -> list[Group]:
    """Weights do not travel: what reads or updates a variable joins it, unless something else has decided."""
    group_of = {node: group for group in groups for node in group.nodes}
    taken = {group for node, group in group_of.items() if node.op == "Variable"}
    for node, variable in _attendants(graph):
        group, home = group_of.get(node), group_of[variable]
        if group and group not in taken and len(group.allowed) > 1 and _narrow(home, group.allowed, group.why):
            home.nodes += group.nodes
            group.nodes = []
            taken.add(group)
    return [group for group in groups if group.nodes]


def _attendants(graph: Graph) -> Iterator[tuple[Node, Node]]:
    """Each node that reads a variable or a view of one, or that computes its next value, with that variable."""
    viewed: dict[Node, Node] = {}
    for node in graph.nodes:
        if node.op == "Variable" and node.outputs[0].shape:  # a step count is read everywhere
            viewed[node] = node
        elif read := [value for value in node.inputs if value.node in viewed]:
            yield node, (variable := viewed[max(read, key=lambda value: len(value.shape)).node])
            if OPS[node.op].view and node.inputs[0].node in viewed:
                viewed[node] = variable
    seen: set[Node] = set()
    for name, new in graph.updates.items():
        found = [new]
        while found:
            value = found.pop()
            if value.shape == new.shape and value.node not in seen:
                seen.add(value.node)
                yield value.node, graph[name]
                if OPS[value.node.op].axes is broadcast_axes or value.node.op == "Combine":
                    found += value.node.inputs
