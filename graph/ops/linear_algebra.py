"""Factorisations and solves, on stacks of float matrices. A stack splits along its leading axes."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from sparcel.graph.registry import Axes, define, each
from sparcel.graph.tracer import bind
from sparcel.graph.types import FULL_FLOATS, Array, Type, Typed, fits, type_of


def _matrices(a: Typed) -> Type:
    if len(a.shape) < 2 or a.dtype not in FULL_FLOATS:
        raise ValueError(f"it takes matrices of float32 or float64, not {type_of(a)}")
    return type_of(a)


def _square(a: Typed) -> Type:
    if _matrices(a).shape[-1] != a.shape[-2]:
        raise ValueError(f"it takes square matrices, not {type_of(a)}")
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


def _lower_half(a: Array) -> np.ndarray:
    return np.tri(a.shape[-1], dtype=a.dtype) - np.eye(a.shape[-1], dtype=a.dtype) / 2


def _cholesky_gradient(g: Array, lower: Array, a: Array) -> Array:
    """NumPy reads only the lower triangle, so the whole gradient goes there."""
    halved = _lower_half(a)
    both = bind("Solve", lower.mT, bind("Solve", lower.mT, halved * (lower.mT @ g)).mT)
    return halved * (both + both.mT)


def _log_det_gradient(gs: list[Array], ys: Any, xs: list[Array], wanted: Any) -> list[Array]:
    return [None if gs[1] is None else gs[1][..., None, None] * np.linalg.inv(xs[0]).mT]


def _or_zeros(gs: list[Array], ys: list[Array]) -> list[Array]:
    return [np.zeros_like(y) if g is None else g for g, y in zip(gs, ys, strict=True)]


def _inverse(x: Array) -> Array:
    """0 for 0: among equal eigenvalues or singular values, the vectors have no derivative, and pass on none."""
    return np.where(x == 0, 0, 1 / np.where(x == 0, 1, x))


def _eigh_gradient(gs: list[Array], ys: list[Array], xs: list[Array], wanted: Any) -> list[Array]:
    (by_values, by_vectors), (values, vectors) = _or_zeros(gs, ys), ys
    turns = _inverse(values[..., None, :] - values[..., None]) * (vectors.mT @ by_vectors)
    both = (vectors * by_values[..., None, :] + vectors @ turns) @ vectors.mT
    return [_lower_half(xs[0]) * (both + both.mT)]


def _svd_types(a: Typed) -> list[Type]:
    *stack, rows, columns = _matrices(a).shape
    rank = min(rows, columns)
    return [Type((*stack, *shape), a.dtype) for shape in ((rows, rank), (rank,), (rank, columns))]


def _svd_gradient(gs: list[Array], ys: list[Array], xs: Any, wanted: Any) -> list[Array]:
    (by_u, by_s, by_vh), (u, s, vh) = _or_zeros(gs, ys), ys
    across, down, left, right = s[..., None, :], s[..., None], u.mT @ by_u, vh @ by_vh.mT
    turns = _inverse(across**2 - down**2) * ((left - left.mT) * across + down * (right - right.mT))
    on_left = u * by_s[..., None, :] + u @ turns + (by_u - u @ left) * _inverse(across)
    return [on_left @ vh + u @ (_inverse(down) * (by_vh - right.mT @ vh))]


def _qr_types(a: Typed) -> list[Type]:
    if None in _matrices(a).shape[-2:] or a.shape[-2] < a.shape[-1]:
        raise ValueError(f"it takes matrices of a fixed size with no more columns than rows, not {type_of(a)}")
    return [type_of(a), Type((*a.shape[:-2], a.shape[-1], a.shape[-1]), a.dtype)]


def _qr_gradient(gs: list[Array], ys: list[Array], xs: Any, wanted: Any) -> list[Array]:
    (by_q, by_r), (q, r) = _or_zeros(gs, ys), ys
    half = _lower_half(r) * (r @ by_r.mT - by_q.mT @ q)
    return [bind("Solve", r, (by_q + q @ (half + half.mT)).mT).mT]


def _factorisation(
    name: str, infer: Callable[..., Any], kernel: Callable[..., Any], gradient: Any, work: float
) -> None:
    """An op from a matrix to several results, which takes `work` times rows times columns squared."""

    def axes(a: Typed) -> Axes:
        given, *made = ([*_stack(a), *[None] * (len(x.shape) - len(_stack(a)))] for x in (a, *infer(a)))
        return Axes([given], made)

    def flops(a: Typed) -> float:
        return work * min(a.shape[-2:]) * math.prod(a.shape)

    define(name, infer, kernel, gradient=gradient, axes=axes, flops=flops, exact=False, several=True)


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
# The determinant's sign, and the logarithm of its size.
_factorisation(
    "LogDet", lambda a: [Type(_square(a).shape[:-2], a.dtype)] * 2, np.linalg.slogdet, _log_det_gradient, 0.7
)
_factorisation("Eigh", lambda a: [Type(_square(a).shape[:-1], a.dtype), type_of(a)], np.linalg.eigh, _eigh_gradient, 9)
_factorisation("Svd", _svd_types, partial(np.linalg.svd, full_matrices=False), _svd_gradient, 20)
_factorisation("Qr", _qr_types, np.linalg.qr, _qr_gradient, 4)
