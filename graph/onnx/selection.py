"""Ops whose output size depends on values. What decides the size is computed while lowering."""

from typing import Any

import numpy as np

from sparcel.graph.boxes import survivors
from sparcel.graph.onnx.table import number, op, static, take
from sparcel.graph.types import INDEX, Array


@op("NonZero")
def _non_zero(x: Array) -> Array:
    return np.argwhere(static(x)).T.astype(INDEX)


@op("Compress")
def _compress(x: Array, condition: Array, *, axis: int | None = None) -> Array:
    return take(x.ravel() if axis is None else x, np.flatnonzero(static(condition)), axis or 0)


@op("Unique")
def _unique(x: Array, *, axis: int | None = None, sorted: int = 1) -> tuple[Array, ...]:
    x = x.ravel() if axis is None else x
    _, first, inverse, counts = np.unique(static(x), True, True, True, axis or 0)
    order = np.arange(len(first)) if sorted else np.argsort(first)
    return take(x, first[order], axis or 0), first[order], np.argsort(order)[inverse.ravel()], counts[order]


@op("NonMaxSuppression")
def _non_max_suppression(
    boxes: Array, scores: Array, most: Any = None, overlap: Any = None, least: Any = None, *, center_point_box: int = 0
) -> Array:
    boxes, scores = static(boxes), static(scores)
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (a, b)
    most, overlap = (0 if x is None else number(x) for x in (most, overlap))
    least = -np.inf if least is None else number(least)
    found = []
    for image, label in np.ndindex(scores.shape[:2]):
        kept = survivors(low[image], high[image], scores[image, label], most, overlap, least)
        found += [(image, label, box) for box in kept]
    return np.array(found, INDEX).reshape(-1, 3)
