"""What Session and Job are built on: devices that hold state, and run one planned graph after another."""

from __future__ import annotations

import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from typing import Any

import numpy as np

from sparcel.cluster.cluster import Cluster, as_cluster
from sparcel.cluster.dispatcher import Dispatcher, Ticket
from sparcel.cluster.variables import Variables
from sparcel.graph.codec import encode_graph, pack
from sparcel.graph.errors import SparcelError, StepError
from sparcel.graph.feeds import RANDOM_KEY, fed_part
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Graph, Node
from sparcel.graph.ops.random import derive_key
from sparcel.partition.plan import Plan, homes_in
from sparcel.partition.planner import make_plan
from sparcel.partition.strategy import Strategy, check_patterns

_KEPT_PROGRAMS = 32
_PIPELINE_DEPTH = 8


@dataclass(frozen=True, eq=False)
class Computation:
    """A one-device graph, the inputs that Python computes from the step, and what to make of its outputs."""

    graph: Graph
    per_step: Mapping[str, Callable[[int], Any]] = field(default_factory=dict)
    finish: Callable[[list[np.ndarray]], Any] = list
    is_step: bool = True  # whether running it counts as a step


@dataclass(frozen=True, eq=False)
class Request:
    computation: Computation
    feeds: Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class _Loaded:
    """A plan whose subgraphs are on their devices."""

    number: int
    plan: Plan
    inputs: Mapping[int, Sequence[Node]]  # for each device with work to do
    outputs: Sequence[int]  # each output's device
    updates: bool


class Engine:
    def __init__(
        self,
        initial: Mapping[str, np.ndarray | Initializer],
        devices: int | Cluster | None,
        strategy: Strategy | None,
        seed: int,
    ) -> None:
        self.strategy, self.seed = strategy or Strategy(), int(seed)
        check_patterns(self.strategy, initial)
        self.cluster = as_cluster(devices)
        self.steps = 0
        self.plan: Plan | None = None
        self._computations: OrderedDict[Hashable, Computation] = OrderedDict()
        self._loaded: OrderedDict[Computation, _Loaded] = OrderedDict()
        self._numbers = count()
        owned = self.cluster is not devices
        try:
            crew = self.cluster._hire()
        except BaseException:
            if owned:
                self.cluster.close()
            raise
        self._release = weakref.finalize(self, *((self.cluster.close,) if owned else (self.cluster._dismiss, crew)))
        self.dispatcher = Dispatcher(crew, [device.name for device in self.cluster.devices])
        self.variables = Variables(self.dispatcher, initial)

    def close(self) -> None:
        self.dispatcher.broken = SparcelError(
            "this job is closed, and its devices are gone; read its state before closing"
        )
        self._release()

    def cached(self, key: Hashable, make: Callable[[], Computation]) -> Computation:
        self._computations[key] = self._computations.pop(key) if key in self._computations else make()
        if len(self._computations) > _KEPT_PROGRAMS:
            self._computations.popitem(last=False)
        return self._computations[key]

    def run(self, request: Request) -> Any:
        self.dispatcher.cancel()
        loaded = self._load(request.computation)
        return self._finish(request, loaded, self._submit(request, loaded, self.steps))

    def stream(self, requests: Iterable[Request]) -> Iterator[Any]:
        """Like `run` on each, but the next is fed while this one runs.

        A request is applied only when its result is asked for, so between results the state is what they say.
        """
        source, window = iter(requests), deque[_Flight]()
        ended: Exception | None = None  # it waits until all before it has been run
        for position in count(1):
            while ended is None and len(window) < self._depth(window):
                try:
                    window.append(_Flight(next(source)))
                except Exception as error:
                    ended = error
            if not window:
                break
            self._launch(window)
            flight = window.popleft()
            assert flight.loaded and flight.ticket
            try:
                result = self._finish(flight.request, flight.loaded, flight.ticket)
            except StepError as error:
                taken = " and ".join(f"batch {position + k}" for k in range(len(window) + 1))
                raise StepError(f"{error}. No state changed; taken and not applied, counting from 1: {taken}") from None
            yield result
        if ended is not None and not isinstance(ended, StopIteration):
            raise ended

    def _depth(self, window: Sequence[_Flight]) -> int:
        stateless = window and not window[0].request.computation.graph.updates
        return _PIPELINE_DEPTH if stateless and self.strategy.objective == "throughput" else 2

    def _launch(self, window: Sequence[_Flight]) -> None:
        """Start what is not running: new requests, and those that gave way to something else in between."""
        if not (window[0].ticket and self.dispatcher.is_open(window[0].ticket)):
            self.dispatcher.cancel()
        step = self.steps
        for flight in window:
            if not (flight.ticket and self.dispatcher.is_open(flight.ticket)):
                if flight is not window[0] and flight.request.computation not in self._loaded:
                    return  # planning may fail or move variables, so it waits its turn
                flight.loaded = self._load(flight.request.computation)
                flight.ticket = self._submit(flight.request, flight.loaded, step)
            step += flight.request.computation.is_step

    def _load(self, computation: Computation) -> _Loaded:
        self.dispatcher.check()
        if computation in self._loaded:
            self._loaded.move_to_end(computation)
            return self._loaded[computation]
        # Homes that were chosen only for reading need not bind training.
        moving = bool(computation.graph.updates) and self.variables.can_move()
        plan = make_plan(
            computation.graph, self.cluster._hardware, self.strategy, {} if moving else self.variables.homes()
        )
        while self._loaded and (moving or len(self._loaded) >= _KEPT_PROGRAMS):
            _, old = self._loaded.popitem(last=False)
            for device in old.inputs:
                self.dispatcher.tell(device, ("unload", old.number))
        if moving:
            self.variables.unsettle()
        self.variables.settle(homes_in(plan))
        number, busy = next(self._numbers), {k: graph for k, graph in enumerate(plan.subgraphs.values()) if graph.nodes}
        for device, graph in busy.items():
            self.dispatcher.tell(device, ("load", number), [np.frombuffer(pack(encode_graph(graph)), np.uint8)])
        inputs = {device: [value.node for value in graph.inputs] for device, graph in busy.items()}
        outputs = [self.dispatcher.names.index(plan.placement[value.node.name]) for value in plan.graph.outputs]
        self._loaded[computation] = _Loaded(number, plan, inputs, outputs, bool(plan.graph.updates))
        if plan.graph.updates:
            self.variables.fix()
        return self._loaded[computation]

    def _submit(self, request: Request, loaded: _Loaded, step: int) -> Ticket:
        feeds = {
            name: np.asarray(schedule(step), np.float64) for name, schedule in request.computation.per_step.items()
        }
        if RANDOM_KEY in request.computation.graph:
            feeds[RANDOM_KEY] = np.array(derive_key(self.seed, step))
        feeds |= request.feeds
        header = (loaded.number, loaded.updates)
        work = {device: (header, [fed_part(node, feeds) for node in nodes]) for device, nodes in loaded.inputs.items()}
        return self.dispatcher.submit("run", work)

    def _finish(self, request: Request, loaded: _Loaded, ticket: Ticket) -> Any:
        with self.dispatcher.shield:  # the count and the commit go together
            answers = {
                device: iter(arrays) for device, arrays in self.dispatcher.finish(ticket, loaded.updates).items()
            }
            if request.computation.is_step:
                self.steps, self.plan = self.steps + 1, loaded.plan
        return request.computation.finish([next(answers[device]).copy() for device in loaded.outputs])


@dataclass(eq=False)
class _Flight:
    request: Request
    loaded: _Loaded | None = None
    ticket: Ticket | None = None
