"""How a generated loop goes over the rows of its arrays. It takes short rows in packs, side by side in one vector."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from sparcel.runtime.codegen import counting, fields_of, least, load, store, word
from sparcel.runtime.lanes import WORD, Lanes, end_to_end, power_of_two, shuffled
from sparcel.runtime.pointers import LINE, emit_prefetch, look_ahead


class Layout(Enum):
    """Of a `rows.source`. Code that had to ask at each row would spend longer on that than on a short row."""

    LISTED = auto()
    SPACED = auto()
    DENSE = auto()


def layout_of(strides: Sequence[int], row_bytes: int) -> Layout:
    return Layout.LISTED if len(strides) == 1 else Layout.DENSE if strides[0] == row_bytes else Layout.SPACED


def walk(b: ir.IRBuilder, count: Any, inner: Sequence[int], most: int) -> Iterator[tuple[list[Any], int]]:
    """Inside loops over `count` and the `inner` sizes: where a pack starts, and its rows, a power of two."""
    *outer, last = count, *map(WORD, inner)
    rows = power_of_two(min([most, *inner[-1:]]))
    with ExitStack() as loops:
        place, packed = [loops.enter_context(counting(b, size)) for size in outer], b.and_(last, WORD(-rows))
        with counting(b, packed, WORD(rows)) as k:
            yield [*place, k], rows
        if rows > 1 and (not inner or inner[-1] % rows):
            with counting(b, b.sub(last, packed)) as k:
                yield [*place, b.add(packed, k)], 1


class Pack(NamedTuple):
    """The `addresses` of some rows. If they lie end to end, `length` is the entries in each, and one move takes all."""

    b: ir.IRBuilder
    addresses: Sequence[Any]
    dtype: np.dtype
    length: int | None = None

    def load(self, starts: Sequence[Any], lanes: int) -> Lanes:
        """So many entries of each row, from its own start."""
        if lanes == self.length:
            return load(self.b, self.addresses[0], WORD(0), self.dtype, lanes * len(self.addresses))
        parts = zip(self.addresses, starts, strict=True)
        return end_to_end(self.b, [load(self.b, address, start, self.dtype, lanes) for address, start in parts])

    def parts(self, x: Lanes) -> Iterator[tuple[Any, Lanes]]:
        """The addresses to which the lanes of `x` belong."""
        lanes = x.type.count // len(self.addresses)
        if lanes == self.length:
            yield self.addresses[0], x
            return
        for k, address in enumerate(self.addresses):
            yield address, shuffled(self.b, x, range(k * lanes, (k + 1) * lanes))

    def store(self, x: Lanes, start: Any) -> None:
        for address, part in self.parts(x):
            store(self.b, part, address, start, self.dtype)


class Operand:
    """The array with this `identity`, read from the fields of NumPy's ABI.

    Each loop moves it by its `steps` of rows, and the innermost by 1 or 0.
    """

    def __init__(
        self, b: ir.IRBuilder, identity: Any, dtype: np.dtype, width: int, steps: Sequence[int], layout: Layout
    ) -> None:
        fields = fields_of(b, identity)
        self.b, self.dtype, self.width, self.steps, self.layout = b, dtype, width, steps, layout
        self.first, self.stride = word(b, fields, WORD(0)), WORD(width * dtype.itemsize)
        if layout is Layout.LISTED:
            self.last = b.sub(word(b, word(b, fields, WORD(2)), WORD(0)), WORD(1))
        elif layout is Layout.SPACED:
            self.stride = word(b, word(b, fields, WORD(3)), WORD(0))

    def pack(self, place: Sequence[Any], rows: int, fetches: bool = False) -> Pack:
        """If it `fetches` and rows are scattered, later ones start to load."""
        b, first, step = self.b, WORD(0), self.steps[-1]
        for k, rows_a_step in zip(place, self.steps, strict=True):
            first = b.add(first, b.mul(k, WORD(rows_a_step)))
        numbers = [b.add(first, WORD(k)) for k in range(rows if step else 1)]
        if self.layout is Layout.LISTED:
            addresses = [word(b, self.first, k) for k in numbers]
            for k in numbers if fetches else ():
                self._fetch_after(k)
        else:
            addresses = [b.add(self.first, b.mul(k, self.stride)) for k in numbers]
        is_a_run = step and self.layout is Layout.DENSE
        return Pack(b, addresses if step else addresses * rows, self.dtype, self.width if is_a_run else None)

    def _fetch_after(self, k: Any) -> None:
        b, span = self.b, min(self.width * self.dtype.itemsize, 16 * LINE)  # the processor follows a longer row
        later = b.add(k, WORD(look_ahead(span)))
        ahead = word(b, self.first, least(b, later, self.last))
        for offset in (*range(0, span, LINE), span - 1) if span > 8 else (0,):
            emit_prefetch(b, b.add(ahead, WORD(offset)))
