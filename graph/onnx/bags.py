"""PyTorch exports an EmbeddingBag as a Loop with a round for each bag. Here all the rounds run at once.

round k:  Reduce(Gather(table, ids[starts[k] : ends[k]]) * Unsqueeze(weights[starts[k] : ends[k]]))
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.ir import Graph, Value
from sparcel.graph.onnx.table import LOWERINGS, take
from sparcel.graph.ops.lookup import run_positions
from sparcel.graph.tracer import bind, dims, is_traced
from sparcel.graph.types import INDEX, Array


class NoBags(Exception):
    """The loop does something else."""


def _expect(condition: Any) -> None:
    if not condition:
        raise NoBags


class _Body:
    """`fixed` gives a value that is the same in every round, or raises NoBags."""

    def __init__(self, graph: Graph, fixed: Callable[[Value], Any]) -> None:
        self.graph, self.fixed = graph, fixed

    def arguments(self, value: Value, kind: str, names: str, **wanted: Any) -> list[Value]:
        """The first inputs of a node of this kind. The others, by their `names`, and its attributes are as wanted."""
        node = value.node
        _expect(node.attrs.get("kind") == kind)
        inputs = [None if k is None else node.inputs[k] for k in node.attrs["given"]]
        named, found = dict(zip(names.split(), inputs, strict=False)), dict(node.attrs["attributes"])
        found |= {name: self.fixed(x) for name, x in named.items() if x and name in wanted}
        for name in found.keys() | wanted.keys():
            _expect(not is_traced(given := found.get(name)) and name in wanted)
            _expect((None if given is None else np.ravel(given).tolist()) in wanted[name])
        first = [named.get(name) for name in names.split() if name not in wanted]
        _expect(all(first))
        return [*filter(None, first)]

    def bound(self, value: Value) -> Value:
        """The vector from which each round takes its own entry."""
        (entry,) = self.arguments(value, "Unsqueeze", "x axes", axes=[[0]])
        vector, k = self.arguments(entry, "Gather", "x ids", axis=[None, [0]])
        _expect(k is self.graph.inputs[0])
        return vector

    def run(self, value: Value) -> tuple[Array, list[Value]]:
        """The vector that is sliced, and the bounds."""
        x, *bounds = self.arguments(value, "Slice", "x start end axes steps", axes=[None, [0]], steps=[None, [1]])
        return self.fixed(x), [*map(self.bound, bounds)]


def pooled(graph: Graph, fixed: Callable[[Value], Any], count: int) -> Array:
    """What a Loop of `count` rounds with this body collects, or NoBags."""
    body, kind = _Body(graph, fixed), graph.outputs[-1].node.attrs.get("kind", "")
    _expect(count > 0 and len(graph.outputs) == 2 and kind in ("ReduceSum", "ReduceMean", "ReduceMax"))
    _expect(not is_traced(again := fixed(graph.outputs[0])) and np.all(again))
    options: dict[str, Any] = {"axes": [[0]], "keepdims": [[0]], "noop_with_empty_axes": [None, [0], [1]]}
    (rows,), scale = body.arguments(graph.outputs[1], kind, "x axes", **options), None
    if rows.node.attrs.get("kind") == "Mul":
        rows, column = body.arguments(rows, "Mul", "a b")
        scale = body.run(*body.arguments(column, "Unsqueeze", "x axes", axes=[[1]]))
    matrix, run = body.arguments(rows, "Gather", "x ids", axis=[None, [0]])
    table, (ids, bounds) = fixed(matrix), body.run(run)
    starts, ends = map(fixed, bounds)
    _expect(table.ndim == 2 and table.dtype.kind == "f" and ids.ndim == starts.ndim == ends.ndim == 1)
    _expect(min(dims(starts)[0] or 0, dims(ends)[0] or 0) >= count)
    _expect(scale is None or (scale[1] == bounds and dims(scale[0]) == dims(ids)))
    return _reduced(kind, table, ids, scale and scale[0], starts[:count], ends[:count])


def _reduced(kind: str, table: Array, ids: Array, weights: Array | None, starts: Array, ends: Array) -> Array:
    size = ids.shape[0]
    starts, ends = (np.clip(np.where(x < 0, x + size, x), 0, size).astype(INDEX) for x in (starts, ends))
    lengths = np.maximum(ends - starts, 0)

    def rows_at(pick: Callable[[Array], Array]) -> Array:
        rows = take(table, pick(ids))
        return rows if weights is None else rows * pick(weights)[..., None]

    if not is_traced(starts, ends) and lengths[0] and _tile(starts, ends, size):  # as the rows of a matrix do
        return LOWERINGS[kind](rows_at(lambda x: x.reshape(len(starts), lengths[0])), np.array([1]), keepdims=0)
    rows = rows_at(partial(take, ids=run_positions(starts, lengths)))
    if kind == "ReduceMax":
        return bind("SegmentMax", rows, lengths)
    return bind("SegmentSum", rows, lengths, mean=kind == "ReduceMean")


def _tile(starts: np.ndarray, ends: np.ndarray, size: int) -> bool:
    edges = np.arange(len(starts) + 1) * (size // len(starts))
    return edges[-1] == size and np.array_equal(starts, edges[:-1]) and np.array_equal(ends, edges[1:])
