"""A random draw in a trace: a function of the step's key, which draw it is, the loop's round and the position."""

import operator
from typing import Any

import numpy as np

from sparcel.graph.feeds import RANDOM_KEY
from sparcel.graph.recorder import active, refuse
from sparcel.graph.tracer import Tracer, bind
from sparcel.graph.tracing import root_input
from sparcel.graph.types import INDEX, Array

_STRIDE = 0x2545F4914F6CDD1D  # odd, so that draws get distinct keys
_untraced = np.random.default_rng()


def draw(shape: Any, dtype: Any, normal: bool = False) -> Array:
    """`shape` may be the `.shape` of a traced array whose leading size depends on data."""
    sizes = list(shape) if isinstance(shape, (tuple, list, np.ndarray)) else [shape]
    first, *row = sizes or [1]
    if any(isinstance(size, Tracer) for size in row):
        raise refuse("only the leading size of a random draw may depend on data")
    attrs = {"row": tuple(map(operator.index, row)), "dtype": np.dtype(dtype), "normal": normal}
    values = bind("Random", _next_key(), _row_numbers(first), **attrs)
    return values if sizes else values[0]


def fresh_key() -> Array:
    """For draws outside any job."""
    return _untraced.integers(2**63)


def _next_key() -> Array:
    recorder = active()
    if recorder is None:
        return fresh_key()
    recorder.root.draws += 1
    key = root_input(RANDOM_KEY, INDEX) ^ np.int64(recorder.root.draws * _STRIDE % 2**63)
    while recorder:
        if recorder.iteration:
            key = bind("Random", key, Tracer(recorder, recorder.iteration), row=(), dtype=INDEX)
        recorder = recorder.parent
    return key


def _row_numbers(count: Any) -> Array:
    if isinstance(count, Tracer):
        return np.cumsum(bind("Repeat", np.ones(1, INDEX), count.astype(INDEX, copy=False)[None])) - 1
    recorder = active()
    if recorder is None:
        return np.arange(count)
    return Tracer(recorder, recorder.add("Iota", start=0, stop=operator.index(count)).outputs[0])
