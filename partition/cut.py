"""Cut a placed graph into one straight program for each device.

All programs follow one global order in which every Send comes before its Recv, and a Send never blocks.
So no plan can deadlock. Values that go between the same two devices at the same stage share one message.
"""

from collections import defaultdict
from collections.abc import Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sparcel.graph.ir import Graph, Node, Value, add_node, copy_node, rebuild, unused
from sparcel.graph.types import type_of
from sparcel.partition.constraints import is_free
from sparcel.partition.order import global_order
from sparcel.partition.regions import MARKS, Construct, around, enclosing, predicates


def settle_sources(graph: Graph, placement: Mapping[str, int]) -> tuple[Graph, dict[str, int]]:
    """Give each device its own copy of every free node that it reads."""
    placement, settled, shared = dict(placement), dict[tuple[Node, int], Value](), set[Node]()
    free = set(filter(is_free, graph.nodes))
    read = [(value.node, node) for node in graph.nodes for value in node.inputs if value.node in free]
    read += [(value.node, graph[name]) for name, value in graph.updates.items() if value.node in free]
    for node, reader in sorted(read, key=lambda pair: pair[1] in free):  # a check gets its device before its inputs
        device = placement.setdefault(reader.name, 0)
        if placement.setdefault(node.name, device) != device:
            shared.add(node)

    def local(new: Graph, node: Node, device: int) -> Value:
        if placement[node.name] == device:
            return new[node.name].outputs[0]
        if (node, device) not in settled:
            name, inputs = unused(f"{node.name}/on_{device}", graph), [local(new, v.node, device) for v in node.inputs]
            settled[node, device], placement[name] = copy_node(new, node, inputs, name=name).outputs[0], device
        return settled[node, device]

    def rewrite(new: Graph, node: Node, inputs: list[Value]) -> Sequence[Value] | None:
        if not any(value.node in shared for value in node.inputs):
            return None
        pairs, device = zip(node.inputs, inputs, strict=True), placement[node.name]
        inputs = [local(new, old.node, device) if old.node in shared else value for old, value in pairs]
        return copy_node(new, node, inputs, control=[new[before.name] for before in node.control]).outputs

    new = graph
    if shared:
        new = rebuild(graph, rewrite)
        new.updates |= {k: local(new, v.node, placement[k]) for k, v in graph.updates.items() if v.node in shared}
    return new, {node.name: placement.get(node.name, 0) for node in new.nodes}


@dataclass(eq=False)
class _Message:
    source: int
    target: int
    key: int
    last: Node  # it leaves after this node
    values: list[Value] = field(default_factory=list)  # none, if it only says that a node has run


def cut(
    graph: Graph, placement: Mapping[str, int], waves: Mapping[str, int], devices: int, late: bool = False
) -> list[Graph]:
    """Each subgraph's outputs are those of the graph's that lie on its device, in order."""
    guards, placement = _guards(graph, placement)
    order, stage = global_order([*graph.nodes, *guards], placement, waves, late)
    messages = _messages(graph, order, stage, placement)
    leaving: dict[Node, list[_Message]] = {}
    for message in dict.fromkeys(messages.values()):
        leaving.setdefault(message.last, []).append(message)
    graphs, local = [Graph() for _ in range(devices)], [dict[Value, Value]() for _ in range(devices)]
    made: dict[Node | _Message, Node] = {}

    def arrival(node: Node, device: int) -> Node:
        """The node of a device's own after which it has what it needs of `node`."""
        if placement[node.name] == device:
            return made[node]
        message = messages[node, device]
        if message not in made:
            attrs = {"peer": message.source, "key": message.key, "types": tuple(map(type_of, message.values))}
            name = unused(f"recv_{message.key}", graph)
            made[message] = add_node(graphs[device], "Recv", (), attrs, name=name, region=node.region)
            local[device].update(zip(message.values, made[message].outputs, strict=True))
        return made[message]

    def on(device: int, value: Value) -> Value:
        if value not in local[device]:
            arrival(value.node, device)
        return local[device][value]

    for node in order:
        device = placement[node.name]
        inputs = [on(device, value) for value in node.inputs]
        made[node] = copy_node(graphs[device], node, inputs, control=[arrival(other, device) for other in node.control])
        local[device].update(zip(node.outputs, made[node].outputs, strict=True))
        for message in leaving.get(node, ()):
            values = [local[message.source][value] for value in message.values]
            name, attrs = unused(f"send_{message.key}", graph), {"peer": message.target, "key": message.key}
            add_node(graphs[message.source], "Send", values, attrs, name=name, region=node.region)
    for name, value in graph.updates.items():
        graphs[placement[name]].updates[name] = on(placement[name], value)
    for value in graph.outputs:
        graphs[placement[value.node.name]].outputs.append(on(placement[value.node.name], value))
    return graphs


