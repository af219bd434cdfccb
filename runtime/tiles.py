"""The vector code of `products.py`, for Numba. A vector is one of AVX-512's, and as long as a cache line."""

from itertools import product
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from sparcel.runtime.lanes import builtin, declared, spread
from sparcel.runtime.pointers import LINE, emit_prefetch, intrinsic

TILE_ROWS, TILE_VECTORS = 6, 4  # 24 sums, a row of the panel and a factor nearly fill the 32 registers
_LONG_SUM = 512  # then a sum joins the tile's and starts anew, or it would drift far more than BLAS's
_WORD, _INT = ir.IntType(64), ir.IntType(32)


class _Matrix:
    """An intrinsic's argument. A vector is named by its row and its number in that row, which is contiguous."""

    def __init__(self, context: Any, b: ir.IRBuilder, kind: Any, value: Any) -> None:
        array = context.make_array(kind)(context, b, value)
        self.b, self.first = b, b.ptrtoint(array.data, _WORD)
        self.rows, self.columns = cgutils.unpack_tuple(b, array.shape)
        self.down, self.along = cgutils.unpack_tuple(b, array.strides)
        self.lanes = 8 * LINE // kind.dtype.bitwidth
        self.vector = ir.VectorType(context.get_value_type(kind.dtype), self.lanes)

    def address(self, row: Any, count: Any, stride: Any) -> Any:
        return self.b.add(self.b.add(self.first, self.b.mul(row, self.down)), self.b.mul(count, stride))

    def pointer(self, row: Any, number: int) -> Any:
        return self.b.inttoptr(self.address(row, _WORD(number), _WORD(LINE)), self.vector.as_pointer())

    def factor(self, row: Any, column: Any) -> Any:
        """One element, in every lane."""
        place = self.b.inttoptr(self.address(row, column, self.along), self.vector.element.as_pointer())
        return spread(self.b, self.b.load(place, align=1), self.lanes)

    def load(self, row: Any, number: int, wanted: Any) -> Any:
        """Zeros past the last column, and all zeros unless `wanted`."""
        mask = self._mask(number, self.b.select(wanted, self.columns, _WORD(0)))
        return self._masked("load", self.vector, self.pointer(row, number), _INT(1), mask, self.vector(None))

    def store(self, row: Any, number: int, x: Any) -> None:
        mask = self._mask(number, self.columns)
        self._masked("store", ir.VoidType(), x, self.pointer(row, number), _INT(1), mask)

    def _masked(self, access: str, result: ir.Type, *xs: Any) -> Any:
        name = f"llvm.masked.{access}.v{self.lanes}{self.vector.element.intrinsic_name}.p0"
        return self.b.call(declared(self.b, name, result, *(x.type for x in xs)), xs)

    def _mask(self, number: int, columns: Any) -> Any:
        places = ir.VectorType(_INT, self.lanes)([number * self.lanes + lane for lane in range(self.lanes)])
        return self.b.icmp_signed("<", places, spread(self.b, self.b.trunc(columns, _INT), self.lanes))


@intrinsic
def copy_square(typing: Any, source: Any, target: Any, turned: Any) -> Any:
    """Fill `target`, which is a vector high and wide, with `source` or its transpose, and with zeros beyond it."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        old, new = (_Matrix(context, b, *pair) for pair in zip((source, target), args, strict=False))
        lanes, half = old.lanes, old.lanes // 2
        rows = [old.load(i, 0, b.icmp_signed("<", i, old.rows)) for i in map(_WORD, range(lanes))]
        # Zipping the upper rows with the lower ones moves a bit of the row's number into the column's.
        zips = [ir.VectorType(_INT, lanes)([s + k // 2 + k % 2 * lanes for k in range(lanes)]) for s in (0, half)]
        with b.if_else(args[2]) as branches:
            for branch, rounds in zip(branches, (half.bit_length(), 0), strict=True):
                with branch:
                    xs = rows
                    for _ in range(rounds):
                        xs = [b.shuffle_vector(xs[i], xs[half + i], order) for i in range(half) for order in zips]
                    for i, x in enumerate(xs):
                        b.store(x, new.pointer(_WORD(i), 0), align=1)

    return types.void(source, target, types.boolean), emit


@intrinsic
def multiply_tile(typing: Any, left: Any, panel: Any, tile: Any, adds: Any) -> Any:
    """`tile = left @ panel`, or `+=` if it `adds`. The panel's rows are padded to whole vectors."""

    def emit(context: Any, b: ir.IRBuilder, signature: Any, args: Any) -> None:
        x, y, out = (_Matrix(context, b, *pair) for pair in zip((left, panel, tile), args, strict=False))
        last = b.udiv(b.sub(out.columns, _WORD(1)), _WORD(out.lanes))
        with cgutils.for_range_slice(b, _WORD(0), x.columns, _WORD(_LONG_SUM)) as (start, _):
            end, adds = b.add(start, _WORD(_LONG_SUM)), b.or_(args[3], b.icmp_signed(">", start, _WORD(0)))
            stop = b.select(b.icmp_signed("<", end, x.columns), end, x.columns)
            for number in range(TILE_VECTORS):
                with b.if_then(b.icmp_signed("==", last, _WORD(number))):
                    _emit_tile(x, y, out, range(number + 1), (start, stop), adds)

    return types.void(left, panel, tile, types.boolean), emit


def _emit_tile(left: _Matrix, panel: _Matrix, tile: _Matrix, vectors: range, terms: tuple[Any, Any], adds: Any) -> None:
    b, (start, stop) = tile.b, terms
    # A short tile repeats its first row, which is then stored again with the same values.
    rows = [b.select(b.icmp_signed("<", i, tile.rows), i, _WORD(0)) for i in map(_WORD, range(TILE_ROWS))]
    sums = {place: cgutils.alloca_once_value(b, tile.vector(None)) for place in product(range(TILE_ROWS), vectors)}
    for i, j in sums:
        emit_prefetch(b, b.ptrtoint(tile.pointer(rows[i], j), _WORD))
    # Rows that lie end to end are fetched as one run. In a transpose each column is a line of its own.
    run = _WORD(TILE_ROWS * LINE // left.lanes)
    stride = b.select(b.icmp_unsigned("<", left.along, run), run, left.along)
    with cgutils.for_range(b, stop, start) as loop:
        emit_prefetch(b, left.address(_WORD(2 * TILE_ROWS), loop.index, stride))
        across = [b.load(panel.pointer(loop.index, j), align=1) for j in vectors]
        for i, row in enumerate(rows):
            factor = left.factor(row, loop.index)
            for j in vectors:
                b.store(builtin("fma", b, factor, across[j], b.load(sums[i, j])), sums[i, j])
    totals = {(i, j): b.fadd(b.load(sums[i, j]), tile.load(rows[i], j, adds)) for i, j in sums}
    for (i, j), total in totals.items():
        tile.store(rows[i], j, total)
