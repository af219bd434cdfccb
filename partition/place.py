"""A device for each group that the constraints leave open: by its neighbours, tables or layer, or by a search."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from heapq import heappop, heappush
from itertools import count

import numpy as np

from sparcel.graph.errors import PlacementError
from sparcel.graph.ir import Graph, Node, Value
from sparcel.partition.constraints import Constraints, Group, is_free
from sparcel.partition.costs import Costs
from sparcel.partition.devices import Hardware
from sparcel.partition.footprint import live_at_peak
from sparcel.partition.problem import Problem, solve
from sparcel.partition.sizes import Sizes

_FULL = 0.9  # the share of each device's memory that the search is first given
_CLOSE = 0.9  # devices that hold this share of the nearest one's data count as just as near


@dataclass(frozen=True)
class Placement:
    devices: Mapping[str, int]
    reasons: Mapping[str, str]
    late: bool = False  # the order that suits it


@dataclass(frozen=True)
class Placer:
    graph: Graph
    constraints: Constraints
    hardware: Hardware

    @cached_property
    def costs(self) -> Costs:
        return Costs([self.graph])

    def beside_neighbours(self, dealt: Mapping[Group, tuple[int, str]] | None = None) -> Placement:
        """Each group goes where most of its data already is; a variable that several read, to the one with fewest."""
        devices, reasons = dict(self.constraints.bound), dict(self.constraints.reasons)
        for group, place in (dealt or {}).items():
            for node in group.nodes:
                devices[node.name], reasons[node.name] = place
        loads = [(0, 0)] * len(self.hardware.devices)  # variables, and then the bytes that are looked up in them
        served = {group: self._served(group) for group in self.constraints.open}
        for group in sorted(self.constraints.open, key=lambda group: (len(group.allowed), -served[group])):
            if group.nodes[0].name in devices:
                continue
            near = defaultdict[int, float](float)
            for name, value in (edge for node in group.nodes for edge in self._edges[node]):
                if devices.get(name, -1) in group.allowed:
                    near[devices[name]] += 1 + math.prod(n or 1 for n in value.shape)
            most = max(near.values(), default=0)
            choices = sorted(device for device in near if near[device] >= _CLOSE * most) or [group.allowed[0]]
            if len(group.allowed) < len(loads) or all(node.op != "Variable" for node in group.nodes):
                del choices[1:]  # only variables are worth dealing out
            variables, serving = loads[device := min(choices, key=loads.__getitem__)]
            loads[device] = (variables + sum(node.op == "Variable" for node in group.nodes), serving + served[group])
            why = (
                "several devices read it alike, and that one had the fewest variables"
                if len(choices) > 1
                else "most of the data that it exchanges is there"
                if near
                else "nothing draws it to another device"
            )
            for node in group.nodes:
                devices[node.name], reasons[node.name] = device, why
        return Placement(devices, reasons)

    def around_tables(self) -> Placement:
        """Tables are dealt out, and other groups follow them along the largest values, up to a fair share of tables."""
        bound, groups, dealt = self.constraints.bound, self.constraints.open, dict[Group, tuple[int, str]]()
        group_of, loads = {node.name: g for g in groups for node in g.nodes}, [0] * len(self.hardware.devices)
        served, order = {group: self._served(group) for group in groups}, count()
        pulls: list[tuple[float, int, Group, int | None]] = []  # towards no device, a table takes the emptiest

        def pull(nbytes: float, group: Group, device: int | None) -> None:
            heappush(pulls, (-nbytes, next(order), group, device))

        for group in filter(served.get, groups):
            pull(served[group] / 2, group, None)
        for node, edges in self._edges.items():
            for name, value in (edge for edge in edges if edge[0] in bound):
                pull(self._sizes.nbytes(value), group_of[node.name], bound[name])
        share = sum(served.values()) / len(loads)
        while pulls:
            *_, group, device = heappop(pulls)
            why = "the largest value that it exchanges is there"
            if device is None:
                device, why = min(group.allowed, key=loads.__getitem__), "that device had the fewest rows to look up"
            elif device not in group.allowed or (served[group] and loads[device] + served[group] / 2 > share):
                continue
            if group not in dealt:
                dealt[group], loads[device] = (device, why), loads[device] + served[group]
                for name, value in (edge for node in group.nodes for edge in self._edges[node] if edge[0] in group_of):
                    pull(self._sizes.nbytes(value), group_of[name], device)
        return replace(self.beside_neighbours(dealt), late=True)

    def by_layers(self) -> Iterator[Placement]:
        """Variables in the order of their first use, cut into a run for each device: even in time, then in bytes."""
        position = {node: k for k, node in enumerate(self.graph.nodes) if node.inputs}
        layers: dict[tuple[int, ...], list[Group]] = defaultdict(list)
        for group in self.constraints.open:
            if any(node.op == "Variable" for node in group.nodes):
                layers[tuple(group.allowed)].append(group)
        for groups in layers.values():
            groups.sort(key=lambda group: min(position.get(node, math.inf) for node in group.nodes))
        host, memory = self.hardware.host(0), [device.memory or math.inf for device in self.hardware.devices]
        speeds = [self.hardware.host(k).flops * self.hardware.threads(k) for k in range(len(memory))]
        measures: list[tuple[Callable[[Node], float], Sequence[float]]] = [
            (lambda node: self.costs.seconds(node, host), speeds),
            (self._resident_bytes, memory if max(memory) < math.inf else [1] * len(memory)),
        ]
        for weigh, room in measures if layers else ():
            dealt, why = dict[Group, tuple[int, str]](), "the layers are spread over the devices in order"
            for allowed, groups in layers.items():
                runs = _runs([sum(map(weigh, group.nodes)) for group in groups], [room[device] for device in allowed])
                dealt |= {group: (allowed[run], why) for group, run in zip(groups, runs, strict=True)}
            yield self.beside_neighbours(dealt)

    def searched(self, objective: str) -> Iterator[Placement]:
        """Placements that leave more and more room on each device, or that overflow as little as can be.

        The search knows only the variables and the values that are alive at one moment, so its answer may not fit.
        """
        memory = np.array([device.memory or np.inf for device in self.hardware.devices])
        goal = "shortest step" if objective == "latency" else "most even load"
        why = f"a search for the {goal}{' that fits in memory' if memory.min() < np.inf else ''} put it there"
        for share in self._shares(memory):
            try:
                solution = solve(replace(self._problem, capacity=share * memory), objective, effort=0)
            except PlacementError:
                continue
            devices = dict(zip((node.name for node in self._tasks), solution.device.tolist(), strict=True))
            yield Placement(devices, dict.fromkeys(devices, why) | self.constraints.reasons)
            if share > 1:
                return

    def _shares(self, memory: np.ndarray) -> list[float]:
        if memory.min() == np.inf:
            return [1]
        bound, needs = self.constraints.bound, self._memory
        loads = np.bincount(list(bound.values()), [needs[self._tasks[self.graph[n]]] for n in bound], len(memory))
        groups = [sum(needs[self._tasks[node]] for node in group.nodes) for group in self.constraints.open]
        least = max(needs.sum() / memory.sum(), *(loads / memory), max(groups, default=0) / memory.max())
        shares = {_FULL, (_FULL + least) / 2, *(least * factor for factor in (1.001, 1.1, 1.3, 2))}
        return sorted((s for s in shares if s > least), key=lambda share: share if share > 1 else -share)

    @cached_property
    def _sizes(self) -> Sizes:
        """Far quicker to find than all the costs."""
        return Sizes([self.graph])

    def _served(self, group: Group) -> int:
        lookups = [node for node in group.nodes if node.op == "Gather" and node.inputs[0].node.op == "Variable"]
        return self._sizes.looked_up(lookups) if lookups else 0

    def _resident_bytes(self, node: Node) -> float:
        return self.costs.sizes.nbytes(node.outputs[0]) if node.op == "Variable" else 0.0

    @cached_property
    def _edges(self) -> dict[Node, list[tuple[str, Value]]]:
        """For each open node, its neighbours' names, and the value that it shares with each."""
        edges: dict[Node, list[tuple[str, Value]]] = {n: [] for group in self.constraints.open for n in group.nodes}
        for node in self.graph.nodes:
            for value in node.inputs:
                if node in edges:
                    edges[node].append((value.node.name, value))
                if value.node in edges:
                    edges[value.node].append((node.name, value))
        return edges

    @cached_property
    def _tasks(self) -> dict[Node, int]:
        return {node: k for k, node in enumerate(node for node in self.graph.nodes if not is_free(node))}

    @cached_property
    def _memory(self) -> np.ndarray:
        memory = np.array([self._resident_bytes(node) for node in self._tasks], float)
        if any(device.memory is not None for device in self.hardware.devices):
            for value, nbytes in live_at_peak(self.graph, self.costs).items():
                if value.node in self._tasks:
                    memory[self._tasks[value.node]] += nbytes
        return memory

    def _times(self) -> np.ndarray:
        hardware, tasks, bound = self.hardware, self._tasks, self.constraints.bound
        kinds = [(hardware.host(k), hardware.threads(k)) for k in range(len(hardware.devices))]
        columns = {kind: [self.costs.seconds(node, *kind) for node in tasks] for kind in dict.fromkeys(kinds)}
        allowed = np.zeros((len(tasks), len(kinds)), bool)
        allowed[[tasks[self.graph[name]] for name in bound], list(bound.values())] = True
        for group in self.constraints.open:
            allowed[np.ix_([tasks[node] for node in group.nodes], group.allowed)] = True
        return np.where(allowed, np.stack([columns[kind] for kind in kinds], 1), np.inf)

    @cached_property
    def _problem(self) -> Problem:
        tasks, hardware, devices = self._tasks, self.hardware, range(len(self.hardware.devices))
        readers: dict[Value, list[int]] = {}
        for node, task in tasks.items():
            for value in node.inputs:
                if value.node in tasks:
                    readers.setdefault(value, []).append(task)
        links = [[hardware.link(source, target) for target in devices] for source in devices]
        ciphers = [sum(hardware.cipher_seconds(device, peer) for peer in devices) for device in devices]
        return Problem(
            self._times(),
            [(tasks[value.node], consumers, self.costs.sizes.nbytes(value)) for value, consumers in readers.items()],
            latency=[[link.latency + 2 * link.overhead for link in row] for row in links],
            bandwidth=[[link.bandwidth for link in row] for row in links],
            overhead=0.5 / hardware.within_host.bandwidth + np.divide(ciphers, max(1, len(devices) - 1)),
            memory=self._memory,
            groups=[[tasks[node] for node in group.nodes] for group in self.constraints.open if len(group.nodes) > 1],
        )


def _runs(weights: Sequence[float], room: Sequence[float]) -> list[int]:
    """Which run each weight falls in, when they are laid end to end and cut in proportion to `room`."""
    middles = (np.cumsum(weights) - np.divide(weights, 2)) / (sum(weights) or 1)
    return np.searchsorted(np.cumsum(room)[:-1] / sum(room), middles).tolist()