def _guards(graph: Graph, placement: Mapping[str, int]) -> tuple[list[Node], dict[str, int]]:
    """Nodes that bring a construct's predicate to each device with a part in it, and the placement with them.

    In each round of a loop, a device waits for word from all that it sends to, so that it cannot run far ahead.
    """
    inside = [node for node in graph.nodes if node.region or node.op in MARKS]
    last = {node.attrs["construct"]: node for node in inside if node.op in MARKS}
    marks = {(construct, placement[node.name]): last[construct] for node in inside for construct in enclosing(node)}
    marks |= {(node.attrs["construct"], placement[node.name]): node for node in inside if node.op in MARKS}
    reads = [(value.node, placement[node.name]) for node in inside for value in node.inputs]
    reads += [(value.node, device) for (_, device), mark in marks.items() for value in predicates(mark)]
    added, placement, silent = Graph(), dict(placement), _silent(reads, placement)

    def add(op: str, device: int, mark: Node, inputs: Sequence[Value], **changes: Any) -> Node:
        name = unused(f"{mark.attrs['construct'].name}/{op.lower()}_{device}", graph)
        node = copy_node(added, mark, inputs, op=op, name=name, **changes)
        placement[node.name] = device
        return node

    for (construct, device), mark in marks.items():
        ticks = [add("Tick", other, mark, (), attrs={}, region=(construct, 0)) for other in silent[construct, device]]
        add("Guard", device, mark, predicates(mark), control=ticks)
    return added.nodes, placement


def _silent(
    reads: Sequence[tuple[Node, int]], placement: Mapping[str, int]
) -> Mapping[tuple[Construct, int], Collection[int]]:
    """For each loop and device, the devices that read from it there and do not answer in every round."""
    inside = ((maker.region, placement[maker.name], reader) for maker, reader in reads if maker.region)
    crossing = dict.fromkeys((region, source, reader) for region, source, reader in inside if source != reader)
    found = defaultdict[tuple[Construct, int], dict[int, None]](dict)
    for region, source, reader in crossing:
        for loop in around(region):
            if loop.is_loop and ((loop, 0), reader, source) not in crossing:
                found[loop, source][reader] = None
    return found


def _messages(
    graph: Graph, order: Sequence[Node], stage: Mapping[Node, Hashable], placement: Mapping[str, int]
) -> dict[tuple[Node, int], _Message]:
    """The message that takes a node's outputs, or only word that it has run, to each other device that needs it."""
    needs: dict[Node, dict[int, dict[Value, None]]] = {node: {} for node in order}
    for node in order:
        device = placement[node.name]
        for value in node.inputs:
            needs[value.node].setdefault(device, {})[value] = None
        for before in node.control:
            needs[before].setdefault(device, {})
    for name, value in graph.updates.items():
        needs[value.node].setdefault(placement[name], {})[value] = None
    shared: dict[Hashable, _Message] = {}
    messages, last_marks = {}, {node.attrs["construct"]: node for node in order if node.op in MARKS}
    for node in order:
        source = placement[node.name]
        for target, values in needs[node].items():
            if target != source:
                key = (source, target, node.region, stage[node])
                if key not in shared:
                    shared[key] = _Message(source, target, len(shared), node)
                messages[node, target] = message = shared[key]
                message.last = last_marks[node.attrs["construct"]] if node.op in MARKS else node
                message.values += values
    return messages
