"""What a step should cost: a simulation of the devices' programs, with their transfers and waits."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from sparcel.graph.ir import Graph, Value, results
from sparcel.graph.memory import applied_in_place, last_uses, owners
from sparcel.graph.types import Type
from sparcel.partition import costs
from sparcel.partition.devices import Hardware


@dataclass(frozen=True)
class Estimate:
    """`memory` is each device's peak in bytes; `bytes_sent` is the sum over all devices, for one step."""

    step_seconds: float
    memory: Mapping[str, int]
    bytes_sent: int


def estimate(subgraphs: Sequence[Graph], expected: Mapping[str, Sequence[Type]], hardware: Hardware) -> Estimate:
    """`expected` gives the likely output types of the placed graph's nodes, by name."""
    types: dict[Value, Type] = {}
    clocks, positions, sent = [0.0] * len(subgraphs), [0] * len(subgraphs), 0
    arrivals: dict[int, tuple[float, list[Type]]] = {}
    runnable = list(range(len(subgraphs)))
    while runnable:
        device = runnable.pop()
        nodes = subgraphs[device].nodes
        while positions[device] < len(nodes):
            node = nodes[positions[device]]
            if node.op == "Recv":
                if node.attrs["key"] not in arrivals:
                    break
                time, carried = arrivals[node.attrs["key"]]
                clocks[device] = max(clocks[device], time) + hardware.host(0).op_seconds * (1 + len(carried))
                types.update(zip(node.outputs, carried, strict=True))
            elif node.op == "Send":
                carried, link = [types[value] for value in node.inputs], hardware.link(device, node.attrs["peer"])
                size = sum(map(costs.nbytes, carried))
                clocks[device] += hardware.host(0).op_seconds * (1 + len(carried)) + size / link.bandwidth
                arrivals[node.attrs["key"]], sent = (clocks[device] + link.latency, carried), sent + size
                runnable.append(node.attrs["peer"])
            else:
                types.update(zip(node.outputs, expected.get(node.name, ()), strict=True))
                clocks[device] += costs.seconds(node, types, hardware)
            positions[device] += 1
    memory = {device.name: peak_memory(graph, types) for device, graph in zip(hardware.devices, subgraphs, strict=True)}
    return Estimate(max(clocks), memory, sent)


def peak_memory(graph: Graph, types: costs.Sizes) -> int:
    owner, in_place = owners(graph.nodes), applied_in_place(graph.nodes, graph.updates, graph.outputs)
    resident = [node.outputs[0] for node in graph.nodes if node.op == "Variable"]
    free = {
        *resident,
        *(value for node in graph.nodes if node.op in ("SparseApply", "Const") for value in node.outputs),
    }
    steps = [([owner[v] for v in node.inputs], [v for v in node.outputs if owner[v] is v]) for node in graph.nodes]
    kept = [owner[value] for value in (*results(graph), *(v for node in in_place for v in node.inputs))]
    live = peak = 0
    for (_, made), dying in zip(steps, last_uses(steps, kept), strict=True):
        live += sum(costs.nbytes(types[value]) for value in made if value not in free)
        peak = max(peak, live)
        live -= sum(costs.nbytes(types[value]) for value in dying if value not in free)
    constants = sum(node.attrs["value"].nbytes for node in graph.nodes if node.op == "Const")
    return peak + constants + sum(costs.nbytes(types[value]) for value in resident)
