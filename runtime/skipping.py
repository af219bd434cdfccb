"""Matrix products that skip the zeros of one operand. After a ReLU, half or more of a layer and its gradient are zero.

for a block of the rows and of the columns, for 64 terms:
    copy those terms of x, and note which are not zero
    for a panel of y, which is copied and stays in the first cache:
        for 3 rows, for each set of them:  tile[those rows] += x[row, term] * y[term], for the terms that just they have

The rows share each vector of y. One row alone would wait for its loads, and gain nothing where half are zero.
"""

import math
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

import numpy as np

from sparcel.graph.ops.contraction import Product
from sparcel.graph.types import Shape
from sparcel.runtime.nests import Nest, even_part
from sparcel.runtime.pointers import LINE
from sparcel.runtime.skipping_tiles import DEPTH, HEIGHT, Form, Numbers, compiled
from sparcel.runtime.transposes import turned

_MOST_ROWS, _MOST_VECTORS, _SUMS_BYTES = 288, 8, 600_000  # so that sums and copies stay in the second cache
_MOST_TURNED_BYTES = 4 << 20  # of a result that is worked out as its transpose; no plan counts that copy
_FEWEST_TERMS, _SAMPLES = 1 << 24, 256  # that pay for a look at so many entries
_LEAST_TIME, _MOST_TIME = 0.27, 0.95  # as shares of the full product's: what skipping always takes, and what still pays
_TRANSPOSE_TIME = 0.1  # that the full product loses on a transposed x
_COPY_COLUMNS, _TURN_TERMS = 28, 48  # copying x takes as long as so many columns, and turning the result so many terms


class Matrices(NamedTuple):
    """The steps of `x` are along its rows and terms, and those of `y` along its terms and columns."""

    rows: int
    terms: int
    columns: int
    x_steps: tuple[int, int]
    y_steps: tuple[int, int]
    dtype: np.dtype

    def swapped(self) -> "Matrices":
        """Those whose product is the transpose."""
        return Matrices(self.columns, self.terms, self.rows, self.y_steps[::-1], self.x_steps[::-1], self.dtype)

    def panels(self) -> tuple[int, int]:
        """How many cover the columns, and the vectors of each."""
        whole = math.ceil(self.columns * self.dtype.itemsize / LINE)
        return math.ceil(whole / (vectors := even_part(whole, _MOST_VECTORS))), vectors

    def overhead(self) -> float:
        """As a share of the full product's time. The share of `x` that is filled comes on top."""
        spare = math.prod(self.panels()) * LINE / (self.columns * self.dtype.itemsize) - 1
        return _LEAST_TIME + spare + _COPY_COLUMNS / self.columns


def takes(nest: Nest) -> bool:
    """Whether it is one large product of matrices. The code would stray on a shorter side, or on lines with gaps."""
    (rows, *_), (inner, *_), columns, itemsize = nest.rows, nest.inner, nest.columns, nest.columns.out
    lie_in_lines = not columns.x and itemsize in (rows.x, inner.x) and itemsize in (inner.y, columns.y)
    return nest.is_one_matrix and lie_in_lines and min(nest.matrix) >= DEPTH and math.prod(nest.matrix) >= _FEWEST_TERMS


def where_it_pays(full: Product, nest: Nest, shape: Shape, dtype: np.dtype) -> Product:
    """For a result of this shape. The operands' values decide, and no timing, so a rerun has the same bits.

    The zeros of `y` count only in a weight's gradient, so that scores against equal columns stay equal.
    """
    (rows,), (inner,), columns = nest.rows, nest.inner, nest.columns
    matrices = Matrices(*nest.matrix, (rows.x, inner.x), (inner.y, columns.y), dtype)
    swapped, saved = matrices.swapped(), _TRANSPOSE_TIME * nest.is_transposed
    may_swap = nest.is_transposed and math.prod(shape) * dtype.itemsize <= _MOST_TURNED_BYTES
    x_overhead = matrices.overhead() - saved
    y_overhead = swapped.overhead() - saved + _TURN_TERMS / inner.size if may_swap else math.inf

    def product(x: np.ndarray, y: np.ndarray) -> np.ndarray:
        by_x, by_y = _time(x_overhead, x), _time(y_overhead, y)
        if min(by_x, by_y) > _MOST_TIME or np.may_share_memory(x, y):  # so that x @ x.T stays symmetric
            return full(x, y)
        found = multiply(matrices, x, y) if by_x <= by_y else turned(multiply(swapped, y, x).T)
        return np.ascontiguousarray(found).reshape(shape)

    return product


def _time(overhead: float, x: np.ndarray) -> float:
    return overhead + np.count_nonzero(x[_places(x.shape)]) / _SAMPLES if overhead < _MOST_TIME else math.inf


@lru_cache(maxsize=256)
def _places(shape: Shape) -> tuple[np.ndarray, ...]:
    """Spread evenly over all the axes, since their steps have no ratio of whole numbers."""
    return tuple((np.arange(_SAMPLES) * math.exp(1 / k) % 1 * size).astype(np.intp) for k, size in enumerate(shape, 1))


def multiply(matrices: Matrices, x: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Each side has at least `DEPTH` entries, and each operand a step of one entry."""
    (form, numbers, room), out = laid_out(matrices), np.empty((matrices.rows, matrices.columns), matrices.dtype)
    compiled(form)(0, numbers, x, y, out, np.empty(room, np.uint8))
    return out


@lru_cache(maxsize=256)
def laid_out(matrices: Matrices) -> tuple[Form, np.ndarray, int]:
    """The code that it needs, the numbers which that reads, and the bytes for its copies and sums."""
    rows, terms, columns, x_steps, y_steps, dtype = matrices
    (count, vectors), height = matrices.panels(), even_part(rows, _MOST_ROWS)
    form = Form(dtype, vectors, x_steps[1] != dtype.itemsize, y_steps[1] != dtype.itemsize)
    masks, sums = _MOST_ROWS * DEPTH // 8, (height + HEIGHT) * vectors * LINE
    panels = even_part(count, _SUMS_BYTES // sums)
    *places, room = accumulate([DEPTH * vectors * LINE, height * DEPTH * dtype.itemsize, masks, panels * sums])
    sizes = rows, terms, columns, height, panels * vectors * LINE // dtype.itemsize
    return form, np.array(Numbers(*sizes, x_steps[form.x_is_turned], y_steps[form.y_is_turned], *places)), room + LINE
