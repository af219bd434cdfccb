"""What the page shows of a plan, as plain values for JSON."""

from __future__ import annotations

import linecache
import math
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from sparcel.graph.errors import printable
from sparcel.partition import insight
from sparcel.partition.report.listing import Listing, Timeline, opened

if TYPE_CHECKING:
    from sparcel.partition.plan import Plan

_TRAFFIC_ROWS, _LINES = 8, 12


def content(plan: Plan, measured: Timeline, caveat: str | None, room: int) -> dict[str, Any]:
    """Devices' nodes are included, from the first on, while they number at most `room`."""
    estimated, parts = insight.timeline(plan), insight.memory_parts(plan)
    nodes, sources = Listing(plan, estimated, room), {node.name: node.source for node, _ in opened(plan.graph)}
    return {
        "stepSeconds": plan.estimate.step_seconds,
        "bytesSent": plan.estimate.bytes_sent,
        "replicas": plan._candidate.replicas,
        "pieces": plan._candidate.pieces,
        "nodeCount": len(sources),
        "advice": [printable(line) for line in dict.fromkeys([*insight.advice(plan), *plan._notes])],
        "devices": [
            {
                "name": device.name,
                "host": printable(device.host),
                "limit": device.memory,
                "peak": plan.estimate.memory[device.name],
                "resident": parts[device.name]["variables"] + parts[device.name]["slots"],
                "items": nodes.items.get(device.name),
            }
            for device in plan._hardware.devices
        ],
        "nodes": nodes.rows,
        "texts": [printable(text) for text in nodes.texts],
        "estimated": nodes.spans(estimated),
        "measured": nodes.spans(measured),
        "caveat": caveat and printable(caveat),
        "traffic": _traffic(plan),
        "lines": _costliest_lines(estimated, sources, nodes),
        "code": _code({source for source in sources.values() if source}),
        "variables": _variables(plan),
    }


def _traffic(plan: Plan) -> dict[str, Any]:
    """A matrix of devices or, when they are many, of runs of devices."""
    names = list(plan.subgraphs)
    size = math.ceil(len(names) / _TRAFFIC_ROWS)
    runs = [names[start : start + size] for start in range(0, len(names), size)]
    row = {name: k // size for k, name in enumerate(names)}
    matrix = [[0] * len(runs) for _ in runs]
    for (source, target), sent in insight.traffic(plan).items():
        matrix[row[source]][row[target]] += sent
    labels = [run[0] if len(run) == 1 else f"{run[0]}-{run[-1].rpartition(':')[2]}" for run in runs]
    return {"labels": labels, "bytes": matrix}


def _costliest_lines(timeline: Timeline, sources: Mapping[str, str | None], nodes: Listing) -> list[list[Any]]:
    """Each with its share of the time, and the number of its slowest node. Work with no line has an empty one."""
    seconds, slowest = defaultdict[str, float](float), dict[str, tuple[float, int]]()
    for device, spans in timeline.items():
        for name, op, start, stop in spans:
            if stop > start and (name in sources or op == "Commit"):
                source = sources.get(name) or ""
                seconds[source] += stop - start
                if name in nodes.by_name.get(device, ()):
                    slowest[source] = max(slowest.get(source, (0, 0)), (stop - start, nodes.by_name[device][name]))
    total, lines = sum(seconds.values()), sorted(seconds, key=lambda source: -seconds[source])
    return [[printable(line), seconds[line] / total, slowest.get(line, (0, None))[1]] for line in lines[:_LINES]]


def _code(sources: Iterable[str]) -> list[tuple[str, str]]:
    """The text of each line. A loaded graph may name any file, so only those that Python has run are read."""
    known = {*linecache.cache, *(getattr(module, "__dict__", {}).get("__file__") for module in [*sys.modules.values()])}
    found = []
    for source in sorted(sources):
        path, _, line = source.rpartition(":")
        if path in known and line.isdecimal() and (text := linecache.getline(path, int(line[:9])).strip()):
            found.append((printable(source), printable(text)))
    return found


def _variables(plan: Plan) -> list[tuple[str, str, int]]:
    sizes = Counter[str]()
    for node in plan.graph.nodes:
        if node.op == "Variable":
            sizes[node.attrs["variable"]] += math.prod(node.attrs["shape"]) * node.attrs["dtype"].itemsize
    return [(printable(path), plan.layouts[path], size) for path, size in sizes.most_common() if path in plan.layouts]
