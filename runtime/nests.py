"""A contraction as a nest of loops around a tile of the result, whose sums stay in registers.

for outer axes, for a block of the terms and of the columns:
    copy that block of y into panels, if that pays
    for some rows:
        copy that strip of x, if it is transposed and meets several tiles
        for columns:  tile[rows, some vectors] += x[row, term] * y[term, columns]

The columns are the result's last axis, and the rows are its axes that `y` lacks. Operands may have any strides.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from sparcel.graph.ops.contraction import Labels
from sparcel.runtime.lanes import power_of_two
from sparcel.runtime.pointers import LINE

_DEEP = 512  # terms; a longer sum would drift far more than BLAS's
DEEP_IN_TRANSPOSE = 128  # there each term of x is in another line, and often in another page
_BLOCK_VECTORS = 1 << 13  # of y; they stay in the second cache while x streams past
_CACHED_BYTES = 1 << 14  # a smaller block stays in the first, however it lies
_HIGHEST, _WIDEST, _IN_FLIGHT = 8, 4, 8  # a tile's rows and vectors; and the sums that keep a processor busy


class Registers(NamedTuple):
    number: int
    nbytes: int


class Operand(NamedTuple):
    labels: Labels
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class Axis(NamedTuple):
    """A loop, and how far each round moves: in bytes of each array, and in terms of the sums."""

    size: int = 1
    x: int = 0
    y: int = 0
    out: int = 0
    term: int = 0


class Tiling(NamedTuple):
    """All that a nest's code depends on. Its sizes and strides are read when it runs."""

    dtype: np.dtype
    lanes: int
    heights: tuple[int, ...]  # of a tile, and of the last if it is smaller
    widths: tuple[int, ...]
    depths: tuple[int, int, int]  # how many outer axes, inner axes and axes of rows
    x_has_columns: bool
    adds: bool  # a tile is visited again, with more terms
    packs: bool
    turned: int  # terms of y that are copied together, if its columns are not contiguous
    copies_strips: bool

    @property
    def vectors(self) -> int:
        return math.ceil(self.widths[0] / self.lanes)

    @property
    def span(self) -> int:
        """The bytes of one term in a panel."""
        return self.vectors * self.lanes * self.dtype.itemsize

    @property
    def fetches(self) -> bool:
        """Whether the code asks for memory ahead of its use. With shorter vectors, the processor keeps up by itself."""
        return self.lanes * self.dtype.itemsize == LINE


