"""The code of a nest of loops, as `nests.py` draws it.

Nothing is masked. Where columns or terms do not fill a vector, the last one starts early and overlaps the one before.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache, reduce
from itertools import count, islice, product
from typing import Any

from llvmlite import ir

from sparcel.runtime import native
from sparcel.runtime.codegen import addresses, counting, least, load, new_function, parts, store, word
from sparcel.runtime.lanes import WORD, builtin, element, shuffled, transposed
from sparcel.runtime.nests import DEEP_IN_TRANSPOSE, Axis, Tiling
from sparcel.runtime.pointers import LINE, emit_prefetch

_ARRAYS = 5
_TERMS_AHEAD = 8  # in a block of a wide y, each term is too short a run for the processor to fetch ahead by itself
_ZERO = WORD(0)
Place = Sequence[Any]  # as an Axis moves them: the addresses in x, y and the result, and the terms so far


@cache
def compiled(tiling: Tiling) -> Callable[..., None]:
    """`run(0, numbers, x, y, out, room)`. The room holds the panels, from its first whole cache line on."""
    return native.compiled(str(_Code(tiling).module()), _ARRAYS)


class _Code:
    def __init__(self, tiling: Tiling) -> None:
        self.tiling, self.b = tiling, (b := new_function(_ARRAYS))
        numbers, *self.starts, room = addresses(b)
        given = (word(b, numbers, WORD(k)) for k in count())
        self.terms_at_once, self.columns_at_once, self.panel_bytes = islice(given, 3)
        self.outer, self.inner, self.rows, (self.columns,) = (
            [Axis(*islice(given, len(Axis._fields))) for _ in range(depth)] for depth in (*tiling.depths, 1)
        )
        self.panels = b.add(b.and_(b.add(room, WORD(LINE - 1)), WORD(-LINE)), WORD(tiling.lanes * tiling.span))

    def module(self) -> ir.Module:
        with (
            self._over([*self.starts, _ZERO], self.outer) as matrix,
            self._blocks(matrix, self.inner[0], self.terms_at_once) as (chunk, terms),
            self._blocks(chunk, self.columns, self.columns_at_once) as (block, columns),
        ):
            inner = [terms, *self.inner[1:]]
            self._multiply(block, self._pack(block[1], inner, columns) if self.tiling.packs else inner, columns)
        self.b.ret_void()
        return self.b.module

    def _multiply(self, block: Place, inner: Sequence[Axis], columns: Axis) -> None:
        b, tiling, rows = self.b, self.tiling, self.rows[-1]
        with self._over(block, self.rows[:-1]) as matrix:
            for _, start, height in self._tiles(matrix, rows, tiling.heights):
                strip, terms = self._strip(start, inner, height) if tiling.copies_strips else (start, inner)
                for number, (x, y, *rest), width in self._tiles(strip, columns, tiling.widths):
                    y = b.add(self.panels, b.mul(number, self.panel_bytes)) if tiling.packs else y
                    self._tile([x, y, *rest], terms, height, width)

    def _strip(self, start: Place, inner: Sequence[Axis], height: int) -> tuple[Place, Sequence[Axis]]:
        """Copy some rows of a transposed `x` to the stack. Gives their place and the terms' axes there."""
        b, dtype, (x, *rest) = self.b, self.tiling.dtype, start
        with b.goto_entry_block():
            strip = b.ptrtoint(b.alloca(element(dtype), DEEP_IN_TRANSPOSE * height), WORD)
        steps = self._end_to_end(inner, height * dtype.itemsize)
        with self._over([x, strip], [Axis(axis.size, axis.x, step) for axis, step in steps]) as (source, target):
            store(b, load(b, source, _ZERO, dtype, height), target, _ZERO, dtype)
        return [strip, *rest], [axis._replace(x=step) for axis, step in steps]

    def _tile(self, corner: Place, inner: Sequence[Axis], height: int, width: int) -> None:
        b, tiling, dtype, lanes = self.b, self.tiling, self.tiling.dtype, self.tiling.lanes
        starts = {k: WORD(min(k, width - lanes)) for k in range(0, width, lanes)}
        kind, rows = ir.VectorType(element(dtype), lanes), self.rows[-1]
        down = [b.mul(rows.x, WORD(i)) for i in range(height)]
        targets = [b.add(corner[2], b.mul(rows.out, WORD(i))) for i in range(height)]
        with b.goto_entry_block():
            sums = {place: b.alloca(kind) for place in product(range(height), starts)}
        for total in sums.values():
            b.store(kind(None), total)
        for target, k in product(targets, starts) if tiling.fetches else ():
            emit_prefetch(b, b.add(target, WORD(k * dtype.itemsize)))
        if fetches_rows := tiling.fetches and not tiling.copies_strips:
            corner, inner = self._with_coming_rows(corner, inner, height)
        with self._over(corner, inner) as (x, y, coming, _):
            if fetches_rows:
                emit_prefetch(b, coming)
            across = {k: load(b, y, WORD(k) if tiling.packs else start, dtype, lanes) for k, start in starts.items()}
            for i, row in enumerate(b.add(x, offset) for offset in down):
                factor = None if tiling.x_has_columns else shuffled(b, load(b, row, _ZERO, dtype, 1), [0] * lanes)
                for k, start in starts.items():
                    terms = factor or load(b, row, start, dtype, lanes), across[k], b.load(sums[i, k])
                    b.store(builtin("fma", b, *terms), sums[i, k])
        for (i, k), total in sums.items():
            new = min(lanes, width - k)
            found = b.load(total) if new == lanes else shuffled(b, b.load(total), range(lanes - new, lanes))
            if tiling.adds:
                with_earlier = b.fadd(found, load(b, targets[i], WORD(k), dtype, new))
                found = b.select(b.icmp_signed(">", corner[3], _ZERO), with_earlier, found)
            store(b, found, targets[i], WORD(k), dtype)

    def _with_coming_rows(self, corner: Place, inner: Sequence[Axis], height: int) -> tuple[Place, list[Axis]]:
        """In place of the result, which stands still, they go over the rows of x that are two tiles further on.

        Rows that lie end to end are fetched as one run. In a transpose each term is a line of its own.
        """
        b, (x, y, _, terms), run = self.b, corner, WORD(height * self.tiling.dtype.itemsize)
        axes = [axis._replace(out=b.select(b.icmp_unsigned("<", axis.x, run), run, axis.x)) for axis in inner]
        return [x, y, b.add(x, b.mul(self.rows[-1].x, WORD(2 * height))), terms], axes

    def _pack(self, y: Any, inner: Sequence[Axis], columns: Axis) -> list[Axis]:
        """Copy a block of `y` along its memory, with a panel for each tile's columns. Gives the terms' axes there."""
        b, tiling = self.b, self.tiling
        steps = self._end_to_end(inner, tiling.span)
        moves = [Axis(axis.size, axis.y, step) for axis, step in steps]
        loops = [(moves[-1].size, WORD(tiling.turned or 1)), (columns.size, WORD(tiling.lanes))]
        order = -1 if tiling.turned else 1
        with self._over([y, self.panels], moves[:-1]) as place, ExitStack() as nested:
            entered = [nested.enter_context(parts(b, *loop)) for loop in loops[::order]]
            (_, first_term), (column, first_column) = entered[::order]
            source, target = self._moved(place, moves[-1], first_term)
            width = WORD(tiling.vectors * tiling.lanes)
            target = b.add(target, b.mul(b.udiv(column, width), self.panel_bytes))
            source = b.add(source, b.mul(first_column, columns.y))
            if tiling.fetches and not tiling.turned:
                emit_prefetch(b, b.add(source, b.mul(inner[-1].y, WORD(_TERMS_AHEAD))))
            self._copy(source, target, b.urem(column, width))
        return [axis._replace(y=step) for axis, step in steps]

    def _end_to_end(self, axes: Sequence[Axis], span: int) -> list[tuple[Axis, Any]]:
        """Each axis with its step in a copy that has `span` bytes for each term."""
        return [(axis, reduce(self.b.mul, [a.size for a in axes[k + 1 :]], WORD(span))) for k, axis in enumerate(axes)]

    def _copy(self, source: Any, target: Any, column: Any) -> None:
        """A vector's columns, for one term or for as many as are turned together."""
        b, (dtype, lanes, *_), terms = self.b, self.tiling, self.tiling.turned
        if not terms:
            return store(b, load(b, source, _ZERO, dtype, lanes), target, column, dtype)
        lines = [load(b, b.add(source, b.mul(self.columns.y, WORD(k))), _ZERO, dtype, terms) for k in range(lanes)]
        for k, part in enumerate(transposed(b, lines)):
            term, lane = divmod(k * terms, lanes)
            store(b, part, b.add(target, WORD(term * self.tiling.span + lane * dtype.itemsize)), column, dtype)

    def _tiles(self, place: Place, axis: Axis, sizes: Sequence[int]) -> Iterator[tuple[Any, Place, int]]:
        """A tile's number, place and size: inside a loop over the full ones, and then for what is left."""
        b, (size, *rest) = self.b, sizes
        with counting(b, full := b.udiv(axis.size, WORD(size))) as number:
            yield number, self._moved(place, axis, b.mul(number, WORD(size))), size
        for last in rest:
            with b.if_then(b.icmp_signed("<", done := b.mul(full, WORD(size)), axis.size)):
                yield full, self._moved(place, axis, done), last

    @contextmanager
    def _blocks(self, place: Place, axis: Axis, size: Any) -> Iterator[tuple[Place, Axis]]:
        with counting(self.b, axis.size, size) as start:
            yield self._moved(place, axis, start), axis._replace(size=least(self.b, size, self.b.sub(axis.size, start)))

    @contextmanager
    def _over(self, place: Place, axes: Sequence[Axis]) -> Iterator[Place]:
        with ExitStack() as nested:
            for axis in axes:
                place = self._moved(place, axis, nested.enter_context(counting(self.b, axis.size)))
            yield place

    def _moved(self, place: Place, axis: Axis, rounds: Any) -> Place:
        return [self.b.add(here, self.b.mul(rounds, step)) for here, step in zip(place, axis[1:], strict=False)]
