"""Ops on a SparseTensor, which is a matrix of indices, a value for each of its rows, and a shape."""

import math
from typing import Any

import numpy as np

from sparcel.graph.tensorflow.rules.indexing import unraveled
from sparcel.graph.tensorflow.rules.segments import inverted, segments, tallies
from sparcel.graph.tensorflow.rules.sizes import counting, entries, filled, known, sizing, steady
from sparcel.graph.tensorflow.rules.table import check, positions, rule, take
from sparcel.graph.tracer import bind, is_traced, operand
from sparcel.graph.types import INDEX, Array


@rule("SparseTensorDenseMatMul")
def _product(
    indices: Array, values: Array, shape: Array, x: Array, *, adjoint_a: bool = False, adjoint_b: bool = False
) -> Array:
    row, column = (1, 0) if adjoint_a else (0, 1)
    terms = values[:, None] * take(x.T if adjoint_b else x, indices[:, column])
    return segments("Sum", terms, indices[:, row], known(shape[row]))


@rule("SparseReshape", "output_indices output_shape")
def _reshape(indices: Array, shape: Array, wanted: Array) -> list[Array]:
    old, given = entries(shape), entries(wanted)
    total, rest = math.prod(old), math.prod(np.where(n == -1, 1, n) for n in given)
    new = [np.where(n == -1, total // np.maximum(rest, 1), n) for n in given]
    wanted = np.stack(new).astype(INDEX)
    check((wanted >= 0) & (math.prod(new) == total), "a sparse tensor cannot take a shape of another size")
    flat = sum(indices[:, axis] * math.prod(old[axis + 1 :]) for axis in range(len(old)))
    if len(old) != len(new):
        return [np.stack(unraveled(flat, new), 1), wanted]
    same = steady(np.all(wanted == shape))  # then TensorFlow keeps even an index that is out of range
    if not is_traced(same) and same:
        return [indices, wanted]
    return [np.where(same, indices, np.stack(unraveled(np.where(same, 0, flat), new), 1)), wanted]


@rule("SparseFillEmptyRows", "output_indices output_values empty_row_indicator reverse_index_map")
def _fill_empty_rows(indices: Array, values: Array, shape: Array, default: Array) -> list[Array]:
    """The entries in a stable order by row, with `default` at the start of each row that has none."""
    count: Any = sizing(steady(operand(entries(shape)[0])))
    rows = positions(indices[:, 0], count)
    is_empty = sizing(tallies(rows, count) == 0)
    added = np.nonzero(is_empty)[0]
    starts = added[:, None] * (np.arange(indices.shape[1]) == 0)
    order = np.argsort(np.concatenate([rows, added]), kind="stable")
    joined = np.concatenate([indices, starts]), np.concatenate([values, filled(added.shape, default)])
    places = bind("Gather", inverted(order), counting(rows.shape[0]))
    return [*(bind("Gather", x, order) for x in joined), is_empty, places]


@rule("SparseFillEmptyRowsGrad", "d_values d_default_value")
def _fill_empty_rows_gradient(places: Array, g: Array) -> list[Array]:
    is_given = bind("Scatter", g, positions(places, g.shape[0]), np.ones_like(places)) > 0
    return [take(g, places), np.where(is_given, 0, g).sum()]


@rule("DenseToDenseSetOperation", "result_indices result_values result_shape")
def _set_operation(a: Array, b: Array, *, set_operation: str) -> list[Array]:
    """Each set lies along the last axis. A loss with weights checks their shape by this."""
    x = np.sort(np.concatenate([a, b], -1), -1)
    in_a, in_b = ((x[..., None] == given[..., None, :]).any(-1) for given in (a, b))
    wanted = {"a-b": ~in_b, "b-a": ~in_a, "intersection": in_a & in_b, "union": in_a | in_b}[set_operation]
    kept = sizing(wanted & np.concatenate([np.ones_like(x[..., :1], bool), x[..., 1:] != x[..., :-1]], -1))
    places, counts = np.nonzero(kept), np.cumsum(kept, -1)
    indices = np.stack([*places[:-1], counts[places] - 1], 1)
    return [indices, x[places], operand([*x.shape[:-1], np.max(counts, initial=0)]).astype(INDEX)]
