"""Kernels that take subnormal numbers for zero. Intel's processors need a hundred times as long for each of those."""

import platform
from collections.abc import Callable
from functools import cache
from typing import Any

from llvmlite import ir

from sparcel.runtime import native
from sparcel.runtime.codegen import new_function
from sparcel.runtime.instructions import Kernel
from sparcel.runtime.lanes import INT, declared

_FLUSH = 0x8040  # in the thread's MXCSR register: flush results to zero, and take operands for zero
_is_allowed = False  # not in the user's own process: BLAS might start a thread meanwhile, which would flush for good


def allow_flushing() -> None:
    global _is_allowed
    _is_allowed = platform.machine() == "x86_64"


def flushing(kernel: Kernel) -> Kernel:
    def run(*xs: Any) -> Any:
        switch(_FLUSH)
        try:
            return kernel(*xs)
        finally:
            switch(0)

    if not _is_allowed:
        return kernel
    switch = _switch()
    return run


@cache
def _switch() -> Callable[[int], None]:
    b = new_function(0)
    register = b.alloca(INT)
    read, write = (declared(b, f"llvm.x86.sse.{name}mxcsr", ir.VoidType(), register.type) for name in ("st", "ld"))
    b.call(read, [register])
    b.store(b.or_(b.and_(b.load(register), INT(~_FLUSH)), b.trunc(b.function.args[0], INT)), register)
    b.call(write, [register])
    b.ret_void()
    return native.compiled(str(b.module), 0)
