"""A plan: where everything goes, and what it should cost."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from sparcel.graph.feeds import feed_name
from sparcel.graph.ir import Graph
from sparcel.partition.devices import Hardware
from sparcel.partition.estimate import Estimate, Forecast, SavedForecast
from sparcel.partition.rationale import Rationale
from sparcel.partition.strategy import Candidate, Home

_USUAL_GROWTH = 2  # from one batch to another, by chance


@dataclass(frozen=True, eq=False, repr=False)
class Plan:
    """`graph` is the duplicated graph, `placement` its nodes' devices, and `subgraphs` what each device runs."""

    graph: Graph
    placement: Mapping[str, str]
    subgraphs: Mapping[str, Graph]
    layouts: Mapping[str, str]
    _candidate: Candidate
    _hardware: Hardware
    _forecast: Forecast | SavedForecast
    _notes: tuple[str, ...]
    _rationale: Rationale

    @cached_property
    def estimate(self) -> Estimate:
        """A step's seconds, each device's peak memory, and the bytes that the devices send each other."""
        simulation, footprints = self._forecast.simulation, self._forecast.footprints
        memory = {name: footprint.total for name, footprint in zip(self.subgraphs, footprints, strict=True)}
        return Estimate(simulation.seconds, memory, sum(size for _, _, size in simulation.messages.values()))

    def explain(self, name: str) -> str:
        """Why a node or a variable is where it is, and what the alternatives would cost."""
        from sparcel.partition.explanation import explain

        return explain(self, name)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the plan to a file that `sparcel.load` reads. It holds no variable's value."""
        from sparcel.partition.plan_file import write_plan

        write_plan(self, path)

    def to_html(self, path: str | os.PathLike[str], timeline: str | os.PathLike[str] | None = None) -> None:
        """Write a page that shows the plan, and a measured step too if `timeline` is a file from `Trainer.timeline`."""
        from sparcel.partition.report import page

        Path(path).write_text(page(self, timeline), encoding="utf-8")

    def _repr_html_(self) -> str:
        from sparcel.partition.report import fragment

        return fragment(self)

    def __repr__(self) -> str:
        from sparcel.partition.explanation import overview

        return overview(self)


def following(plan: Plan, first: Plan) -> Plan:
    """`plan`, with the reasons for the homes that it took over from `first`."""
    own, earlier = plan._rationale, first._rationale
    choices = {
        name: own.choices[name]._replace(why=earlier.choices.get(name, own.choices[name]).why) for name in own.choices
    }
    why = f"it keeps the layouts of the first step. There {earlier.why}"
    return replace(plan, _rationale=own._replace(why=why, choices=choices, options=earlier.options))


def leaves_room(plan: Plan, device: int) -> bool:
    """Whether the device could hold the step's intermediate values twice."""
    if (limit := plan._hardware.devices[device].memory) is None:
        return True
    held = plan._forecast.footprints[device]
    return held.total + held.parts["values"] <= limit


def most_entries(plan: Plan) -> dict[str, float]:
    """For each ragged feed, the length at which a device may run out, if all the step's values grow with it."""
    limits = [(d.memory, plan._forecast.footprints[k]) for k, d in enumerate(plan._hardware.devices) if d.memory]
    growths = [1 + (limit - held.total) / max(1, held.parts["values"]) for limit, held in limits]
    ragged = (x.node for x in plan.graph.inputs if growths and "expected" in x.node.attrs and x.shape[0] is None)
    return {feed_name(node): max(1, node.attrs["expected"]) * max(_USUAL_GROWTH, min(growths)) for node in ragged}


def homes_in(plan: Plan) -> dict[str, Home]:
    """Where the plan keeps each variable that it uses."""
    return find_homes(plan._candidate, plan.subgraphs.values())


def find_homes(candidate: Candidate, subgraphs: Iterable[Graph]) -> dict[str, Home]:
    """A piece that no subgraph reads goes to its lane's first device."""
    devices: dict[str, list[int]] = {}
    pieces = {"single": 1, "mirrored": candidate.replicas, "rows": candidate.devices}
    for device, graph in enumerate(subgraphs):
        for node in graph.nodes:
            if node.op == "Variable":
                name = node.attrs["variable"]
                piece = node.attrs["shard"][0] if "shard" in node.attrs else node.attrs["copy"]
                if name not in devices:
                    devices[name] = list(range(pieces[candidate.layouts[name]]))
                devices[name][piece] = device
    return {name: Home(candidate.layouts[name], tuple(found)) for name, found in devices.items()}
