"""What Numba lacks for kernels that reach rows by address: pointers, prefetches and vector moves."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

from sparcel.runtime.lanes import BYTE, INT, spread
from sparcel.runtime.native import DATA_OFFSET

intrinsic: Callable[..., Any] = extending.intrinsic  # callers leave out the first parameter, which Numba fills
inlined: Callable[..., Any] = extending.register_jitable(forceinline=True)  # a call costs as much as a short row

LINE = 64  # bytes in a cache line
_LINES_AHEAD = 64  # fewer leave a recent processor waiting; those of all operands must fit its first cache


@extending.register_jitable
def look_ahead(size: int) -> int:
    """How many rows of `size` bytes ahead to start loading, so that cache misses overlap."""
    return 1 + _LINES_AHEAD * LINE // max(size, LINE)


@inlined
def later_row(k: int, ahead: int, count: int) -> np.uint64:
    """Which of `count` rows to load while at row `k`. Taking the array, or working out `ahead`, would slow a loop."""
    return np.uint64(min(k + ahead, count - 1))


def emit_prefetch(builder: Any, address: Any) -> None:
    kind = ir.FunctionType(ir.VoidType(), [BYTE.as_pointer(), INT, INT, INT])
    function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
    builder.call(function, [builder.inttoptr(address, BYTE.as_pointer()), INT(0), INT(3), INT(1)])


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    return types.void(types.int64), lambda context, builder, signature, args: emit_prefetch(builder, args[0])


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """An address as something to index, with elements of `dtype`."""
    result = types.CPointer(dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


class Array(NamedTuple):
    first: int
    rank: int
    rows: int
    stride: int


@extending.register_jitable
def array_at(identity: int, axis: int = 0) -> Array:
    """What NumPy's ABI holds for the array with this `id`, which is alive and has that axis."""
    word = np.dtype(np.int64)
    fields, rank = pointer(identity + DATA_OFFSET, word), pointer(identity + DATA_OFFSET + 8, np.dtype(np.int32))[0]
    return Array(fields[0], int(rank), pointer(fields[2], word)[axis], pointer(fields[3], word)[axis])


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    """With a constant count, this is a few moves and no call."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        to, start = (builder.inttoptr(arg, BYTE.as_pointer()) for arg in args[:2])
        cgutils.raw_memcpy(builder, to, start, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@inlined
def copy_row(to: int, row: int, later: int, size: int) -> None:
    """The last move may overlap the one before. The `later` row starts to load."""
    prefetch(later + size - 1)
    if size >= 32:
        start = 0
        while start < size - 32:
            prefetch(later + start)
            copy_bytes(to + start, row + start, 32)
            start += 32
        copy_bytes(to + size - 32, row + size - 32, 32)
    elif size >= 16:
        copy_bytes(to, row, 16)
        copy_bytes(to + size - 16, row + size - 16, 16)
    elif size >= 8:
        copy_bytes(to, row, 8)
        copy_bytes(to + size - 8, row + size - 8, 8)
    elif size == 4:  # a weight or a bias for each id
        copy_bytes(to, row, 4)
    else:
        copy_bytes(to, row, size)


@intrinsic(prefer_literal=True)
def add_lanes(typing: Any, target: Any, source: Any, weight: Any, start: Any, lanes: Any) -> Any:
    """`target[start : start + lanes] += source[start : start + lanes] * weight`, on pointers.

    The weight may be None, and `lanes` is a constant.
    """

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.VectorType(context.get_value_type(target.dtype), lanes.literal_value).as_pointer()
        to, of = (builder.bitcast(builder.gep(side, [args[3]]), kind) for side in args[:2])
        term = builder.load(of, align=1)
        if weight != types.none:
            term = builder.fmul(term, spread(builder, args[2], lanes.literal_value))
        add = builder.add if isinstance(target.dtype, types.Integer) else builder.fadd
        builder.store(add(builder.load(to, align=1), term), to, align=1)

    return types.void(target, source, weight if weight == types.none else target.dtype, types.int64, lanes), emit


@inlined
def add_row(to: Any, row: Any, weight: Any, width: int, itemsize: int, coming: tuple[int, int] | None) -> None:
    """`to[:width] += row[:width] * weight`, on pointers. Two rows that are `coming` start to load."""
    start = 0
    if coming is not None:
        prefetch(coming[0] + width * itemsize - 1)
        prefetch(coming[1] + width * itemsize - 1)
    while start + 8 <= width:
        if coming is not None:
            prefetch(coming[0] + start * itemsize)
            prefetch(coming[1] + start * itemsize)
        add_lanes(to, row, weight, start, 8)
        start += 8
    if width & 4:
        add_lanes(to, row, weight, start, 4)
    if width & 2:
        add_lanes(to, row, weight, width & -4, 2)
    if width & 1:
        add_lanes(to, row, weight, width - 1, 1)
