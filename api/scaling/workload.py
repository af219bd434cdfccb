"""A model's step and some of its batches, apart from any devices."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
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
from sparcel.graph.feeds import RANDOM_KEY, checked_feed, feed_name
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Graph, find_value
from sparcel.graph.specialize import specialize
from sparcel.job import Job
from sparcel.partition.devices import Hardware
from sparcel.partition.plan import Plan
from sparcel.partition.planner import make_plan
from sparcel.partition.strategy import Strategy, check_patterns
from sparcel.trainer import Trainer

_KEPT_BATCHES = 16


@dataclass(frozen=True, eq=False)
class Workload:
    """Where a method takes `times`, each batch is that many times as large as those that were given."""

    trace: Callable[[Arguments], Computation]
    batches: Sequence[Arguments]  # all of one signature
    examples: int  # in each of them
    strategy: Strategy
    origin: Engine  # only read, for its seed and its variables

    def plan(self, hardware: Hardware, times: int = 1) -> Plan:
        def stretched(name: str) -> np.ndarray:  # planning reads shapes only, so this takes no memory
            array = self.batches[0].feeds[name]
            return np.broadcast_to(np.zeros((), array.dtype), (len(array) * times, *array.shape[1:]))

        return make_plan(self.trace(self._resized(0, times, stretched)).graph, hardware, self.strategy)

    def requests(self, times: int = 1) -> list[Request]:
        def joined(k: int) -> Arguments:
            parts = [self.batches[(k * times + j) % len(self.batches)].feeds for j in range(times)]
            return self._resized(k, times, lambda name: np.concatenate([part[name] for part in parts]))

        batches = [joined(k) for k in range(-(-len(self.batches) // times))]
        computation = self.trace(batches[0])
        nodes = [value.node for value in computation.graph.inputs]
        fed = [node for node in nodes if feed_name(node) not in (RANDOM_KEY, *computation.per_step)]
        return [
            Request(computation, batch.feeds | {feed_name(node): checked_feed(node, batch.feeds) for node in fed})
            for batch in batches
        ]

    def start(self, devices: int | Cluster | None) -> Engine:
        """Devices that hold a copy of the model's state."""
        initial = {name: self._value(name) for name in self.origin.variables.all}
        return Engine(initial, devices, self.strategy, self.origin.seed)

    def _resized(self, k: int, times: int, resize: Callable[[str], np.ndarray]) -> Arguments:
        batch = self.batches[k]
        names = [name for name, x in batch.feeds.items() if name in batch.ragged or x.shape[:1] == (self.examples,)]
        return batch if times == 1 else batch._replace(feeds=batch.feeds | {name: resize(name) for name in names})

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
) -> Workload:
    """`model` is a Trainer, a Job, a Session, a Graph or a function of a batch."""
    runner = _as_runner(model)
    if fetches and not isinstance(runner, Session):
        raise TraceError("only a graph has values to fetch by name; a step or a function gives its own outputs")
    is_batch = batch_size is None and isinstance(data, (Mapping, tuple, list))
    given = [as_arrays(data)] if is_batch else list(islice(Batches(data, batch_size).epoch(0), _KEPT_BATCHES))
    if not given:
        raise TraceError("the data has no batches")
    if isinstance(runner, Session) and not isinstance(given[0], Mapping):
        raise TraceError("a graph's data is a dict from the names of its inputs to arrays")
    batches = [take_apart(batch, "" if isinstance(runner, Session) else "batch").sharing() for batch in given]
    examples = batches[0].example_count()
    if batch_size and examples < batch_size:
        raise TraceError(f"batch_size is {batch_size}, but the data has only {examples} examples")
    strategy = strategy or runner._engine.strategy
    check_patterns(strategy, runner._engine.variables.all)

    def trace(batch: Arguments) -> Computation:
        if isinstance(runner, Session):
            return _specialized(runner._graph, batch.feeds, fetches)
        return runner._checked_trace(runner._step, batch, is_step=True)

    alike = [batch for batch in batches if batch.signature() == batches[0].signature()]
    return Workload(trace, alike, examples, strategy, runner._engine)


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
