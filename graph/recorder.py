"""The state of a trace in progress: the graph that it appends to, and where new nodes come from."""

from __future__ import annotations

import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any

import numpy as np

from sparcel.graph.errors import GraphError, TraceError, at
from sparcel.graph.ir import Graph, Node, Value, add_node
from sparcel.graph.types import is_supported

_LIBRARIES = ("sparcel", "numpy", "scipy", "contextlib", "functools")


@dataclass(frozen=True)
class Scope:
    """What new nodes inherit. Without a `source`, each takes the user's line from the call stack."""

    prefix: str = ""
    device: str | None = None
    source: str | None = None


PerStep = tuple[Callable[[int], Any], Value | None]  # a function of a counter, or with None of the job's steps
_scope: ContextVar[Scope] = ContextVar("scope", default=Scope())  # noqa: B039 (it is frozen)
_recorder: ContextVar[Recorder | None] = ContextVar("recorder", default=None)


@dataclass(eq=False)
class Recorder:
    """Appends to one graph. Under a `parent`, the graph is a body, and outer values become its inputs."""

    graph: Graph = field(default_factory=Graph)
    parent: Recorder | None = None
    training: bool = True
    captures: dict[Value, Value] = field(default_factory=dict)  # the parent's value -> the input here
    per_step: dict[str, PerStep] = field(default_factory=dict)  # inputs that the driver computes
    follows_counters: bool = False  # whether the driver may be taken to know a schedule's counter
    same_rows: dict[Value, Value] = field(default_factory=dict)  # for an input, the first that has equally many
    masks: dict[tuple[Value, ...], Value] = field(default_factory=dict)  # by the positions that np.nonzero gave
    lengths: dict[Value, Value] = field(default_factory=dict)  # of a Ragged, by its offsets
    for_products: dict[Value, Callable[[], Any]] = field(default_factory=dict)  # each makes it again, as a transpose
    draws: int = 0
    iteration: Value | None = None  # in a loop, the number of rounds before this one
    refusal: TraceError | None = None  # kept, because NumPy replaces errors raised during its conversions
    caller: FrameType | None = field(default_factory=lambda: _user_frame())  # its line is no part of the model
    _constants: dict[Hashable, tuple[Any, Value]] = field(default_factory=dict)

    @property
    def root(self) -> Recorder:
        return self.parent.root if self.parent else self

    def add(self, op: str, inputs: Sequence[Value] = (), name: str | None = None, /, **attrs: Any) -> Node:
        scope = _scope.get()
        source = scope.source or user_line(unless=self.root.caller)
        name = name or f"{scope.prefix}{op}_{len(self.graph.nodes)}"
        device = scope.device if inputs else None  # a source is wherever it is needed
        try:
            return add_node(self.graph, op, inputs, attrs, name=name, device=device, source=source)
        except GraphError as error:
            raise TraceError(f"{op}: {error.__cause__ or error}{at(source)}") from None

    def constant(self, given: Any) -> Value:
        """One node for an array, however often it is used, unless it was changed in between."""
        array = np.asarray(given)
        if not is_supported(array.dtype):
            raise refuse(f"values of dtype {array.dtype} cannot be traced; use booleans, integers or floats")
        # Whether equal integers are one object depends on caches, and two traces must come out alike.
        value, key = compact(array), (given,) if type(given) is int else id(given)
        if key in self._constants:
            known = self._constants[key][1]
            if known.shape == array.shape and np.array_equal(known.node.attrs["value"], value, equal_nan=True):
                return known
        made = self.add("Const", value=value.copy(), shape=array.shape).outputs[0]
        self._constants[key] = (given, made)
        return made

    def reach(self, owner: Recorder, value: Value) -> Value:
        """A value of `owner`, this trace or one around it, as this graph sees it."""
        if owner is self:
            return value
        if self.parent is None:
            raise refuse("a traced value from another trace is used; pass it as an argument or return it")
        outer = self.parent.reach(owner, value)
        if outer not in self.captures:
            self.captures[outer] = self.add("Input", shape=outer.shape, dtype=outer.dtype).outputs[0]
        return self.captures[outer]


def compact(array: np.ndarray) -> np.ndarray:
    """`array` without the repeats that broadcasting made."""
    return array[(*(slice(1) if stride == 0 else slice(None) for stride in array.strides), ...)]


def active() -> Recorder | None:
    return _recorder.get()


@contextmanager
def recording(recorder: Recorder | None) -> Iterator[None]:
    token = _recorder.set(recorder)
    try:
        yield
    finally:
        _recorder.reset(token)


@contextmanager
def scope(**changes: Any) -> Iterator[None]:
    token = _scope.set(replace(_scope.get(), **changes))
    try:
        yield
    finally:
        _scope.reset(token)


def is_users(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES


def _user_frame() -> FrameType | None:
    frame: FrameType | None = sys._getframe(1)
    while frame and not is_users(frame):
        frame = frame.f_back
    return frame


def user_line(unless: FrameType | None = None) -> str | None:
    frame = _user_frame()
    return f"{frame.f_code.co_filename}:{frame.f_lineno}" if frame and frame is not unless else None


def refuse(message: str) -> TraceError:
    """A TraceError that names the user's line."""
    error = TraceError(message + at(_scope.get().source or user_line()))
    if recorder := active():
        recorder.root.refusal = error
    return error
