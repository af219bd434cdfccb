"""Sums of float16 rows, which are taken in float32. NumPy converts such numbers one at a time."""

import math
from functools import cache
from typing import Any

import numpy as np

from sparcel.runtime.instructions import Kernel
from sparcel.runtime.lanes import HALF, SINGLE
from sparcel.runtime.loops import loop_of
from sparcel.runtime.rows import Rows, source


def recast(x: Any, dtype: np.dtype) -> np.ndarray:
    """An array or `Rows`, from one of the two dtypes to the other."""
    lead = len(x.shape) - (len(x.row) if type(x) is Rows else len(x.shape) > 1)
    loop = _loop(x.dtype, dtype, math.prod(x.shape[lead:]))
    if loop is None:
        return np.asarray(x).astype(dtype)
    result = np.empty(x.shape, dtype)
    loop(math.prod(x.shape[:lead]), source(x, lead), source(result, lead))
    return result


@cache
def _loop(old: np.dtype, new: np.dtype, width: int) -> Kernel | None:
    return loop_of(lambda x: x.astype(new), [old], width, {})


def for_dtype(dtype: np.dtype, kernel: Kernel, rows: slice) -> Kernel | None:
    """A kernel on float32 and float64, whose operands at `rows` have the results' `dtype`, for any float."""

    def widened(*xs: Any) -> Any:
        given = list(xs)
        given[rows] = [recast(x, SINGLE) for x in xs[rows]]
        found = kernel(*given)
        return [recast(y, HALF) for y in found] if type(found) is list else recast(found, HALF)

    return widened if dtype == HALF else kernel if dtype.kind == "f" else None
