"""Diagonals, triangles and `np.linalg`."""

import math
import operator
from functools import partial, reduce
from typing import Any

import numpy as np

from sparcel.graph.dispatch.table import axes_of, fixed_size, floating, implements, promoted, root, view
from sparcel.graph.ops import linear_algebra  # noqa: F401 (it declares the ops)
from sparcel.graph.origins import extents
from sparcel.graph.tracer import FUNCTIONS, asarray, bind, operand
from sparcel.graph.types import Array


@implements(np.diagonal)
def _diagonal(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Array:
    corner = np.moveaxis(a, (axis1, axis2), (0, 1))[max(-offset, 0) :, max(offset, 0) :]
    steps = np.arange(min(fixed_size(corner, 0), fixed_size(corner, 1)))
    return view(np.moveaxis(corner[: len(steps)][steps, steps], 0, -1), a)


@implements(np.diag)
def _diag(v: Array, k: int = 0) -> Array:
    if v.ndim not in (1, 2):
        raise ValueError("it takes a vector or a matrix")
    if v.ndim == 2:
        return _diagonal(v, k)
    padded = np.pad(v, (max(-k, 0), max(k, 0)))
    return np.where(_above(len(padded), len(padded)) == k, padded[:, None], np.zeros((), v.dtype))


def _above(rows: int, columns: int) -> Array:
    """How far above the diagonal each entry of a matrix is."""
    return asarray(np.arange(columns)) - np.arange(rows)[:, None]


def _triangle(keep: np.ufunc, m: Array, k: int = 0) -> Array:
    return np.where(keep(_above(fixed_size(m, -min(2, m.ndim)), fixed_size(m, -1)), k), m, np.zeros((), m.dtype))


@implements(np.linalg.norm)
def _norm(x: Array, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Array:
    x, axes = floating(x), axes_of(x, axis)
    if ord is None or (ord, len(axes)) in ((2, 1), ("fro", 2)):
        return root(np.sum(x * x, axis, keepdims=keepdims))
    if len(axes) == 2 and ord in (1, -1, math.inf, -math.inf):
        rows, columns = (0, 1) if axis is None else axis
        sums = np.sum(np.abs(x), rows if abs(ord) == 1 else columns, keepdims=True)
        return (np.max if ord > 0 else np.min)(sums, axis, keepdims=keepdims)
    if len(axes) == 2 and ord in (2, -2, "nuc"):
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        found = values.sum(-1) if ord == "nuc" else values[..., 0 if ord == 2 else -1]
        return np.expand_dims(found, axes) if keepdims else found
    if len(axes) != 1 or isinstance(ord, str):
        raise ValueError(f"the norm {ord!r} over {len(axes)} axes is not supported")
    return _vector_norm(x, axis=axis, keepdims=keepdims, ord=ord)


@implements(np.linalg.vector_norm)
def _vector_norm(x: Array, *, axis: Any = None, keepdims: bool = False, ord: Any = 2) -> Array:
    x = floating(x)
    if ord == 2:
        return _norm(x, None, axis, keepdims)
    if abs(ord) == math.inf:
        return (np.max if ord > 0 else np.min)(np.abs(x), axis, keepdims=keepdims)
    if ord in (0, 1):
        return np.sum(np.abs(x) if ord else x != 0, axis, x.dtype, keepdims=keepdims)
    return root(np.sum(np.abs(x) ** ord, axis, keepdims=keepdims), 1 / ord)


@implements(np.linalg.solve)
def _solve(a: Any, b: Any) -> Array:
    a, b = promoted(floating(operand(a)), floating(operand(b)))
    if b.ndim == 1:
        return _solve(a, b[:, None])[..., 0]
    if extents(a)[:-2] != extents(b)[:-2]:
        a, b = bind("Broadcast", a, b[..., :1, :1]), bind("Broadcast", b, a[..., :1, :1])
    return bind("Solve", a, b)


@implements(np.linalg.inv)
def _inv(a: Array) -> Array:
    return _solve(a, np.eye(fixed_size(a, -1), dtype=floating(a).dtype))


@implements(np.linalg.cholesky)
def _cholesky(a: Array, *, upper: bool = False) -> Array:
    return bind("Cholesky", floating(a).mT).mT if upper else bind("Cholesky", floating(a))


@implements(np.linalg.slogdet)
def _slogdet(a: Array) -> Any:
    return type(np.linalg.slogdet(np.eye(1)))(*bind("LogDet", floating(a)))


@implements(np.linalg.eigh)
def _eigh(a: Array) -> Any:
    return type(np.linalg.eigh(np.eye(1)))(*bind("Eigh", floating(a)))


@implements(np.linalg.svd)
def _svd(a: Array, full_matrices: bool = True, compute_uv: bool = True) -> Any:
    if fixed_size(a, -1) != fixed_size(a, -2) and full_matrices and compute_uv:
        raise ValueError("give full_matrices=False: the vectors beyond the smaller size have no gradient")
    parts = bind("Svd", floating(a))
    return type(np.linalg.svd(np.eye(1)))(*parts) if compute_uv else parts[1]


@implements(np.linalg.pinv)
def _pinv(a: Array, rcond: float = 1e-15) -> Array:
    u, s, vh = _svd(a, full_matrices=False)
    kept = s > rcond * s[..., :1]
    return vh.mT * np.where(kept, 1 / np.where(kept, s, 1), 0)[..., None, :] @ u.mT


@implements(np.linalg.det)
def _det(a: Array) -> Array:
    sign, logarithm = _slogdet(a)
    return sign * np.exp(logarithm)


@implements(np.linalg.matrix_power)
def _matrix_power(a: Array, n: int) -> Array:
    if operator.index(n) < 0:
        return _matrix_power(_inv(a), -n)
    if n < 2:
        return a if n else np.zeros_like(a) + np.eye(fixed_size(a, -1), dtype=a.dtype)
    half = _matrix_power(a @ a, n // 2)
    return half @ a if n % 2 else half


@implements(np.trace)
def _trace(a: Array, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Array:
    return _diagonal(a, offset, axis1, axis2).sum(-1, dtype)


FUNCTIONS.update(
    {
        np.tril: partial(_triangle, np.less_equal),
        np.triu: partial(_triangle, np.greater_equal),
        np.diagflat: lambda v, k=0: _diag(v.ravel(), k),
        np.diag_indices_from: lambda arr: np.diag_indices(len(arr), arr.ndim),
        np.tril_indices_from: lambda arr, k=0: np.tril_indices(len(arr), k, arr.shape[1]),
        np.triu_indices_from: lambda arr, k=0: np.triu_indices(len(arr), k, arr.shape[1]),
        np.linalg.diagonal: lambda x, *, offset=0: _diagonal(x, offset, -2, -1),
        np.linalg.trace: lambda x, *, offset=0, dtype=None: _trace(x, offset, -2, -1, dtype),
        np.linalg.matrix_norm: lambda x, *, keepdims=False, ord="fro": _norm(x, ord, (-2, -1), keepdims),
        np.linalg.eigvalsh: lambda a, UPLO="L": _eigh(a.mT if UPLO == "U" else a)[0],
        np.linalg.svdvals: partial(_svd, compute_uv=False),
        np.linalg.qr: lambda a: type(np.linalg.qr(np.eye(1)))(*bind("Qr", floating(a))),
        np.linalg.multi_dot: lambda arrays: reduce(np.dot, arrays),
    }
)
