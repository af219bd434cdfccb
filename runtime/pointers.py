"""What Numba lacks for kernels that reach rows by address: pointers, prefetches and block copies."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils

intrinsic: Callable[..., Any] = extending.intrinsic  # callers leave out the first parameter, which Numba fills

_BYTE = ir.IntType(8).as_pointer()
_INT = ir.IntType(32)


@intrinsic
def pointer(typing: Any, address: Any, dtype: Any) -> Any:
    """An address as something to index, with elements of `dtype`."""
    result = types.CPointer(getattr(dtype, "instance_type", None) or dtype.dtype)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(result))

    return result(types.int64, dtype), emit


@intrinsic
def prefetch(typing: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        kind = ir.FunctionType(ir.VoidType(), [_BYTE, _INT, _INT, _INT])
        function = cgutils.get_or_insert_function(builder.module, kind, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], _BYTE), _INT(0), _INT(3), _INT(1)])

    return types.void(types.int64), emit


@intrinsic
def copy_bytes(typing: Any, target: Any, source: Any, count: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> None:
        cgutils.raw_memcpy(builder, builder.inttoptr(args[0], _BYTE), builder.inttoptr(args[1], _BYTE), args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit
