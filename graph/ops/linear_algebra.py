"""Factorisations and solves, on stacks of square float matrices. A stack splits along its leading axes."""

from typing import Any

import numpy as np

from sparcel.graph.registry import Axes, define, each
from sparcel.graph.tracer import bind
from sparcel.graph.types import Array, Type, Typed, fits, type_of


def _square(a: Typed) -> Type:
    if len(a.shape) < 2 or a.shape[-1] != a.shape[-2] or a.dtype not in (np.float32, np.float64):
        raise ValueError(f"it takes square matrices of float32 or float64, not {type_of(a)}")
    return type_of(a)


def _stack(a: Typed) -> list[Any]:
    return list(range(len(a.shape) - 2))


def _solve_type(a: Typed, b: Typed) -> Type:
    if _square(a).dtype != b.dtype or not fits(a.shape[:-1], b.shape[:-1]):
        raise ValueError(f"matrices of type {type_of(a)} do not fit right-hand sides of type {type_of(b)}")
    return type_of(b)


def _solve_gradient(gs: list[Array], ys: list[Array], xs: list[Array], wanted: list[bool]) -> list[Array]:
    by_b = bind("Solve", xs[0].mT, gs[0])
    return [-by_b @ ys[0].mT if wanted[0] else None, by_b]


def _cholesky_gradient(g: Array, lower: Array, a: Array) -> Array:
    """NumPy reads only the lower triangle, so the whole gradient goes there."""
    halved = np.tri(a.shape[-1], dtype=a.dtype) - np.eye(a.shape[-1], dtype=a.dtype) / 2
    both = bind("Solve", lower.mT, bind("Solve", lower.mT, halved * (lower.mT @ g)).mT)
    return halved * (both + both.mT)


def _log_det_gradient(gs: list[Array], ys: Any, xs: list[Array], wanted: Any) -> list[Array]:
    return [None if gs[1] is None else gs[1][..., None, None] * np.linalg.inv(xs[0]).mT]


define(
    "Solve",
    _solve_type,
    np.linalg.solve,
    gradient=_solve_gradient,
    axes=lambda a, b: Axes([[*_stack(a), None, None], [*_stack(a), None, "side"]], [[*_stack(a), None, "side"]]),
    flops=lambda a, b: a.shape[-1] * (np.prod(a.shape) * 2 / 3 + np.prod(b.shape) * 2),
    exact=False,
)
define(
    "Cholesky",
    _square,
    np.linalg.cholesky,
    gradient=each(_cholesky_gradient),
    axes=lambda a: Axes([[*_stack(a), None, None]], [[*_stack(a), None, None]]),
    flops=lambda a: a.shape[-1] * np.prod(a.shape) / 3,
    exact=False,
)
define(  # the determinant's sign, and the logarithm of its size
    "LogDet",
    lambda a: [Type(_square(a).shape[:-2], a.dtype)] * 2,
    np.linalg.slogdet,
    gradient=_log_det_gradient,
    axes=lambda a: Axes([[*_stack(a), None, None]], [_stack(a)] * 2),
    flops=lambda a: a.shape[-1] * np.prod(a.shape) * 2 / 3,
    exact=False,
    several=True,
)
