"""The planner: build each candidate, and keep the cheapest that fits. A plan depends on its arguments alone."""

from collections.abc import Mapping, Sequence

from sparcel.graph.errors import PlacementError, at
from sparcel.graph.ir import Graph, Value
from sparcel.graph.simplify import simplify
from sparcel.partition import costs
from sparcel.partition.aggregate import aggregate
from sparcel.partition.candidates import candidates
from sparcel.partition.cut import cut, settle_sources
from sparcel.partition.devices import Hardware, format_bytes
from sparcel.partition.duplicate import duplicate
from sparcel.partition.estimate import estimate
from sparcel.partition.notes import notes
from sparcel.partition.place import place
from sparcel.partition.plan import Plan
from sparcel.partition.regions import close_regions, closed_placement, open_regions
from sparcel.partition.strategy import Candidate, Home, Strategy

# A later candidate has to win by this much, so that noise in the costs does not overturn the usual plan.
_MARGIN, _MARGIN_SECONDS = 0.9, 2e-4


def make_plan(
    graph: Graph,
    hardware: Hardware,
    strategy: Strategy,
    homes: Mapping[str, Home] | None = None,
    outputs: Sequence[Value] | None = None,
) -> Plan:
    """`homes` says where variables already live; `outputs` stands in for the graph's own."""
    graph, homes = simplify(open_regions(graph, outputs)), homes or {}
    _check_pins(graph, hardware)
    best, refusals = None, []
    for candidate in candidates(graph, len(hardware.devices), strategy, homes):
        try:
            plan = _build(graph, candidate, hardware, strategy, homes)
        except PlacementError as refusal:
            refusals.append(refusal)
            continue
        if best is None or plan.estimate.step_seconds < _MARGIN * best.estimate.step_seconds - _MARGIN_SECONDS:
            best = plan
    if best is None:
        raise refusals[0]
    return best


def _check_pins(graph: Graph, hardware: Hardware) -> None:
    names = [device.name for device in hardware.devices]
    for node in graph.nodes:
        if node.device and node.device not in names:
            raise PlacementError(
                f"node {node.name!r} is pinned to {node.device!r}, "
                f"but the devices are {names[0]} to {names[-1]}{at(node.source)}"
            )


def _build(
    graph: Graph, candidate: Candidate, hardware: Hardware, strategy: Strategy, homes: Mapping[str, Home]
) -> Plan:
    duplicated = aggregate(duplicate(graph, candidate))
    chosen = place(duplicated, costs.expected_types(duplicated.graph), hardware, homes, strategy.objective)
    placed, placement = settle_sources(duplicated.graph, chosen)
    subgraphs = cut(placed, placement, {name: lane.wave for name, lane in duplicated.lanes.items()}, candidate.devices)
    types = costs.expected_types(placed)
    cost = estimate(subgraphs, {node.name: [types[value] for value in node.outputs] for node in placed.nodes}, hardware)
    for device in hardware.devices:
        if device.memory is not None and cost.memory[device.name] > device.memory:
            needed, available = format_bytes(cost.memory[device.name]), format_bytes(device.memory)
            raise PlacementError(f"{device.name} needs {needed} and has {available}; add devices or memory")
    names = [device.name for device in hardware.devices]
    shown = [node.name for node in graph.nodes if node.op == "Variable" and "follows" not in node.attrs]
    return Plan(
        graph=close_regions(placed),
        placement={name: names[device] for name, device in closed_placement(placed, placement).items()},
        subgraphs=dict(zip(names, map(close_regions, subgraphs), strict=True)),
        layouts={name: candidate.layouts[name] for name in shown},
        estimate=cost,
        _candidate=candidate,
        _notes=notes(graph, duplicated.fallbacks),
    )
