"""The code of a product that skips zeros, as `skipping.py` draws it.

Nothing is masked or padded. A last block, tile or vector starts early, and overlaps the one before.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, reduce
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir

from sparcel.runtime import native
from sparcel.runtime.codegen import addresses, at, counting, least, load, new_function, parts, store, word
from sparcel.runtime.lanes import WORD, builtin, declared, element, shuffled, transposed
from sparcel.runtime.pointers import LINE, emit_prefetch

HEIGHT, DEPTH = 3, WORD.width  # a tile's rows; and a block's terms, which each have a bit of a word
_ARRAYS, _BIT = 5, ir.IntType(1)
_ZERO = WORD(0)


class Form(NamedTuple):
    """All that the code depends on. A matrix is turned if its columns are contiguous, and not its rows."""

    dtype: np.dtype
    vectors: int  # of a panel's columns
    x_is_turned: bool
    y_is_turned: bool


class Numbers(NamedTuple):
    """What the code reads when it runs. Steps and places are in bytes, and the panel comes first in the room."""

    rows: Any
    terms: Any
    columns: Any
    rows_at_once: Any
    columns_at_once: Any
    x_step: Any
    y_step: Any
    copy_at: Any
    masks_at: Any
    sums_at: Any


class _Matrix(NamedTuple):
    address: Any
    step: Any
    columns: Any
    is_turned: bool


@cache
def compiled(form: Form) -> Callable[..., None]:
    """`run(0, numbers, x, y, out, room)`. The room counts from its first whole cache line."""
    return native.compiled(str(_Code(form).module()), _ARRAYS)


class _Code:
    def __init__(self, form: Form) -> None:
        self.form, self.dtype, self.b = form, form.dtype, (b := new_function(_ARRAYS))
        numbers, self.x, self.y, self.out, room = addresses(b)
        self.n = n = Numbers(*(word(b, numbers, WORD(k)) for k in range(len(Numbers._fields))))
        self.panel = b.and_(b.add(room, WORD(LINE - 1)), WORD(-LINE))
        self.copy, self.masks, self.sums = (b.add(self.panel, place) for place in (n.copy_at, n.masks_at, n.sums_at))
        self.lanes = LINE // form.dtype.itemsize
        self.kind, self.width = ir.VectorType(element(form.dtype), self.lanes), form.vectors * self.lanes
        self.totals = {place: b.alloca(self.kind) for place in product(range(HEIGHT), range(0, self.width, self.lanes))}
        self.probe = b.alloca(self.kind)

    def module(self) -> ir.Module:
        b, n = self.b, self.n
        with (
            parts(b, n.rows, n.rows_at_once) as (_, top),
            counting(b, n.columns, n.columns_at_once) as left,
            parts(b, n.terms, WORD(DEPTH)) as (done, term),
        ):
            self._copy_x(top, term)
            fresh = b.shl(WORD(-1), b.sub(done, term))  # the terms that the block before did not have
            is_last = b.icmp_signed(">=", b.add(done, WORD(DEPTH)), n.terms)
            with counting(b, least(b, n.columns_at_once, b.sub(n.columns, left)), WORD(self.width)) as k:
                forced = self._copy_y(term, column := b.add(left, k))
                sums = self._at(self.sums, b.mul(k, b.add(n.rows_at_once, WORD(HEIGHT))))  # with room for a last tile
                with parts(b, n.rows_at_once, WORD(HEIGHT)) as (above, row):
                    tile = self._at(sums, b.mul(above, WORD(self.width)))
                    with b.if_then(is_last):
                        for target in self._targets(b.add(top, row), column):
                            emit_prefetch(b, target)
                    self._multiply(tile, row, forced, fresh)
                    self._keep(tile, b.add(top, row), column, b.icmp_signed(">", done, _ZERO), is_last)
        b.ret_void()
        return b.module

    def _copy_x(self, top: Any, term: Any) -> None:
        """The block's terms of each row, and a word that has a bit for each one that is not zero."""
        b, n, bits = self.b, self.n, ir.IntType(self.lanes)
        matrix = _Matrix(self.x, n.x_step, n.terms, self.form.x_is_turned)
        with self._vectors(matrix, top, term, n.rows_at_once, DEPTH) as vectors:
            for place, vector in vectors:
                store(b, vector, self.copy, place, self.dtype)
                mask = b.bitcast(b.fcmp_unordered("!=", vector, self.kind(None)), bits)
                b.store(mask, at(b, self.masks, b.lshr(place, WORD(3)), 1, bits))

    def _copy_y(self, term: Any, column: Any) -> Any:
        """Gives the bits of the terms that must not be skipped: all, if a zero would make a NaN."""
        b, n, zeros = self.b, self.n, self.kind(None)
        matrix = _Matrix(self.y, n.y_step, n.columns, self.form.y_is_turned)
        b.store(zeros, self.probe)
        with self._vectors(matrix, term, column, WORD(DEPTH), self.width) as vectors:
            for place, vector in vectors:
                store(b, vector, self.panel, place, self.dtype)
            total = reduce(b.fadd, [vector for _, vector in vectors])
            b.store(builtin("fma", b, total, zeros, b.load(self.probe)), self.probe)
        spoiled = b.bitcast(b.fcmp_unordered("!=", b.load(self.probe), zeros), bits := ir.IntType(self.lanes))
        return b.sext(b.icmp_unsigned("!=", spoiled, bits(0)), WORD)

    def _multiply(self, tile: Any, row: Any, forced: Any, fresh: Any) -> None:
        """A loop for each set of the rows, over the terms that just those have."""
        b, dtype = self.b, self.dtype
        strip = self._at(self.copy, b.mul(row, WORD(DEPTH)))
        masks = [b.or_(word(b, self.masks, b.add(row, WORD(i))), forced) for i in range(HEIGHT)]
        for total in self.totals.values():
            b.store(self.kind(None), total)
        coming = [b.add(tile, WORD(k)) for k in range(0, len(self.totals) * LINE, LINE)]
        coming += [self._at(strip, WORD(HEIGHT * DEPTH + k)) for k in range(0, HEIGHT * DEPTH, self.lanes)]
        sets = [*product((True, False), repeat=HEIGHT)][:-1]
        for number, chosen in enumerate(sets):
            for address in coming[number :: len(sets)]:
                emit_prefetch(b, address)
            wanted = reduce(b.and_, [x if has else b.not_(x) for x, has in zip(masks, chosen, strict=True)], fresh)
            with self._bits(wanted) as term:
                x, y = self._at(strip, term), self._at(self.panel, b.mul(term, WORD(self.width)))
                factors = {i: load(b, x, WORD(i * DEPTH), dtype, 1) for i in range(HEIGHT) if chosen[i]}
                for k in range(0, self.width, self.lanes):
                    across = load(b, y, WORD(k), dtype, self.lanes)
                    for i, factor in factors.items():
                        total = self.totals[i, k]
                        b.store(builtin("fma", b, shuffled(b, factor, [0] * self.lanes), across, b.load(total)), total)

    def _keep(self, tile: Any, row: Any, column: Any, adds: Any, is_last: Any) -> None:
        """Add the tile to its sums so far. After the last block, they go to the result."""
        b, totals = self.b, self.totals.values()
        sums = [b.add(tile, WORD(k * LINE)) for k in range(len(totals))]
        with b.if_then(adds):
            for total, earlier in zip(totals, sums, strict=True):
                b.store(b.fadd(b.load(total), load(b, earlier, _ZERO, self.dtype, self.lanes)), total)
        with b.if_else(is_last) as branches:
            for branch, targets in zip(branches, (self._targets(row, column), sums), strict=True):
                with branch:
                    for total, target in zip(totals, targets, strict=True):
                        store(b, b.load(total), target, _ZERO, self.dtype)

    def _targets(self, row: Any, column: Any) -> Iterator[Any]:
        """The addresses of a tile's vectors in the result."""
        b, columns = self.b, self.n.columns
        for i, k in self.totals:
            first = b.mul(b.add(row, WORD(i)), columns)
            yield self._at(self.out, b.add(first, self._column(column, WORD(k), columns)))

    @contextmanager
    def _vectors(
        self, matrix: _Matrix, top: Any, left: Any, height: Any, width: int
    ) -> Iterator[list[tuple[Any, Any]]]:
        """A loop over a block along its memory. Each round has some vectors of its rows, and their places in a copy."""
        b, lanes = self.b, self.lanes

        def read(line: Any, start: Any) -> Any:
            return load(b, b.add(matrix.address, b.mul(line, matrix.step)), start, self.dtype, lanes)

        def place(row: Any, k: Any) -> Any:
            return b.add(b.mul(row, WORD(width)), k)

        if matrix.is_turned:
            with counting(b, WORD(width), WORD(lanes)) as k, parts(b, height, WORD(lanes)) as (_, row):
                column = self._column(left, k, matrix.columns)
                square = transposed(b, [read(b.add(column, WORD(i)), b.add(top, row)) for i in range(lanes)])
                yield [(place(b.add(row, WORD(i)), k), vector) for i, vector in enumerate(square)]
        else:
            columns = {k: self._column(left, WORD(k), matrix.columns) for k in range(0, width, lanes)}
            with counting(b, height) as row:
                yield [(place(row, WORD(k)), read(b.add(top, row), column)) for k, column in columns.items()]

    def _column(self, left: Any, k: Any, columns: Any) -> Any:
        return least(self.b, self.b.add(left, k), self.b.sub(columns, WORD(self.lanes)))

    def _at(self, address: Any, k: Any) -> Any:
        return self.b.add(address, self.b.mul(k, WORD(self.dtype.itemsize)))

    @contextmanager
    def _bits(self, bits: Any) -> Iterator[Any]:
        """What is emitted inside runs for the number of each bit that is set."""
        b = self.b
        before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
        b.cbranch(b.icmp_unsigned("!=", bits, _ZERO), body, after)
        b.position_at_end(body)
        (left := b.phi(WORD)).add_incoming(bits, before)
        yield b.call(declared(b, "llvm.cttz.i64", WORD, WORD, _BIT), [left, _BIT(1)])
        left.add_incoming(rest := b.and_(left, b.sub(left, WORD(1))), b.block)
        b.cbranch(b.icmp_unsigned("!=", rest, _ZERO), body, after)
        b.position_at_end(after)
