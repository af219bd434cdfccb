"""What generated functions are made of: arrays as arguments, counting loops, and vectors at addresses."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from llvmlite import ir

from sparcel.runtime import native
from sparcel.runtime.lanes import BYTE, WORD, Lanes, element


def new_function(arrays: int) -> ir.IRBuilder:
    """A builder at the start of a function for `native.compiled`."""
    kind = ir.FunctionType(ir.VoidType(), [WORD] * (1 + arrays))
    return ir.IRBuilder(ir.Function(ir.Module(), kind, native.NAME).append_basic_block())


def fields_of(b: ir.IRBuilder, array: Any) -> Any:
    """Where NumPy's ABI has the address of an argument's data, and then its rank, shape and strides."""
    return b.add(array, WORD(native.DATA_OFFSET))


def addresses(b: ir.IRBuilder) -> list[Any]:
    """Of the data of each of the function's arrays."""
    return [word(b, fields_of(b, array), WORD(0)) for array in b.function.args[1:]]


@contextmanager
def counting(b: ir.IRBuilder, count: Any, step: Any = None) -> Iterator[Any]:
    """What is emitted inside runs for each number in `range(0, count, step)`."""
    before, body, after = b.block, b.append_basic_block(), b.append_basic_block()
    b.cbranch(b.icmp_signed(">", count, WORD(0)), body, after)
    b.position_at_end(body)
    number = b.phi(WORD)
    number.add_incoming(WORD(0), before)
    yield number
    following = b.add(number, step or WORD(1))
    number.add_incoming(following, b.block)
    b.cbranch(b.icmp_signed("<", following, count), body, after)
    b.position_at_end(after)


@contextmanager
def parts(b: ir.IRBuilder, whole: Any, size: Any) -> Iterator[tuple[Any, Any]]:
    """Like `counting`, with how much the parts before cover and where this one starts. The last may start early."""
    with counting(b, whole, size) as done:
        yield done, least(b, done, b.sub(whole, size))


def least(b: ir.IRBuilder, x: Any, y: Any) -> Any:
    return b.select(b.icmp_signed("<", x, y), x, y)


def at(b: ir.IRBuilder, address: Any, start: Any, size: int, kind: ir.Type) -> Any:
    return b.inttoptr(b.add(address, b.mul(start, WORD(size))), kind.as_pointer())


def word(b: ir.IRBuilder, address: Any, k: Any) -> Any:
    return b.load(at(b, address, k, 8, WORD))


def load(b: ir.IRBuilder, address: Any, start: Any, dtype: np.dtype, lanes: int) -> Lanes:
    kind = ir.VectorType(BYTE if dtype.kind == "b" else element(dtype), lanes)
    x = b.load(at(b, address, start, dtype.itemsize, kind), align=1)
    return b.icmp_unsigned("!=", x, kind(None)) if dtype.kind == "b" else x


def store(b: ir.IRBuilder, x: Lanes, address: Any, start: Any, dtype: np.dtype) -> None:
    x = b.zext(x, ir.VectorType(BYTE, x.type.count)) if dtype.kind == "b" else x
    b.store(x, at(b, address, start, dtype.itemsize, x.type), align=1)
