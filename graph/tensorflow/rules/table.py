"""Declaring the rule for an op, and what rules share.

A rule takes the node's inputs by position and the attributes that it names by keyword, with TensorFlow's
defaults. It returns one output or a list. A value is a plain array for as long as it depends on no input.
"""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple, TypeVar

import numpy as np

from sparcel.graph.gradients import grad
from sparcel.graph.ir import Graph
from sparcel.graph.sparse import dense
from sparcel.graph.specialize import Bindings
from sparcel.graph.tracer import Tracer, asarray, bind, dims
from sparcel.graph.types import Array, size_of

F = TypeVar("F", bound=Callable[..., Any])
INT32, FLOAT32 = np.dtype(np.int32), np.dtype(np.float32)
DONE = np.array(True)  # what fetching an op without outputs gives
_LARGE = 1 << 22


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Any]
    attrs: tuple[str, ...]
    outputs: tuple[str, ...] = ()  # their names, where there are several
    counted_by: str = ""  # the attribute that gives, or lists, a varying number of outputs
    writes: int = 0  # how many leading inputs are variables that it assigns to
    passes: bool = False  # it hands inputs on as they are, be they variables or strings

    dtypes: ClassVar = ("T", "dtype", "DstT", "out_type", "output_type", "type")

    def count(self, attrs: Mapping[str, Any]) -> int:
        given = attrs.get(self.counted_by, len(self.outputs))
        return len(given) if isinstance(given, tuple) else int(given)


RULES: dict[str, Rule] = {}


def rule(kinds: str, outputs: str = "", attrs: str = "", **traits: Any) -> Callable[[F], F]:
    """`kinds` and `outputs` list names, with spaces between. So does `attrs`, for a function that takes `**attrs`."""

    def register(function: F) -> F:
        parameters = () if isinstance(function, np.ufunc) else inspect.signature(function).parameters.values()
        taken = (*attrs.split(), *(p.name for p in parameters if p.kind is p.KEYWORD_ONLY))
        RULES.update(dict.fromkeys(kinds.split(), Rule(function, taken, tuple(outputs.split()), **traits)))
        return function

    return register


def rules(functions: Mapping[str, Callable[..., Any]], **traits: Any) -> None:
    for kinds, function in functions.items():
        rule(kinds, **traits)(function)


class Opaque(str):
    """Stands for a value that is no array of numbers. It may be handed on, but not computed with."""


class Either(NamedTuple):
    """What a conditional keeps for its gradient, which is another conditional on the same predicate."""

    pred: Array
    if_true: Any
    if_false: Any


class Cell:
    """A variable, as both TensorFlow's references and its resource handles stand for it."""

    def __init__(self, value: Array) -> None:
        self.first = self.value = value

    @property
    def written(self) -> bool:
        return self.value is not self.first


def read(x: Any) -> Any:
    return x.value if isinstance(x, Cell) else x


class Walk:
    """One lowering in progress."""

    def __init__(self, bindings: Bindings, fixed_sizes: bool, uneven_branches: bool) -> None:
        self.bindings, self.fixed_sizes, self.uneven_branches = bindings, fixed_sizes, uneven_branches
        self.has_dynamic_sizes = self.has_uneven_branches = False  # which say what to try if it fails
        self.cells: list[Cell] = []
        self.sides: dict[int, bool] = {}  # of the branches being traced, by the id of their predicate
        self.checks = self.cell(np.array(True))  # every check passes through this, so that none is dropped as unused

    def cell(self, value: Array) -> Cell:
        self.cells.append(Cell(value))
        return self.cells[-1]

    @contextmanager
    def within(self, pred: Array, side: bool) -> Iterator[None]:
        outer, self.sides = self.sides, {**self.sides, id(pred): side}
        try:
            yield
        finally:
            self.sides = outer

    def call(self, graph: Graph, arguments: Sequence[Any]) -> list[Any]:
        raise NotImplementedError


_walk: ContextVar[Walk] = ContextVar("walk")
walk = _walk.get


@contextmanager
def walking(current: Walk) -> Iterator[None]:
    token = _walk.set(current)
    try:
        yield
    finally:
        _walk.reset(token)


def as_value(x: Any) -> Any:
    """A large array is traced, so that the devices compute with it, and a repeated value is never spelled out."""
    if isinstance(x, (np.ndarray, np.generic)):
        return asarray(x) if x.size > _LARGE else np.asarray(x)
    return x


def required(x: Array, holds: Array, message: str) -> Array:
    """`x`, in a step that fails unless `holds`, which broadcasts to it."""
    if not isinstance(holds, Tracer) and np.all(holds):
        return x
    return bind("Require", asarray(x), holds, message=message)


def check(holds: Array, message: str) -> None:
    walk().checks.value = required(walk().checks.value, np.all(holds), message)


def positions(ids: Array, size: Array) -> Array:
    """Ids as rows. Unlike NumPy, TensorFlow takes none that is negative."""
    return bind("CheckIds", required(ids, ids >= 0, "an index is negative"), size)


def take(x: Array, ids: Array, axis: int = 0) -> Array:
    axis %= x.ndim
    rows = bind("Gather", np.moveaxis(x, axis, 0), positions(ids, x.shape[axis]))
    return np.moveaxis(rows, range(ids.ndim), range(axis, axis + ids.ndim))


def widened(x: Array, like: Array) -> Array:
    """`x` with axes added at the end, so that it lines up with the leading ones of `like`."""
    return np.expand_dims(x, tuple(range(x.ndim, like.ndim)))


def flat(x: Array, leading: int) -> Array:
    """`x` with its `leading` axes as one."""
    size = size_of(dims(x)[:leading])
    return x.reshape(-1 if size is None else size, *x.shape[leading:])


def pulled_back(function: Callable[[Array], Array], x: Array, g: Array) -> Array:
    """The gradient by `x`, where `g` is that by the function's result."""
    return dense(grad(lambda x: (function(x) * g).sum())(x))