class Nest(NamedTuple):
    outer: Sequence[Axis]
    inner: Sequence[Axis]
    rows: Sequence[Axis]  # a tile takes some of the last
    columns: Axis

    @property
    def matrix(self) -> tuple[int, int, int]:
        """The rows, terms and columns of each of its matrix products."""
        return _rounds(self.rows), _rounds(self.inner), self.columns.size

    @property
    def products(self) -> int:
        return _rounds(self.outer)

    @property
    def is_one_matrix(self) -> bool:
        """Whether BLAS could take it in one call, and without a copy."""
        return not self.outer and len(self.inner) == len(self.rows) == 1

    @property
    def dots_rows(self) -> bool:
        """Whether the terms of each sum lie side by side in both operands."""
        return all(axis.x == axis.y == self.columns.out for axis in self.inner)

    @property
    def is_transposed(self) -> bool:
        """Whether each term of `x` is in a line of its own."""
        return all(abs(axis.x) > LINE for axis in self.inner)

    def copies_strips(self, registers: Registers) -> bool:
        """A strip of a transpose crowds out of the first cache, so each tile that it meets would fetch it again."""
        is_wide = self.columns.size * self.columns.out >= 2 * _WIDEST * registers.nbytes
        return is_wide and self.is_transposed and self.rows[-1].x == self.columns.out and not self.columns.x

    def tiled(self, dtype: np.dtype, registers: Registers) -> tuple[Tiling, np.ndarray, int]:
        """The code that it needs, the numbers which that reads, and the bytes for its panels."""
        rows, columns, inner, outer = self.rows[-1].size, self.columns, [*self.inner], [*self.outer]
        lanes = power_of_two(min(registers.nbytes // dtype.itemsize, columns.size))
        height, vectors = _best_tile(rows, math.ceil(columns.size / lanes), registers.number)
        width, span = min(vectors * lanes, columns.size), vectors * lanes * dtype.itemsize
        most = DEEP_IN_TRANSPOSE if self.is_transposed else _DEEP
        while 2 * _rounds(inner[1:]) > most:
            outer.append(inner.pop(0))
        terms = even_part(inner[0].size, most // _rounds(inner[1:]))
        panel = (terms * _rounds(inner[1:]) + lanes) * span  # with room for a copy that starts early
        panels = even_part(math.ceil(columns.size / width), _BLOCK_VECTORS * registers.nbytes // panel)
        together = power_of_two(min(lanes, inner[-1].size)) if inner[-1].y == dtype.itemsize else 1
        turned = together * (columns.y != dtype.itemsize)
        is_scattered = abs(inner[-1].y) > span and panels * panel > _CACHED_BYTES
        tiling = Tiling(
            dtype,
            lanes,
            _sizes(rows, height),
            _sizes(columns.size, width),
            (len(outer), len(inner), len(self.rows)),
            x_has_columns=bool(columns.x),
            adds=len(outer) > len(self.outer) or terms < inner[0].size,
            packs=bool(turned) or (is_scattered and _rounds(self.rows) > height),
            turned=turned,
            copies_strips=self.copies_strips(registers),
        )
        numbers = [terms, panels * width, panel, *(n for axis in (*outer, *inner, *self.rows, columns) for n in axis)]
        return tiling, np.array(numbers, np.int64), (panels * panel + LINE) * tiling.packs


def nest_of(x: Operand, y: Operand, out: Labels, itemsize: int) -> Nest | None:
    """None unless `y` has the columns, and `x` either lacks them or has them side by side. Neither is empty."""
    sizes = dict(zip(x.labels + y.labels, x.shape + y.shape, strict=True))
    in_x, in_y = (dict(zip(labels, strides, strict=True)) for labels, _, strides in (x, y))
    in_out = {label: itemsize * math.prod(map(sizes.__getitem__, out[k + 1 :])) for k, label in enumerate(out)}

    def axes(labels: Iterable[int]) -> list[Axis]:
        return _merged(Axis(sizes[k], in_x.get(k, 0), in_y.get(k, 0), in_out.get(k, 0)) for k in labels)

    *kept, columns = axes(out)
    if not columns.y or columns.x not in (0, itemsize):
        return None
    summed = axes(sorted((label for label in y.labels if label not in out), key=lambda label: -abs(in_y[label])))
    # Rows keep the result's order in memory, but an axis that is too short to fill its tiles goes outside.
    rows = sorted((axis for axis in kept if not axis.y), key=lambda axis: min(axis.size, 2 * _HIGHEST)) or [Axis()]
    return Nest([axis for axis in kept if axis.y], [axis._replace(term=1) for axis in summed], rows, columns)


def _merged(axes: Iterable[Axis]) -> list[Axis]:
    """As few as cover the same places in the same order, and at least one."""
    found: list[Axis] = []
    for axis in (axis for axis in axes if axis.size > 1):
        follows = found and found[-1][1:] == tuple(axis.size * step for step in axis[1:])
        found.append(axis._replace(size=found.pop().size * axis.size) if follows else axis)
    return found or [Axis()]


def _best_tile(rows: int, vectors: int, registers: int) -> tuple[int, int]:
    """Its sums, a term's vectors and one factor must fit the registers."""

    def cost(tile: tuple[int, int]) -> int:
        parts = [((whole // size, size), (1, whole % size)) for whole, size in zip((rows, vectors), tile, strict=True)]
        return sum(m * n * (max(_IN_FLIGHT, h * w) + h + w) for m, h in parts[0] for n, w in parts[1] if h and w)

    widths = range(1, 1 + min(vectors, _WIDEST))
    return min(((min(rows, _HIGHEST, (registers - 1) // wide - 1), wide) for wide in widths), key=cost)


def _rounds(axes: Iterable[Axis]) -> int:
    return math.prod(axis.size for axis in axes)


def _sizes(whole: int, part: int) -> tuple[int, ...]:
    return (part, whole % part) if whole % part else (part,)


def even_part(whole: int, most: int) -> int:
    return math.ceil(whole / math.ceil(whole / most))
