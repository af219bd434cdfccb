"""A model's step and some of its batches, apart from any devices."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import numpy as np

from sparcel.batches import Batches
from sparcel.cluster.cluster import Cluster
from sparcel.cluster.engine import Engine, Request
from sparcel.cluster.programs import Computation
from sparcel.cluster.session import Session
from sparcel.frames import as_arrays
from sparcel.graph.arguments import Arguments, take_apart
from sparcel.graph.errors import GraphError, TraceError
from sparcel.graph.feeds import RANDOM_KEY, by_input_name, checked_feed, feed_name
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Graph, find_value
from sparcel.graph.specialize import specialize
from sparcel.job import Job
from sparcel.partition.devices import Hardware
from sparcel.partition.plan import Plan
from sparcel.partition.planner import make_plan
from sparcel.partition.strategy import Strategy, check_patterns
from sparcel.trainer import Trainer


@dataclass(frozen=True, eq=False)
class Workload:
    """Where a method takes `times`, each batch is that many times as large as those that were given."""

    trace: Callable[[Arguments], Computation]
    batches: Sequence[Arguments]  # all of one signature
    examples: int  # in each of them
    strategy: Strategy
    origin: Engine  # only read, for its seed, its step and its variables

    def plan(self, hardware: Hardware, times: int = 1) -> Plan:
        def stretched(name: str, parts: list[np.ndarray]) -> np.ndarray:
            """Planning reads only shapes and the lengths of Raggeds, so the rest takes no memory."""
            if name in self.batches[0].ragged.values():
                return np.concatenate(parts)
            return np.broadcast_to(np.zeros((), parts[0].dtype), (sum(map(len, parts)), *parts[0].shape[1:]))

        return make_plan(self.trace(self._joined(0, times, stretched)).graph, hardware, self.strategy)

    def requests(self, times: int = 1) -> list[Request]:
        firsts = range(0, len(self.batches), times)
        batches = [self._joined(first, times, lambda _, parts: np.concatenate(parts)) for first in firsts]
        computation = self.trace(batches[0])
        nodes = [value.node for value in computation.graph.inputs]
        fed = [node for node in nodes if feed_name(node) not in (RANDOM_KEY, *computation.per_step)]
        return [
            Request(computation, batch.feeds | {feed_name(node): checked_feed(node, batch.feeds) for node in fed})
            for batch in batches
        ]

    def start(self, devices: int | Cluster | None) -> Engine:
        """Devices that hold a copy of the model's state, and go on from its step."""
        initial = {name: self._value(name) for name in self.origin.variables.all}
        engine = Engine(initial, devices, self.strategy, self.origin.seed)
        engine.steps = self.origin.steps
        return engine

    def _joined(self, first: int, times: int, join: Callable[[str, list[np.ndarray]], np.ndarray]) -> Arguments:
        """Only arrays with an entry for each example grow, and the values of such Raggeds."""
        batch = self.batches[first]
        parts = [self.batches[(first + j) % len(self.batches)].feeds for j in range(times)]
        grown = {
            name: join(name, [part[name] for part in parts])
            for name in batch.feeds
            if times > 1 and batch.feeds[batch.ragged.get(name, name)].shape[:1] == (self.examples,)
        }
        return batch._replace(feeds=batch.feeds | grown)

    def _value(self, name: str) -> np.ndarray | Initializer:
        variable = self.origin.variables.all[name]
        if isinstance(variable.source, Initializer) and not variable.edits:
            return variable.source
        return self.origin.variables.read(name, np.arange(variable.rows)).reshape(variable.shape)


def workload(
    model: Any,
    data: Any,
    batch_size: int | None = None,
    strategy: Strategy | None = None,
    fetches: Sequence[str] | None = None,
    kept: int = 16,
) -> Workload:
    """`model` is a Trainer, a Job, a Session, a Graph or a function of a batch. The first `kept` batches are read."""
    runner = _as_runner(model)
    if fetches and not isinstance(runner, Session):
        raise TraceError("only a graph has values to fetch by name; a step or a function gives its own outputs")
    is_batch = batch_size is None and isinstance(data, (Mapping, tuple, list))
    given = [as_arrays(data)] if is_batch else list(islice(Batches(data, batch_size).epoch(0), kept))
    if not given:
        raise TraceError("the data has no batches")
    if isinstance(runner, Session):
        if not isinstance(given[0], Mapping):
            raise TraceError("a graph's data is a dict from the names of its inputs to arrays")
        given = [by_input_name(batch, runner._inputs) for batch in given]
    batches = [take_apart(batch, "" if isinstance(runner, Session) else "batch").sharing() for batch in given]
    if batch_size and (most := max(batch.example_count() for batch in batches)) < batch_size:
        raise TraceError(f"batch_size is {batch_size}, but the data has only {most} examples")
    strategy = strategy or runner._engine.strategy
    check_patterns(strategy, runner._engine.variables.all)

    def trace(batch: Arguments) -> Computation:
        if isinstance(runner, Session):
            return _specialized(runner._graph, batch.feeds, fetches)
        return runner._checked_trace(runner._step, batch, is_step=True)

    alike = _most_usual(batches)
    return Workload(trace, alike, alike[0].example_count(), strategy, runner._engine)


def _most_usual(batches: Sequence[Arguments]) -> list[Arguments]:
    """One plan serves one signature, so these are the batches of the one that holds the most examples."""
    groups: dict[Hashable, list[Arguments]] = {}
    for batch in batches:
        groups.setdefault(batch.signature(), []).append(batch)
    return max(groups.values(), key=lambda group: len(group) * group[0].example_count())


def _as_runner(model: Any) -> Job | Session:
    if isinstance(model, Trainer):
        return model._job
    if isinstance(model, (Job, Session)):
        return model
    if isinstance(model, Graph):
        return Session(model)
    if callable(model):
        return Job(lambda state, batch: (state, model(batch)), {})
    raise TraceError(f"a model is a Trainer, a Job, a Session, a Graph or a function, not {type(model).__name__!r}")


def _specialized(graph: Graph, feeds: Mapping[str, np.ndarray], fetches: Sequence[str] | None) -> Computation:
    wanted = [find_value(graph, fetch) for fetch in fetches] if fetches else graph.outputs
    if not wanted and not graph.updates:
        raise GraphError("the graph declares no outputs; name the values to fetch")
    found = specialize(graph, feeds, wanted).graph
    for value in found.inputs:
        if feed_name(value.node) in feeds:  # a traced graph takes one shape only
            checked_feed(value.node, feeds)
    return Computation(found, finish=lambda arrays: dict(zip(fetches or [v.name for v in wanted], arrays, strict=True)))
