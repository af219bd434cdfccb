"""An array's methods and attributes, in terms of NumPy's functions."""

from typing import Any

import numpy as np

from sparcel.graph.dispatch.arithmetic import astype
from sparcel.graph.tracer import METHODS, Tracer

_AS_FUNCTIONS = (
    "all any argmax argmin argpartition argsort choose clip copy cumprod cumsum diagonal dot max mean min nonzero prod "
    "put ravel real repeat round searchsorted size squeeze std sum swapaxes take trace var"
)


def _sort(x: Tracer, axis: int = -1) -> None:
    x[...] = np.sort(x, axis)


def _sequence(given: tuple[Any, ...]) -> Any:
    """`x.reshape(2, 3)` means `x.reshape((2, 3))`."""
    return given[0] if len(given) == 1 else given


METHODS.update({name: getattr(np, name) for name in _AS_FUNCTIONS.split()})
METHODS.update(
    T=np.transpose,
    mT=np.matrix_transpose,
    astype=astype,
    compress=lambda x, condition, axis=None: np.compress(condition, x, axis),
    conj=np.real,
    fill=lambda x, value: x.__setitem__(..., value),
    flatten=lambda x, order="C": np.ravel(x, order).copy(),
    itemsize=lambda x: x.dtype.itemsize,
    nbytes=lambda x: x.size * x.dtype.itemsize,
    reshape=lambda x, *shape, order="C": np.reshape(x, _sequence(shape), order),
    sort=_sort,
    transpose=lambda x, *axes: np.transpose(x, _sequence(axes) if axes else None),
)
