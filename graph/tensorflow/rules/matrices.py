"""Products, diagonals and linear algebra."""

from collections.abc import Callable, Sequence
from itertools import permutations
from typing import Any

import numpy as np

from sparcel.graph.origins import extents
from sparcel.graph.tensorflow.rules.sizes import filled, ints, known, one
from sparcel.graph.tensorflow.rules.table import INT32, Opaque, rule, rules
from sparcel.graph.tracer import bind, dims
from sparcel.graph.types import Array, with_size


def _turned(x: Array, turn: bool = True) -> Array:
    return np.swapaxes(x, -1, -2) if turn else x


@rule("MatMul")
def _product(a: Array, b: Array, *, transpose_a: bool = False, transpose_b: bool = False) -> Array:
    return _turned(a, transpose_a) @ _turned(b, transpose_b)


@rule("BatchMatMul BatchMatMulV2 BatchMatMulV3")
def _products(a: Array, b: Array, *, adj_x: bool = False, adj_y: bool = False, Tout: Any = None) -> Array:
    a, b = (a, b) if Tout is None else (a.astype(Tout), b.astype(Tout))
    a, b = _lined_up([a, b], [range(a.ndim - 2), range(b.ndim - 2)])
    return _turned(a, adj_x) @ _turned(b, adj_y)


@rule("Einsum")
def _einsum(*xs: Array, equation: str) -> Array:
    terms = [term.partition("...") for term in equation.partition("->")[0].split(",")]
    dots = [range(len(head), x.ndim - len(tail)) for x, (head, _, tail) in zip(xs, terms, strict=True)]
    return np.einsum(equation, *_lined_up(xs, dots))


def _lined_up(xs: Sequence[Array], shared: Sequence[range]) -> list[Array]:
    """A product broadcasts only a fixed size of 1 along the `shared` axes, and a dynamic one may turn out to be 1."""
    found = [*xs]
    for i, j in permutations(range(len(xs)), 2):
        for own, other in zip(shared[i][::-1], shared[j][::-1], strict=False):
            if dims(xs[i])[own] is None and extents(xs[j])[other] not in (1, extents(xs[i])[own]):
                line = filled(with_size((1,) * xs[i].ndim, own, xs[j].shape[other]), False)
                found[i] = bind("Broadcast", found[i], line)
    return found


def _band(k: Array) -> tuple[int, int]:
    low, high = ints(k)[0], ints(k)[-1]
    if low > high:
        raise ValueError(f"there are no diagonals from {low} up to {high}")
    return low, high


def _packing(rows: int, columns: int, k: Array, align: str) -> tuple[np.ndarray, np.ndarray, tuple[int, ...]]:
    """Which entries of a matrix lie in a band, where each stands among the packed diagonals, and their shape."""
    (low, high), (i, j) = _band(k), np.indices((rows, columns))
    longest, d = min(rows + min(high, 0), columns - max(low, 0)), j - i
    above, below = (side == "RIGHT" for side in align.split("_"))
    spare = longest - np.minimum(rows + np.minimum(d, 0), columns - np.maximum(d, 0))
    place = (high - d) * longest + np.minimum(i, j) + spare * ((d >= 0) & above | (d <= 0) & below)
    inside = (low <= d) & (d <= high)
    return inside, np.where(inside, place, 0), (longest,) if low == high else (high - low + 1, longest)


def _set_diagonals(x: Array, diagonals: Array, k: Array = np.array(0), *, align: str = "LEFT_LEFT") -> Array:  # noqa: B008
    inside, place, packed = _packing(x.shape[-2], x.shape[-1], k, align)
    if diagonals.shape[-len(packed) :] != packed:
        raise ValueError(f"diagonals of shape {diagonals.shape} do not fit matrices of shape {x.shape}")
    if len(packed) == 1:  # a row then needs one value
        place = place.max(1, keepdims=True, initial=0)
    lined_up = diagonals.reshape(*diagonals.shape[: -len(packed)], int(np.prod(packed)))
    return np.where(inside, lined_up[..., place], x)


def _from_diagonals(
    diagonals: Array, k: Array, rows: Array, columns: Array, fill: Array, *, align: str = "LEFT_LEFT"
) -> Array:
    (low, high), height, width = _band(k), one(rows), one(columns)
    least = diagonals.shape[-1] - min(high, 0), diagonals.shape[-1] + max(low, 0)
    shape = (max(least),) * 2 if height == width == -1 else (max(height, least[0]), max(width, least[1]))
    return _set_diagonals(np.broadcast_to(fill, shape), diagonals, k, align=align)


def _diagonals(x: Array, k: Array = np.array(0), fill: Array = None, *, align: str = "LEFT_LEFT") -> Array:  # noqa: B008
    inside, place, packed = _packing(x.shape[-2], x.shape[-1], k, align)
    source = np.full(packed, -1)
    source.reshape(-1)[place[inside]] = np.flatnonzero(inside)
    found = x.reshape(*x.shape[:-2], inside.size)[..., source]
    return found if fill is None else np.where(source >= 0, found, fill)


