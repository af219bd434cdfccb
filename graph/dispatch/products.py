"""Every product as an einsum, and an einsum as contractions of two operands at a time."""

import math
from collections.abc import Hashable, Sequence
from functools import partial
from itertools import combinations
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from sparcel.graph.dispatch.table import cast, implements, no_half, promoted
from sparcel.graph.tracer import FUNCTIONS, UFUNCS, Tracer, bind, current, dims, operand
from sparcel.graph.types import Array, known_size

Term = tuple[Array, list[Hashable]]
_MOST_WIDENED = 1 << 22  # elements; only the planner knows whether there is room to copy a table


def contract(xs: Sequence[Any], labels: Sequence[Sequence[Hashable]], out: Sequence[Hashable]) -> Array:
    """Axes of size 1 broadcast, as in `np.einsum`."""
    arrays = promoted(*map(operand, xs))
    for x, names in zip(arrays, labels, strict=True):
        if x.ndim != len(names):
            raise ValueError(f"an operand of shape {dims(x)} is given {len(names)} subscripts")
    rounds_on_the_way = _has_steps(labels, out) and arrays[0].dtype == np.float16  # NumPy rounds only once
    if rounds_on_the_way and all(known_size(dims(x)) <= _MOST_WIDENED for x in arrays):
        return cast(contract([*map(no_half, arrays)], labels, out), np.float16)
    terms = [_diagonal(*_untransposed(x, list(names))) for x, names in zip(arrays, labels, strict=True)]
    sizes = {name: n for x, names in terms for name, n in zip(names, dims(x), strict=True) if n != 1}
    if any(
        n not in (1, None) and sizes[k] not in (n, None) for x, ks in terms for k, n in zip(ks, dims(x), strict=True)
    ):
        raise ValueError(f"shapes {' and '.join(str(dims(x)) for x in arrays)} cannot be multiplied")
    if len(set(out)) != len(out) or not set(out) <= {name for _, names in terms for name in names}:
        raise ValueError("each output subscript must appear once, and in some operand")
    terms = [
        _dropping(x, names, [k for k, n in zip(names, dims(x), strict=True) if n == 1 and k in sizes])
        for x, names in terms
    ]

    def kept(*pair: int) -> list[Hashable]:
        """The labels of these terms that the output or another term still needs, the output's first."""
        needed = [*out, *(name for k, (_, names) in enumerate(terms) if k not in pair for name in names)]
        return [name for name in dict.fromkeys(needed) if any(name in terms[k][1] for k in pair)]

    terms = [_dropping(x, names, [name for name in names if name not in kept(k)]) for k, (x, names) in enumerate(terms)]
    while len(terms) > 1:
        i, j = min(
            combinations(range(len(terms)), 2), key=lambda pair: math.prod(sizes.get(k, 1) or 1000 for k in kept(*pair))
        )
        (a, left), (b, right), names = terms[i], terms[j], kept(i, j)
        number = list(dict.fromkeys(left + right)).index
        attrs = {"left": tuple(map(number, left)), "right": tuple(map(number, right)), "out": tuple(map(number, names))}
        terms = [(bind("Contract", a, b, **attrs), names), *(term for k, term in enumerate(terms) if k not in (i, j))]
    result, names = terms[0]
    return np.transpose(result, [names.index(name) for name in out])


def _has_steps(labels: Sequence[Sequence[Hashable]], out: Sequence[Hashable]) -> bool:
    """Whether it takes several contractions, or a sum over one operand's own axis before a contraction."""
    return len(labels) > 2 or (len(labels) == 2 and not {*labels[0]} ^ {*labels[1]} <= {*out})


def _untransposed(x: Array, names: list[Hashable]) -> Term:
    """Labels stand in for a transpose, so that the gradient is laid out as what was transposed is."""
    if isinstance(x, Tracer) and x.value in current().for_products and not x.value.node.device:
        x = current().for_products[x.value]()
    if not isinstance(x, Tracer) or (node := x.value.node).op != "Transpose" or node.device:
        return x, names
    return Tracer(x.recorder, node.inputs[0]), [names[node.attrs["order"].index(k)] for k in range(x.ndim)]


def _diagonal(x: Array, names: list[Hashable]) -> Term:
    for name in dict.fromkeys(names):
        while names.count(name) > 1:
            first = names.index(name)
            second = names.index(name, first + 1)
            if dims(x)[first] != dims(x)[second]:
                raise ValueError(f"a repeated subscript has two sizes in the shape {dims(x)}")
            x = np.diagonal(x, 0, first, second)
            names = [*(other for k, other in enumerate(names) if k not in (first, second)), name]
    return x, names


def _dropping(x: Array, names: list[Hashable], gone: list[Hashable]) -> Term:
    summed = x.sum(tuple(map(names.index, gone)), dtype=x.dtype) if gone else x
    return summed, [name for name in names if name not in gone]


