"""A plan: where everything goes, and what it should cost."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from sparcel.graph.errors import printable
from sparcel.graph.ir import Graph
from sparcel.partition.devices import format_bytes
from sparcel.partition.estimate import Estimate
from sparcel.partition.strategy import Candidate, Home

_SHOWN = 8


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`graph` is the duplicated graph, `placement` its nodes' devices, and `subgraphs` what each device runs."""

    graph: Graph
    placement: Mapping[str, str]
    subgraphs: Mapping[str, Graph]
    layouts: Mapping[str, str]
    estimate: Estimate
    _candidate: Candidate
    _notes: tuple[str, ...]

    def __repr__(self) -> str:
        candidate, cost = self._candidate, self.estimate
        lines = [
            f"Plan for {candidate.devices} device(s): {candidate.replicas} replica(s), "
            f"{candidate.pieces} piece(s) of the batch",
            f"  about {cost.step_seconds * 1e3:.2f} ms a step, {format_bytes(cost.bytes_sent)} sent",
        ]
        counts = Counter(self.placement.values())
        lines += _some([f"  {name}: {counts[name]} nodes, {format_bytes(size)}" for name, size in cost.memory.items()])
        lines += _some([f"  {path}: {layout}" for path, layout in self.layouts.items()])
        return printable("\n".join(lines + _some([f"  note: {note}" for note in self._notes])))


def _some(lines: list[str]) -> list[str]:
    return lines if len(lines) <= _SHOWN else [*lines[: _SHOWN - 1], f"  ... and {len(lines) - _SHOWN + 1} more"]


def homes_in(plan: Plan) -> dict[str, Home]:
    """Where the plan keeps each variable that it uses. A piece that it never reads goes to its lane's first device."""
    candidate, devices = plan._candidate, dict[str, list[int]]()
    pieces = {"single": 1, "mirrored": candidate.replicas, "rows": candidate.devices}
    for device, graph in enumerate(plan.subgraphs.values()):
        for node in graph.nodes:
            if node.op == "Variable":
                name = node.attrs["variable"]
                piece = node.attrs["shard"][0] if "shard" in node.attrs else node.attrs["copy"]
                devices.setdefault(name, list(range(pieces[candidate.layouts[name]])))[piece] = device
    return {name: Home(candidate.layouts[name], tuple(found)) for name, found in devices.items()}
