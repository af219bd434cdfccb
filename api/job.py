"""A step function and its state, on devices."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from sparcel.cluster.cluster import Cluster
from sparcel.cluster.engine import Engine, Request
from sparcel.cluster.programs import Computation
from sparcel.cluster.recovery import Checkpoints
from sparcel.cluster.runner import Runner
from sparcel.cluster.timeline import write_trace
from sparcel.frames import as_arrays
from sparcel.graph import tree
from sparcel.graph.arguments import Arguments, as_leaf, take_apart, variable
from sparcel.graph.errors import TraceError
from sparcel.graph.initializers import Initializer
from sparcel.graph.ir import Value
from sparcel.graph.pairing import paired_lengths
from sparcel.graph.recorder import Recorder
from sparcel.graph.schedules import counts_steps
from sparcel.graph.sparse import dense
from sparcel.graph.sparse_apply import kept_sparse
from sparcel.graph.tracer import asarray, lift
from sparcel.graph.tracing import check_repeatable, output_values, tracing
from sparcel.graph.types import type_of
from sparcel.handles import handles
from sparcel.partition.strategy import Strategy


class Job(Runner):
    """Runs `step(state, batch) -> (new_state, outputs)`. State, batches and outputs are trees of arrays."""

    def __init__(
        self,
        step: Callable[[Any, Any], tuple[Any, Any]],
        state: Any,
        *,
        devices: int | Cluster | None = None,
        strategy: Strategy | None = None,
        checkpoints: Checkpoints | None = None,
        seed: int = 0,
    ) -> None:
        leaves = tree.flatten(state)
        self._step, self._repeatable = hashable(step), False
        self._names = tree.map_paths(lambda path, _: self._name(path), state)
        initial = {self._name(path): _first_value(leaf, self._name(path), seed) for path, leaf in leaves.items()}
        if len(initial) < len(leaves):
            names = [*map(self._name, leaves)]
            raise TraceError(f"two leaves would both be the variable {max(names, key=names.count)!r}; rename one")
        self._zeros = {name for name, first in initial.items() if not first.shape and not np.asarray(first)}
        self._engine = Engine(initial, devices, strategy, seed, checkpoints)

    @property
    def steps(self) -> int:
        """How many steps have been applied."""
        return self._engine.steps

    @property
    def state(self) -> Any:
        """The state's tree, with a handle for each leaf."""
        return handles(self._engine, self._names)

    def step(self, batch: Any) -> Any:
        """Apply one step, and give its outputs."""
        return self._engine.run(self._request(self._step, batch, is_step=True))

    def run(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Each step's outputs. It takes one batch ahead, and applies it only when its outputs are asked for."""
        if isinstance(batches, Mapping):
            raise TraceError("run takes an iterable of batches; give one batch to step")
        return self._engine.stream(self._request(self._step, batch, is_step=True) for batch in batches)

    def apply(self, fn: Callable[[Any, Any], Any], batch: Any) -> Any:
        """`fn(state, batch)`, computed on the devices. No state changes."""
        return self._engine.run(self._request(hashable(fn), batch, is_step=False))

    def timeline(self, batch: Any, path: str | os.PathLike[str]) -> Any:
        """Apply one step, give its outputs, and write what each device did when, in the Chrome trace format."""
        request = self._request(self._step, batch, is_step=True)
        with open(path, "a"):  # so that a bad path costs no step, and a failed step no file
            outputs, events = self._engine.timed(request)
            assert self._engine.plan
            with open(path, "w") as file:
                write_trace(file, events, self._engine.plan.graph)
        return outputs

    def _name(self, path: str) -> str:
        """The variable for a path in the state."""
        return path or "state"

    def _variable_attrs(self, name: str) -> Mapping[str, Any]:
        return {}

    def _request(self, fn: Callable[[Any, Any], Any], batch: Any, is_step: bool) -> Request:
        arguments = batch if isinstance(batch, Arguments) else take_apart(as_arrays(batch), "batch")
        try:
            return self._request_for(fn, arguments, is_step)
        except TraceError:  # sizes may be equal by chance, so more arrays may vary with a Ragged than it seems, or none
            if (more := arguments.varying(arguments.bags)).ragged != arguments.ragged:
                with suppress(TraceError):
                    return self._request_for(fn, more, is_step)
            if arguments.ragged.keys() == arguments.bags:
                raise
        return self._request_for(fn, arguments.varying(()), is_step)

    def _request_for(self, fn: Callable[[Any, Any], Any], arguments: Arguments, is_step: bool) -> Request:
        computation = self._computation(fn, arguments, is_step)
        if computation.paired:  # other lengths are equal only by chance, and in ever new ways that would each be traced
            arguments = arguments.sharing(computation.paired)
            computation = self._computation(fn, arguments, is_step)
        return Request(computation, arguments.feeds)

    def _computation(self, fn: Callable[[Any, Any], Any], arguments: Arguments, is_step: bool) -> Computation:
        signature: Any = (is_step, type(fn), arguments.signature())  # named tuples of two types can be equal
        return self._engine.cached(fn, signature, lambda: self._checked_trace(fn, arguments, is_step))

    def _checked_trace(self, fn: Callable[[Any, Any], Any], arguments: Arguments, is_step: bool) -> Computation:
        computation = self._trace(fn, arguments, is_step)
        if not (is_step and self._repeatable):
            check_repeatable(computation.graph, self._trace(fn, arguments, is_step).graph)
            self._repeatable |= is_step
        return computation

    def _trace(
        self, fn: Callable[[Any, Any], Any], arguments: Arguments, is_step: bool, in_step: bool = True
    ) -> Computation:
        """`in_step` assumes that each optimiser with a schedule counts from 0, and makes one update."""
        variables = self._engine.variables.all
        with tracing(Recorder(training=is_step, follows_counters=in_step)) as recorder:
            state = tree.map_leaves(
                lambda name: variable(name, variables[name], **self._variable_attrs(name)), self._names
            )
            old = {path: leaf.value for path, leaf in tree.flatten(state).items()}
            outputs = fn(state, arguments.stand_ins())
            if is_step:
                if not isinstance(outputs, (tuple, list)) or len(outputs) != 2:
                    raise TraceError("a step function must return a pair: the new state, and its outputs")
                recorder.graph.updates, outputs = _updates(old, tree.flatten(outputs[0])), outputs[1]
            recorder.graph.outputs = output_values(outputs)
        counters = (counter for _, counter in recorder.per_step.values() if counter)
        if not all(counts_steps(recorder.graph, x) and x.name in self._zeros for x in counters):
            return self._trace(fn, arguments, is_step, in_step=False)
        shape = tree.map_paths(lambda path, _: path, outputs)

        def finish(arrays: list[np.ndarray]) -> Any:
            remaining = iter(arrays)
            return arrays[0][()] if shape == "" else tree.map_leaves(lambda _: next(remaining)[()], shape)

        return Computation(recorder.graph, recorder.per_step, finish, is_step, paired_lengths(recorder.graph))


def hashable(fn: Any) -> Callable[..., Any]:
    """Traces are kept by function. A callable that has no hash, such as a dataclass, then goes by its identity."""
    try:
        hash(fn)
    except TypeError:
        return fn.__call__ if callable(fn) else fn
    return fn


def _first_value(leaf: Any, name: str, seed: int) -> np.ndarray | Initializer:
    return leaf.keyed(seed, name) if isinstance(leaf, Initializer) else as_leaf(leaf, name)


def _updates(old: Mapping[str, Value], leaves: Mapping[str, Any]) -> dict[str, Value]:
    if old.keys() != leaves.keys():
        raise TraceError(f"the new state and the old differ in these paths: {sorted(old.keys() ^ leaves.keys())}")
    updates = {}
    for path, before in old.items():
        after = asarray(dense(leaves[path]))
        if after.dims != before.shape or not np.can_cast(after.dtype, before.dtype, "same_kind"):
            raise TraceError(f"{before.name!r} is {type_of(before)}, and a step cannot make it {type_of(lift(after))}")
        if (value := lift(kept_sparse(before, after.astype(before.dtype, copy=False)))) is not before:
            updates[before.name] = value
    return updates
