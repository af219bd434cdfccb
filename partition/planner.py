"""The planner: rank the candidates roughly, build the best few, and keep the fastest that fits.

A plan depends on its arguments alone: on no clock, and on no hash order.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial

from sparcel.graph.errors import PlacementError, at
from sparcel.graph.feeds import batch_size
from sparcel.graph.ir import Graph, Node
from sparcel.graph.lockstep import join_loops
from sparcel.graph.memory import no_collection
from sparcel.graph.simplify import simplify
from sparcel.partition.aggregate import aggregate
from sparcel.partition.candidates import candidates
from sparcel.partition.constraints import Conflict, constraints
from sparcel.partition.cut import cut, settle_sources
from sparcel.partition.devices import Hardware
from sparcel.partition.duplicate import duplicate
from sparcel.partition.emitter import Duplicated
from sparcel.partition.estimate import Forecast
from sparcel.partition.families import families
from sparcel.partition.footprint import residents
from sparcel.partition.join import join
from sparcel.partition.narrow import narrow
from sparcel.partition.notes import notes
from sparcel.partition.overflow import does_not_fit, overflow
from sparcel.partition.owners import by_runs
from sparcel.partition.place import Placement, Placer
from sparcel.partition.plan import Plan, find_homes
from sparcel.partition.pooling import pool
from sparcel.partition.ranking import without_sorts
from sparcel.partition.rationale import TOO_LARGE, Option, Rationale, summary, variable_choices
from sparcel.partition.regions import close_regions, closed_placement, open_regions
from sparcel.partition.sketch import Sketch
from sparcel.partition.strategy import Candidate, Home, Strategy
from sparcel.partition.touched import by_touched_rows
from sparcel.partition.widening import in_singles

_MARGIN_EACH, _MOST_MARGIN = 0.015, 0.06  # for each device, since estimates are surer for a few; and at most
_DOUBT = 1.3  # how far a rough cost may be from a simulated one
_MOST_BUILT = 5
_NODE_BUDGET = 20_000  # once so many have been built, the best so far stands
_MOST_NODES = 150_000
_TRIAL_SECONDS, _TRIAL_NODES, _TRIAL_BATCH = 1.2e-4, 2000, 32
_TRIAL_SIZE = _TRIAL_BATCH * (64 << 20)  # examples, times the bytes of the tables
_WORTH_SEARCHING, _WORTH_SHARE = 1e-3, 0.06  # work that is free to move: in seconds, and as a share of all
_Way = Callable[[], Iterable[Placement]]


def make_plan(
    graph: Graph,
    hardware: Hardware,
    strategy: Strategy,
    homes: Mapping[str, Home] | None = None,
) -> Plan:
    """`homes` says where variables already live."""
    with no_collection():
        variables = {node.name: node for node in graph.nodes if node.op == "Variable"}
        if any(node.op in ("If", "While") for node in graph.nodes):
            graph = open_regions(join_loops(graph))
        flat = simplify(graph)
        _check_pins(flat, hardware)
        lighter = without_sorts(by_touched_rows(by_runs(flat)))
        for faster in (each for each in dict.fromkeys([in_singles(lighter), lighter]) if each is not flat):
            with suppress(PlacementError):  # it may take more memory, or tie more lookups to their table
                return _Planner(faster, flat, variables, hardware, strategy, homes or {}).plan()
        return _Planner(flat, flat, variables, hardware, strategy, homes or {}).plan()


def _check_pins(graph: Graph, hardware: Hardware) -> None:
    names = dict.fromkeys(device.name for device in hardware.devices)
    for node in graph.nodes:
        if node.device and node.device not in names:
            raise PlacementError(
                f"node {node.name!r} is pinned to {node.device!r}, "
                f"but the devices are cpu:0 to {hardware.devices[-1].name}{at(node.source)}"
            )


@dataclass(frozen=True, eq=False)
class _Draft:
    """A candidate, placed and cut, with its control flow still open."""

    candidate: Candidate
    fallbacks: Sequence[Node]
    placed: Graph
    placement: Placement
    forecast: Forecast
    overflow: float  # the fullest device's need, as a share of its memory

    @property
    def fits(self) -> bool:
        return self.overflow <= 1


@dataclass(frozen=True)
class _Planner:
    graph: Graph
    given: Graph  # before its work was lightened
    variables: Mapping[str, Node]  # those that the step does not read take memory too
    hardware: Hardware
    strategy: Strategy
    homes: Mapping[str, Home]

    @cached_property
    def sketch(self) -> Sketch:
        return Sketch(self.graph, families(self.graph, self.strategy, self.homes), self.hardware)

    @cached_property
    def candidates(self) -> list[Candidate]:
        return candidates(self.sketch, self.strategy, self.homes)

    def plan(self) -> Plan:
        drafts: list[_Draft] = []
        conflicts: list[Conflict] = []
        for candidate in self._ranked(drafts):
            try:
                drafts += self._drafts(candidate)
            except Conflict as conflict:
                conflicts.append(conflict)
        if not drafts:
            raise PlacementError(*max(conflicts, key=lambda conflict: conflict.pins).args)
        if fitting := [draft for draft in drafts if draft.fits]:
            return self._finished(fitting[0] if len(fitting) == 1 else min(fitting, key=self._score), drafts)
        closest = min(drafts, key=lambda draft: draft.overflow)
        noted = notes(self.graph, self.given, self.strategy, closest.fallbacks)
        raise PlacementError(does_not_fit(closest.forecast, self.strategy, noted))

    @property
    def _margin(self) -> float:
        """The factor by which another candidate must beat plain data parallelism."""
        return 1 + min(_MOST_MARGIN, _MARGIN_EACH * self.sketch.devices)

    def _score(self, draft: _Draft) -> float:
        return draft.forecast.simulation.seconds * (1 if draft.candidate is self.candidates[0] else self._margin)

    @cached_property
    def _is_trial(self) -> bool:
        """Variables keep their first homes, so a trial run is laid out as a real one would be."""
        batch, nbytes = batch_size(self.graph) or 0, sum(family.nbytes for family in self.sketch.tables)
        real = len(self.graph.nodes) >= _TRIAL_NODES or (batch >= _TRIAL_BATCH and batch * nbytes >= _TRIAL_SIZE)
        return not real and self.sketch.data_seconds() < _TRIAL_SECONDS

    def _ranked(self, drafts: Sequence[_Draft]) -> Iterator[Candidate]:
        """The candidates to build, given the `drafts` that the caller adds as it goes."""
        sketch, plain = self.sketch, self.candidates[0]
        if len(self.candidates) == 1:
            yield plain
            return
        room = max(device.memory or float("inf") for device in self.hardware.devices)
        scores = [sketch.seconds(c) * (not self._is_trial if c is plain else self._margin) for c in self.candidates]
        needs = [max(room, sketch.least_bytes(candidate)) for candidate in self.candidates]
        ranks = zip(needs, map(self._excess, self.candidates), scores, self.candidates, strict=True)
        best = None
        for need, excess, score, candidate in sorted(ranks, key=lambda rank: rank[:3]):
            if best is not None:
                built = sum(len(graph.nodes) for draft in drafts for graph in draft.forecast.subgraphs)
                if self.homes or excess or score > _DOUBT * best or built > _NODE_BUDGET:
                    return
                # Rough costs err alike for the same number of replicas, so each number gets its turn.
                if len(drafts) >= _MOST_BUILT and candidate.replicas in {draft.candidate.replicas for draft in drafts}:
                    continue
            if need > room and drafts:  # one that cannot fit is built only to say by how much
                return
            yield candidate
            if best is None and any(draft.fits for draft in drafts):
                best = score

    def _excess(self, candidate: Candidate) -> int:
        """The nodes by which its replicas would make the plan too large to build without being asked to."""
        return max(0, len(self.graph.nodes) * candidate.replicas - _MOST_NODES) * (candidate.replicas > 1)

    def _drafts(self, candidate: Candidate) -> list[_Draft]:
        duplicated = pool(narrow(aggregate(join(duplicate(self.graph, candidate)))))
        placer = Placer(duplicated.graph, constraints(duplicated, self.sketch.devices, self.homes), self.hardware)
        drafts: list[_Draft] = []
        for placements in self._ways(candidate, placer, drafts):
            for placement in placements:
                same = (draft for draft in drafts if placement.devices.items() <= draft.placement.devices.items())
                if (draft := next(same, None)) is None:
                    drafts.append(draft := self._draft(candidate, duplicated, placement))
                if draft.fits:
                    break
        return drafts

    def _ways(self, candidate: Candidate, placer: Placer, drafts: Sequence[_Draft]) -> Iterator[Iterable[Placement]]:
        """The ways to place a candidate, given its `drafts` so far. Each is followed until a placement fits."""
        if not placer.constraints.open:
            yield [placer.beside_neighbours()]
            return
        pipelined = self._overlapped or candidate.pieces > candidate.replicas
        promising = candidate.replicas < candidate.devices and self._gains_from_spreading(pipelined)
        simple: list[_Way] = [lambda: [placer.beside_neighbours()], placer.by_layers]
        search: _Way = partial(placer.searched, "throughput" if pipelined else "latency")
        if not promising:
            wanted, others = simple[:1], [simple[1], search]
        elif len(placer.graph.nodes) > _NODE_BUDGET:  # too large to build several times over
            wanted, others = [search], simple
        else:
            wanted, others = [*simple, search], []
        if len(self.sketch.tables) > 1 and self.sketch.unsplit_aside(candidate) > _WORTH_SEARCHING:
            wanted.append(lambda: [placer.around_tables()])
        yield from (way() for way in wanted)
        yield from (way() for way in others if not any(draft.fits for draft in drafts))

    def _gains_from_spreading(self, pipelined: bool) -> bool:
        """Whether a replica could be faster on several devices. One batch gains only from work off its longest path."""
        if self._overlapped or self.homes:
            return self._overlapped
        total, aside = self.sketch.movable
        return (total if pipelined else aside) > max(_WORTH_SEARCHING, _WORTH_SHARE * total)

    @property
    def _overlapped(self) -> bool:
        return self.strategy.objective == "throughput" and not self.graph.updates

    def _draft(self, candidate: Candidate, duplicated: Duplicated, chosen: Placement) -> _Draft:
        placed, devices = settle_sources(duplicated.graph, chosen.devices)
        waves = {name: lane.wave for name, lane in duplicated.lanes.items() if lane.wave}
        subgraphs = cut(placed, devices, waves, self.sketch.devices, chosen.late)
        homes = {**find_homes(candidate, subgraphs), **self.homes}
        held = residents(self.variables, homes, self.sketch.devices)
        forecast = Forecast(subgraphs, held, self.hardware, self._overlapped)
        placement = Placement(devices, chosen.reasons)
        return _Draft(candidate, duplicated.fallbacks, placed, placement, forecast, overflow(forecast))

    def _finished(self, draft: _Draft, drafts: Sequence[_Draft]) -> Plan:
        names, candidate = [device.name for device in self.hardware.devices], draft.candidate
        shown = [node.name for node in self.graph.nodes if node.op == "Variable" and "follows" not in node.attrs]
        placement = closed_placement(draft.placed, draft.placement.devices)
        return Plan(
            graph=close_regions(draft.placed),
            placement={name: names[device] for name, device in placement.items()},
            subgraphs=dict(zip(names, map(close_regions, draft.forecast.subgraphs), strict=True)),
            layouts={name: candidate.layouts[name] for name in shown},
            _candidate=candidate,
            _hardware=self.hardware,
            _forecast=draft.forecast,
            _notes=notes(self.graph, self.given, self.strategy, draft.fallbacks),
            _rationale=Rationale(
                self._why(draft),
                draft.placement.reasons,
                variable_choices(self.sketch, candidate, self.strategy, self.homes),
                self._options(draft, drafts),
            ),
        )

    def _why(self, draft: _Draft) -> str:
        if len(self.candidates) == 1:
            return "the strategy, the devices and where the variables live leave no choice"
        if draft.candidate is not self.candidates[0]:
            return "it has the shortest estimated step of the candidates that could be built"
        if self._is_trial:
            return "so small a step is taken for a trial, and gets plain data parallelism; one replica may be faster"
        return "it is plain data parallelism, and no other candidate is clearly faster"

    def _options(self, chosen: _Draft, drafts: Sequence[_Draft]) -> list[Option]:
        """The other candidates: simulated where that decided, and rough otherwise."""
        options, scale = [], 1.0
        if sum(draft.fits for draft in drafts) > 1:  # so that rough costs can be read beside the simulated ones
            scale = chosen.forecast.simulation.seconds / self.sketch.seconds(chosen.candidate)
        for candidate in (other for other in self.candidates if other is not chosen.candidate):
            mine = [draft for draft in drafts if draft.candidate is candidate]
            simulated = [draft.forecast.simulation.seconds for draft in mine if draft.fits]
            seconds = min(simulated, default=None) or scale * self.sketch.seconds(candidate)
            unbuilt = TOO_LARGE if self._excess(candidate) else "rough"
            status = "simulated" if simulated else "does not fit" if mine else unbuilt
            options.append(Option(summary(candidate, self.sketch), seconds, status))
        return sorted(options, key=lambda option: option.seconds)
