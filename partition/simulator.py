"""One step in the steady state, simulated: every device's program, and the driver's.

    driver   send commits | take the next batch, feed it |  ...  | take the reports
    device        | write the last step's updates | compute, send, receive | report

A step that updates nothing starts with its feed instead. A task takes the first core of its host that is free,
and a message between hosts passes through the network card of each.
"""

import heapq
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from sparcel.graph.ir import Graph, Value
from sparcel.partition.costs import Costs
from sparcel.partition.devices import Hardware, Host

_COOLING_SECONDS = 5e-4  # so much work empties the caches of the code and data of all else
_COLD_DRIVER = 5  # how many times as long the driver then takes
_COLD_START = 8  # and what a message, or the first op of each kind, then takes more, in `op_seconds`
_CONTENTION = 0.25  # how much longer all but a product takes while every core of its host is busy


class Span(NamedTuple):
    """When a node runs, in seconds from the start of the step. The ops Feed, Commit and Report are no nodes."""

    name: str
    op: str
    start: float
    stop: float


class Message(NamedTuple):
    key: Hashable
    target: int
    nbytes: int
    rounds: float = 1


class _Task(NamedTuple):
    name: str
    op: str
    seconds: float
    awaits: Hashable = None
    sends: Message | None = None
    code: Hashable = None  # tasks that run the same code have the same one; None is its own
    steady: float = 0  # those of its seconds that are bound by arithmetic, so that the caches do not matter

    def slowed(self, factor: float, extra: float = 0) -> "_Task":
        return self._replace(seconds=self.steady + (self.seconds - self.steady) * factor + extra)


@dataclass(frozen=True)
class Simulation:
    """`messages` holds the source, target and bytes a step of each Send, by its key."""

    seconds: float
    spans: Sequence[Sequence[Span]]
    messages: dict[int, tuple[int, int, int]]


def simulate(subgraphs: Sequence[Graph], costs: Costs, hardware: Hardware, overlapped: bool = False) -> Simulation:
    """With `overlapped`, many steps are in flight, and so a step takes as long as the busiest resource does."""
    programs = _Programs(subgraphs, costs, hardware).all()
    run = _Run(programs, hardware)
    messages = {
        task.sends.key: (device, task.sends.target, round(task.sends.nbytes * task.sends.rounds))
        for device, program in enumerate(programs)
        for task in program
        if task.sends and isinstance(task.sends.key, int)
    }
    return Simulation(run.busiest() if overlapped else run.end, run.spans[:-1], messages)


def message_seconds(arrays: float, nbytes: float, hardware: Hardware, source: int, target: int) -> tuple[float, float]:
    """For how long a message keeps its sender busy, and its receiver. The sender copies it once."""
    overhead = hardware.link(source, target).overhead + arrays * hardware.host(source).op_seconds
    overhead += nbytes * hardware.cipher_seconds(source, target)
    return overhead + nbytes / hardware.within_host.bandwidth, overhead


def driver_slowdown(hardware: Hardware, work: Sequence[float]) -> float:
    """A driver with no core of its own finds the caches emptied by a step, and stalls that device's peers too.

    `work` has the seconds of the first so many devices.
    """
    if hardware.spares_a_core(k for k, seconds in enumerate(work) if seconds):
        return 1
    near = (seconds for d, seconds in zip(hardware.devices, work, strict=False) if d.host == hardware.devices[0].host)
    return 1 + (_COLD_DRIVER - 1) * min(1, max(near) / _COOLING_SECONDS)


def cold_start(host: Host, work: float) -> float:
    """The seconds that it takes to get some code back into the caches, in a step of so much `work`."""
    return _COLD_START * host.op_seconds * min(1, work / _COOLING_SECONDS)


