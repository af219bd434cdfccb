"""The one product op: an einsum of two operands, each axis labelled by an integer.

No operand repeats a label, and each label is in at least two of `left`, `right` and `out`.
So both gradients are contractions again, and the labels are the split rule.
"""

import math
from collections.abc import Callable
from functools import lru_cache

import numpy as np

from sparcel.graph.registry import Axes, Staged, define, each
from sparcel.graph.tracer import bind
from sparcel.graph.types import Type, Typed, common_size

Labels = tuple[int, ...]
Product = Callable[[np.ndarray, np.ndarray], np.ndarray]


def _sizes(a: Typed, b: Typed, left: Labels, right: Labels) -> dict[int, int | None]:
    sizes = dict(zip(left, a.shape, strict=True))
    for label, size in zip(right, b.shape, strict=True):
        try:
            sizes[label] = common_size(size, sizes.get(label))
        except ValueError as error:
            raise ValueError(f"shapes {a.shape} and {b.shape} cannot be multiplied: {error}") from None
    return sizes


def _contract_type(a: Typed, b: Typed, *, left: Labels, right: Labels, out: Labels) -> Type:
    groups = [set(labels) for labels in (left, right, out)]
    paired = all(sum(label in group for group in groups) > 1 for label in left + right + out)
    if a.dtype != b.dtype or not paired or sum(map(len, groups)) != len(left + right + out):
        raise ValueError(f"{left}, {right} -> {out} on {a.dtype} and {b.dtype} is not a contraction")
    sizes = _sizes(a, b, left, right)
    return Type(tuple(sizes[label] for label in out), a.dtype)


def _as_matrices(x: np.ndarray, lead: int, cut: int) -> np.ndarray:
    """The axes from `lead` to `cut` as one, and the rest as one. If that takes a copy, it goes along memory."""
    sizes = math.prod(x.shape[lead:cut]), math.prod(x.shape[cut:])
    if x.ndim > lead + 2 and lead < cut and x.strides[cut - 1] == x.itemsize != x.strides[-1]:
        turned = x.transpose(*range(lead), *range(cut, x.ndim), *range(lead, cut))
        return turned.reshape(x.shape[:lead] + sizes[::-1]).swapaxes(-1, -2)
    return x.reshape(x.shape[:lead] + sizes)


@lru_cache(maxsize=1024)
def as_matmul(left: Labels, right: Labels, out: Labels) -> Product:
    """The contraction as one batched matrix product."""
    batch = [k for k in out if k in left and k in right]
    rows, columns = [k for k in out if k not in right], [k for k in out if k not in left]
    inner = [k for k in left if k not in out]
    if rows and columns and out.index(columns[0]) < out.index(rows[0]):  # keeps the result contiguous
        swapped = as_matmul(right, left, out)
        return lambda a, b: swapped(b, a)
    a_order, b_order = [*map(left.index, batch + rows + inner)], [*map(right.index, batch + inner + columns)]
    out_order = [*map((batch + rows + columns).index, out)]
    lead, a_cut, b_cut = len(batch), len(batch + rows), len(batch + inner)

    def contract(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        a, b = a.transpose(a_order), b.transpose(b_order)
        if a.shape[:lead] + a.shape[a_cut:] != b.shape[:b_cut]:
            raise ValueError("the sizes of the operands differ along an axis that they share")
        shape, a, b = a.shape[:a_cut] + b.shape[b_cut:], _as_matrices(a, lead, a_cut), _as_matrices(b, lead, b_cut)
        b = b.copy() if lead and np.may_share_memory(a, b) else b  # BLAS is slow on small symmetric products
        return (a * b if a.shape[-1] == 1 else a @ b).reshape(shape).transpose(out_order)

    def plain(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        x, y = a.transpose(a_order), b.transpose(b_order)
        return x @ y if x.shape[-1] == len(y) > 1 else contract(a, b)

    return plain if not batch and len(inner) == 1 >= max(len(rows), len(columns)) else contract


define(
    "Contract",
    _contract_type,
    Staged(as_matmul),
    gradient=each(
        lambda g, y, a, b, left, right, out: bind("Contract", g, b, left=out, right=right, out=left),
        lambda g, y, a, b, left, right, out: bind("Contract", a, g, left=left, right=out, out=right),
    ),
    axes=lambda a, b, *, left, right, out: Axes([left, right], [out]),
    flops=lambda a, b, *, left, right, out: (
        2 * math.prod(dict(zip(left + right, a.shape + b.shape, strict=True)).values())
    ),
    exact=False,
)