@implements(np.einsum)
def _einsum(subscripts: str, *operands: Any, optimize: Any = False) -> Array:
    if not isinstance(subscripts, str):
        raise ValueError("give the subscripts as one string")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")

    def expand(term: str, spare: int) -> list[Hashable]:
        head, dots, tail = term.partition("...")
        return [*head, *(range(-spare, 0) if dots else ()), *tail]

    terms = inputs.split(",")
    spare = [np.ndim(x) - len(term) + 3 if "..." in term else 0 for x, term in zip(operands, terms, strict=True)]
    if not arrow:
        output = "..." + "".join(sorted(c for c in inputs if c.isalpha() and inputs.count(c) == 1))
    elif max(spare) and "..." not in output:
        raise ValueError("the output needs an ellipsis too")
    return contract(operands, list(map(expand, terms, spare)), expand(output, max(spare)))


def _matmul(a: Any, b: Any) -> Array:
    a, b = operand(a), operand(b)
    if not a.ndim or not b.ndim or (dims(a)[-1] == 1) != (dims(b)[-min(2, b.ndim)] == 1):
        raise ValueError(f"shapes {dims(a)} and {dims(b)} cannot be multiplied")
    rows, columns = ["i"][: a.ndim - 1], ["j"][: b.ndim - 1]
    left, right = [*range(2 - a.ndim, 0), *rows, "k"], [*range(2 - b.ndim, 0), "k", *columns]
    return contract([a, b], [left, right], [*range(2 - max(a.ndim, b.ndim), 0), *rows, *columns])


@implements(np.tensordot, np.linalg.tensordot)
def _tensordot(a: Any, b: Any, axes: Any = 2) -> Array:
    a, b = operand(a), operand(b)
    a_axes, b_axes = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    shared = dict(zip(normalize_axis_tuple(b_axes, b.ndim), normalize_axis_tuple(a_axes, a.ndim), strict=True))
    if any((dims(b)[j] == 1) != (dims(a)[i] == 1) for j, i in shared.items()):
        raise ValueError(f"shapes {dims(a)} and {dims(b)} cannot be multiplied")
    left, right = list(range(a.ndim)), [shared.get(k, a.ndim + k) for k in range(b.ndim)]
    return contract([a, b], [left, right], [k for k in left + right if k not in shared.values()])


def _over(b_axis: int, a: Any, b: Any) -> Array:
    a, b = operand(a), operand(b)
    return _tensordot(a, b, (-1, max(b_axis, -b.ndim))) if a.ndim and b.ndim else a * b


def _outer(ufunc: np.ufunc, a: Any, b: Any) -> Array:
    return ufunc(operand(a)[(..., *[None] * np.ndim(b))], operand(b))


def _vecdot(a: Any, b: Any, *, axis: int = -1) -> Array:
    return _einsum("...i,...i", np.moveaxis(a, axis, -1), np.moveaxis(b, axis, -1))


@implements(np.kron)
def _kron(a: Any, b: Any) -> Array:
    rank = max(np.ndim(a), np.ndim(b))
    a, b = (np.expand_dims(operand(x), tuple(range(rank - np.ndim(x)))) for x in (a, b))
    blocks = np.expand_dims(a, tuple(range(1, 2 * rank, 2))) * np.expand_dims(b, tuple(range(0, 2 * rank, 2)))
    return blocks.reshape([m * n for m, n in zip(a.shape, b.shape, strict=True)])


@implements(np.cross)
def _cross(a: Any, b: Any) -> Array:
    if np.shape(a)[-1] != 3 or np.shape(b)[-1] != 3:
        raise ValueError("the last axes must have size 3")
    return np.roll(a, -1, -1) * np.roll(b, 1, -1) - np.roll(a, 1, -1) * np.roll(b, -1, -1)


UFUNCS.update(
    matmul=_matmul,
    vecdot=_vecdot,
    matvec=partial(_einsum, "...ij,...j"),
    vecmat=partial(_einsum, "...i,...ij"),
)
_OUTER = "add subtract multiply divide maximum minimum equal not_equal less greater logical_and"
for _name in _OUTER.split():
    UFUNCS[f"{_name}.outer"] = partial(_outer, getattr(np, _name))
FUNCTIONS.update(
    {
        np.dot: partial(_over, -2),
        np.inner: partial(_over, -1),
        np.vdot: lambda a, b: _matmul(np.ravel(a), np.ravel(b)),
        np.outer: lambda a, b: _outer(np.multiply, np.ravel(a), np.ravel(b)),
        np.linalg.outer: np.outer,
        np.linalg.matmul: _matmul,
        np.linalg.vecdot: _vecdot,
    }
)
