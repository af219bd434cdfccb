"""A plan as a file: its graphs, and the estimates and reasons as they were when it was made."""

import math
import os
from typing import Any

from sparcel.graph.codec import encode_graph, verified_graph, write_document
from sparcel.graph.ir import every_node
from sparcel.partition.description import description_text, parse_description
from sparcel.partition.estimate import SavedForecast
from sparcel.partition.explanation import overview
from sparcel.partition.footprint import PARTS, Footprint, Item
from sparcel.partition.plan import Plan, find_homes, homes_in
from sparcel.partition.rationale import Choice, Option, Rationale
from sparcel.partition.simulator import Simulation, Span
from sparcel.partition.strategy import LAYOUTS, Candidate


def write_plan(plan: Plan, path: str | os.PathLike[str]) -> None:
    simulation, rationale, candidate = plan._forecast.simulation, plan._rationale, plan._candidate
    body = {
        "cluster": description_text(plan._hardware),
        "graph": encode_graph(plan.graph),
        "subgraphs": [encode_graph(graph) for graph in plan.subgraphs.values()],
        "placement": plan.placement,
        "shards": candidate.devices,
        "replicas": int(candidate.replicas),
        "pieces": int(candidate.pieces),
        "layouts": candidate.layouts,
        "paths": list(plan.layouts),
        "notes": plan._notes,
        "seconds": simulation.seconds,
        "spans": simulation.spans,
        "messages": [(key, *message) for key, message in simulation.messages.items()],
        "memory": [(footprint.parts, footprint.largest) for footprint in plan._forecast.footprints],
        **rationale._asdict(),
    }
    write_document(path, "plan", body)


def decode_plan(body: dict[str, Any]) -> Plan:
    """For `read_document`, which turns what this raises into a FormatError."""
    hardware = parse_description(body["cluster"])
    names = [device.name for device in hardware.devices]
    layouts = {_text(name): LAYOUTS[LAYOUTS.index(layout)] for name, layout in body["layouts"].items()}
    numbers = range(len(names))
    shards, replicas = (numbers.index(body[key] - 1) + 1 for key in ("shards", "replicas"))
    plan = Plan(
        graph=verified_graph(body["graph"]),
        placement={_text(node): _text(device) for node, device in body["placement"].items()},
        subgraphs=dict(zip(names, map(verified_graph, body["subgraphs"]), strict=True)),
        layouts={path: layouts[path] for path in body["paths"]},
        _candidate=Candidate(shards, replicas, int(_number(body["pieces"])), layouts),
        _hardware=hardware,
        _forecast=SavedForecast(
            Simulation(
                _number(body["seconds"]),
                [[Span(_text(n), _text(op), _number(a), _number(b)) for n, op, a, b in mine] for mine in body["spans"]],
                {int(key): (numbers[a], numbers[b], _number(size)) for key, a, b, size in body["messages"]},
            ),
            [_footprint(*footprint) for footprint in body["memory"]],
        ),
        _notes=tuple(map(_text, body["notes"])),
        _rationale=Rationale(
            _text(body["why"]),
            {name: _text(reason) for name, reason in body["reasons"].items()},
            {name: _choice(*body["choices"][name]) for name in layouts},
            [Option(_text(what), _number(seconds), _text(status)) for what, seconds, status in body["options"]],
        ),
    )
    if not {*plan.placement.values()} <= {*names} or any(node.name not in plan.placement for node in plan.graph.nodes):
        raise ValueError("a node is on none of the plan's devices")
    _check_messages(plan)
    find_homes(plan._candidate, [plan.graph])
    homes_in(plan), overview(plan)  # these read every part, and so fail now if the parts do not agree
    return plan


def _check_messages(plan: Plan) -> None:
    found = [(device, node) for device, graph in enumerate(plan.subgraphs.values()) for node in every_node(graph)]
    sent = {(node.attrs["key"], device, node.attrs["peer"]) for device, node in found if node.op == "Send"}
    if sent != {(node.attrs["key"], node.attrs["peer"], device) for device, node in found if node.op == "Recv"}:
        raise ValueError("what its devices send is not what they receive")


def _footprint(parts: dict[str, Any], largest: Any) -> Footprint:
    items = [Item(_number(size), _text(kind), _text(name), line and _text(line)) for size, kind, name, line in largest]
    return Footprint({kind: _number(parts[kind]) for kind in PARTS}, items)


def _choice(why: Any, costs: dict[str, Any]) -> Choice:
    return Choice(
        _text(why),
        {
            name: (_number(costs[name][0]), None if costs[name][1] is None else _number(costs[name][1]))
            for name in LAYOUTS
        },
    )


def _text(value: Any) -> str:
    if not isinstance(value, str):
        raise ValueError(f"{value!r} should be text")
    return value


def _number(value: Any) -> Any:
    if type(value) not in (int, float) or not 0 <= value < math.inf:
        raise ValueError(f"{value!r} should be a number of at least 0")
    return value
