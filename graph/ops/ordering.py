"""Ops on the order of the values along the last axis. Ties go to the lower position."""

import numpy as np

from sparcel.graph.ops.lookup import gather_gradient
from sparcel.graph.ops.movement import all_but
from sparcel.graph.registry import Axes, define, each
from sparcel.graph.tracer import bind
from sparcel.graph.types import INDEX, Type, Typed, type_of


def _last_axis_whole(x: Typed, **_: int) -> Axes:
    labels = all_but(x, len(x.shape) - 1)
    return Axes([labels], [labels])


def _top_k_type(x: Typed, *, k: int) -> Type:
    size = x.shape[-1]
    if k < 0 or (size is not None and k > size):
        raise ValueError(f"there are no {k} largest among {size} values")
    return Type((*x.shape[:-1], k), INDEX)


def _descending(x: np.ndarray) -> np.ndarray:
    """A stable order from the largest down, with NaN first, as `argmax` has it."""
    return x.shape[-1] - 1 - np.argsort(x[..., ::-1], -1, kind="stable")[..., ::-1]


def _top_k(x: np.ndarray, *, k: int) -> np.ndarray:
    size = x.shape[-1]
    if k > size:
        raise ValueError(f"there are no {k} largest among {size} values")
    if k == 1:
        return np.argmax(x, -1, keepdims=True)
    if 0 < 4 * k < size:
        reach = x >= np.partition(x, size - k, -1)[..., size - k, None]
        if (reach.sum(-1) == k).all() and not np.isnan(x).any():  # no tie at the edge, so no full sort
            best = np.nonzero(reach)[-1].reshape(*x.shape[:-1], k)
            return np.take_along_axis(best, _descending(np.take_along_axis(x, best, -1)), -1)
    return _descending(x)[..., :k]


define("TopK", _top_k_type, _top_k, axes=_last_axis_whole)
define(
    "ArgSort",
    lambda x: Type(x.shape, INDEX),
    lambda x: np.argsort(x, -1, kind="stable"),
    axes=_last_axis_whole,
    shaped_like=0,
)
define(
    "Sort",
    type_of,
    np.sort,
    gradient=each(lambda g, y, x: gather_gradient(g, y, x, bind("ArgSort", x), x.ndim - 1)),
    axes=_last_axis_whole,
    exact=False,  # in the signs of zeros
    shaped_like=0,
)


def _search_type(known: Typed, x: Typed, *, side: str) -> Type:
    if len(known.shape) != 1 or side not in ("left", "right"):
        raise ValueError("it searches a vector, from the side 'left' or 'right'")
    return Type(x.shape, INDEX)


define(
    "SearchSorted",
    _search_type,
    lambda known, x, *, side: np.searchsorted(known, x, side),
    axes=lambda known, x, *, side: Axes([["known"], all_but(x)], [all_but(x)]),  # a count, so pieces add up
)