class _Programs:
    """The driver's program is the last."""

    def __init__(self, subgraphs: Sequence[Graph], costs: Costs, hardware: Hardware) -> None:
        self.subgraphs, self.costs, self.hardware = subgraphs, costs, hardware
        self.driver, self.updates = len(subgraphs), any(graph.updates for graph in subgraphs)

    def all(self) -> list[list[_Task]]:
        programs: list[list[_Task]] = [[] for _ in self.subgraphs]
        commits, feeds, reports = [], [], []
        hosts = [device.host for device in self.hardware.devices]
        busy = Counter(host for host, graph in zip(hosts, self.subgraphs, strict=False) if graph.nodes)
        for device, graph in enumerate(self.subgraphs):
            if not graph.nodes:
                continue
            feed, fed = self._message("Feed", graph.inputs, self.driver, device)
            report, reported = self._message("Report", graph.outputs, device, self.driver)
            first = [fed]
            if self.updates:  # the batch came during the last step
                commit, told = self._message("Commit", (), self.driver, device)
                writing = self.costs.commit_seconds(graph, self.hardware.host(device))
                first = [told._replace(seconds=told.seconds + writing), fed._replace(awaits=None)]
                commits.append(commit)
            host = self.hardware.host(device)
            programs[device] = self._slowed([*first, *self._nodes(device), report], host, busy[hosts[device]])
            feeds.append(feed)
            reports.append(reported)
        driver = [*commits, _Task("batch", "Batch", self.hardware.driver_seconds), *feeds, *reports]
        work = [sum(task.seconds for task in program) for program in programs]
        slower = driver_slowdown(self.hardware, work)
        return [*programs, [task.slowed(slower) for task in driver]]

    def _slowed(self, tasks: list[_Task], host: Host, busy: int) -> list[_Task]:
        """By cold code, and by the other devices that are `busy` on the host: its cores share caches and memory."""
        extra, warm = cold_start(host, sum(task.seconds for task in tasks)), set()
        crowding = min(1, (busy - 1) / (host.cores - 1)) if host.cores and host.cores > 1 else 0
        for k, task in enumerate(tasks):
            if task.seconds:
                cold = task.code is None or task.code not in warm
                tasks[k] = task.slowed(1 + _CONTENTION * crowding, extra * cold)
                warm.add(task.code)
        return tasks

    def _message(self, op: str, values: Sequence[Value], source: int, target: int) -> tuple[_Task, _Task]:
        named = op.lower(), op, values, (op, source, target)
        return self._end(*named, source, target, sends=True), self._end(*named, target, source, sends=False)

    def _end(
        self,
        name: str,
        op: str,
        values: Sequence[Value],
        key: Hashable,
        here: int,
        peer: int,
        sends: bool,
        rounds: float = 1,
    ) -> _Task:
        nbytes, pair = sum(map(self.costs.sizes.nbytes, values)), (here % self.driver, peer % self.driver)
        there, back = message_seconds(len(values), nbytes, self.hardware, *pair)
        cipher = nbytes * self.hardware.cipher_seconds(*pair) * rounds
        if sends:
            return _Task(name, op, there * rounds, sends=Message(key, peer, nbytes, rounds), steady=cipher)
        return _Task(name, op, back * rounds, awaits=key, steady=cipher)

    def _nodes(self, device: int) -> Iterator[_Task]:
        costs, host, threads = self.costs, self.hardware.host(device), self.hardware.threads(device)
        for node in self.subgraphs[device].nodes:
            if node.op in ("Send", "Recv"):
                peer, key, rounds = node.attrs["peer"], node.attrs["key"], costs.sizes.rounds(node.region)
                values = node.inputs or node.outputs
                yield self._end(node.name, node.op, values, key, device, peer, node.op == "Send", rounds)
            else:
                seconds, code = costs.seconds(node, host, threads), costs.code(node)
                yield _Task(node.name, node.op, seconds, code=code, steady=seconds * (code == "Contract"))


class _Run:
    def __init__(self, programs: Sequence[Sequence[_Task]], hardware: Hardware) -> None:
        self.programs, self.hardware = programs, hardware
        self.spans: list[list[Span]] = [[] for _ in programs]
        self._hosts = [device.host for device in (*hardware.devices, hardware.devices[0])]
        self._cores: dict[str, list[float]] = {}  # when each is next free, on hosts that have too few
        self._cards: dict[tuple[str, str], float] = {}  # likewise, for each direction
        self._card_loads = defaultdict[tuple[str, str], float](float)
        sharing = Counter(host for host, program in zip(self._hosts, programs, strict=True) if program)
        for k, device in enumerate(hardware.devices):
            cores = hardware.host(k).cores
            if cores and (slots := max(1, cores // device.threads)) < sharing[device.host]:
                self._cores[device.host] = [0.0] * slots
        self._play()
        self.end = max(spans[-1].stop for spans in self.spans if spans)

    def busiest(self) -> float:
        loads = [sum(task.seconds for task in program) for program in self.programs]
        shared = defaultdict[str, float](float)
        for host, load in zip(self._hosts, loads, strict=True):
            shared[host] += load / len(self._cores[host]) if host in self._cores else 0
        return max(*loads, *shared.values(), *self._card_loads.values())

    def _play(self) -> None:
        arrivals: dict[Hashable, float] = {}
        waiting: dict[Hashable, tuple[float, int]] = {}
        ready = [(0.0, process) for process in range(len(self.programs))]
        while ready:
            time, process = heapq.heappop(ready)
            program, spans, cores = self.programs[process], self.spans[process], self._cores.get(self._hosts[process])
            while len(spans) < len(program):
                name, op, seconds, awaits, message, _, _ = program[len(spans)]
                if awaits is not None:
                    if awaits not in arrivals:
                        waiting[awaits] = (time, process)
                        break
                    time = max(time, arrivals[awaits])
                if (cores or message) and ready and ready[0][0] < time:  # what is shared is taken in order of time
                    heapq.heappush(ready, (time, process))
                    break
                if cores and seconds:
                    time = max(time, cores[0])
                    heapq.heapreplace(cores, time + seconds)
                spans.append(Span(name, op, time, time := time + seconds))
                if message:
                    arrivals[message.key] = arrival = self._arrival(process, message, time)
                    if message.key in waiting:
                        since, reader = waiting.pop(message.key)
                        heapq.heappush(ready, (max(since, arrival), reader))

    def _arrival(self, source: int, message: Message, time: float) -> float:
        here, there = self._hosts[source], self._hosts[message.target]
        if here == there:
            return time + self.hardware.within_host.latency * message.rounds
        link = self.hardware.between_hosts
        seconds = message.nbytes * message.rounds / link.bandwidth
        for card in ((here, "out"), (there, "in")):
            time = max(time, self._cards.get(card, 0.0))
            self._cards[card] = time + seconds
            self._card_loads[card] += seconds
        return time + seconds + link.latency * message.rounds