@rule("MatrixBandPart")
def _band_part(x: Array, below: Array, above: Array) -> Array:
    d = np.arange(x.shape[-1]) - np.arange(x.shape[-2])[:, None]
    return np.where(((below < 0) | (-d <= below)) & ((above < 0) | (d <= above)), x, np.zeros((), x.dtype))


@rule("MatrixDiag")
def _diagonal_matrix(x: Array) -> Array:
    return np.where(np.eye(x.shape[-1], dtype=bool), x[..., None], np.zeros((), x.dtype))


@rule("DiagPart")
def _diagonal_part(x: Array) -> Array:
    half = x.shape[: x.ndim // 2]
    return _diagonals(x.reshape((int(np.prod(half)),) * 2)).reshape(half)


rules(
    {
        "Cross": lambda a, b: np.cross(a, b),
        "Diag": lambda x: _diagonal_matrix(x.reshape(-1)).reshape(x.shape * 2),
        "MatrixDiagV2": _from_diagonals,
        "MatrixDiagV3": lambda *xs, align="RIGHT_LEFT": _from_diagonals(*xs, align=align),
        "MatrixSetDiag MatrixSetDiagV2": _set_diagonals,
        "MatrixSetDiagV3": lambda *xs, align="RIGHT_LEFT": _set_diagonals(*xs, align=align),
        "MatrixDiagPart MatrixDiagPartV2": _diagonals,
        "MatrixDiagPartV3": lambda *xs, align="RIGHT_LEFT": _diagonals(*xs, align=align),
    }
)


def _least_squares(a: Array, b: Array, l2: Array, *, fast: bool = True) -> Array:
    if not fast:
        return np.linalg.pinv(known(a)) @ b
    wide, ridge, (rows, columns) = a.astype(np.float64), l2.astype(np.float64), a.shape[-2:]
    if rows >= columns:
        return np.linalg.solve(wide.mT @ wide + ridge * np.eye(columns), wide.mT @ b).astype(a.dtype)
    return (wide.mT @ np.linalg.solve(wide @ wide.mT + ridge * np.eye(rows), b)).astype(a.dtype)


def _triangular_solve(a: Array, b: Array, *, lower: bool = True, adjoint: bool = False) -> Array:
    triangle: Callable[[Array], Array] = np.tril if lower else np.triu
    return np.linalg.solve(_turned(triangle(a), adjoint), b)


def _values_only(values: Array, vectors: bool, count: int) -> list[Array]:
    if vectors:
        raise ValueError("its vectors are not supported, because their signs would differ from TensorFlow's")
    return [values, *[Opaque("a vector that was not computed")] * count]


# What no primitive computes of the next four is computed while lowering.
@rule("Lu", "lu p")
def _factors(x: Array, *, output_idx_type: np.dtype = INT32) -> list[Array]:
    lu, orders = np.array(known(x)), np.broadcast_to(np.arange(x.shape[-1]), x.shape[:-1]).astype(output_idx_type, "C")
    for *which, k in np.ndindex(orders.shape):
        a, order = lu[*which], orders[*which]
        best = k + int(np.argmax(np.abs(a[k:, k])))
        if a[best, k] == 0:
            raise ValueError("the matrix is singular")
        a[[k, best]], order[[k, best]] = a[[best, k]], order[[best, k]]
        a[k + 1 :, k] /= a[k, k]
        a[k + 1 :, k + 1 :] -= np.outer(a[k + 1 :, k], a[k, k + 1 :])
    return [lu, orders]


@rule("Qr", "q r")
def _orthogonal_factors(x: Array, *, full_matrices: bool = False) -> list[Array]:
    is_plain = x.shape[-2] == x.shape[-1] or (x.shape[-2] > x.shape[-1] and not full_matrices)
    return [*(np.linalg.qr(x) if is_plain else np.linalg.qr(known(x), "complete"))]


rule("Svd", "s u v")(lambda x, *, compute_uv=True: _values_only(np.linalg.svdvals(known(x)), compute_uv, 2))
rule("SelfAdjointEigV2", "e v")(lambda x, *, compute_v=True: _values_only(np.linalg.eigvalsh(known(x)), compute_v, 1))

rule("LogMatrixDeterminant", "sign log_abs_determinant")(lambda x: list(np.linalg.slogdet(x)))
rules(
    {
        "MatrixDeterminant": lambda x: np.linalg.det(x),
        "MatrixInverse": lambda x, *, adjoint=False: np.linalg.inv(_turned(x, adjoint)),
        "MatrixSolve": lambda a, b, *, adjoint=False: np.linalg.solve(_turned(a, adjoint), b),
        "MatrixTriangularSolve": _triangular_solve,
        "MatrixSolveLs": _least_squares,
        "Cholesky": lambda x: np.linalg.cholesky(x),
    }
)
