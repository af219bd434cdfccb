"""LLVM functions as Python ones. This takes milliseconds, so nothing needs keeping on disk."""

import ctypes
import threading
from collections.abc import Callable
from functools import lru_cache

import numpy as np
from llvmlite import binding

NAME = "loop"
DATA_OFFSET = object.__basicsize__  # where NumPy's ABI keeps an array's address
_compiling = threading.Lock()


def address_of(array: np.ndarray) -> int:
    """Several times quicker than `array.ctypes.data`."""
    return ctypes.c_int64.from_address(id(array) + DATA_OFFSET).value


@lru_cache(maxsize=1024)
def compiled(module: str, arrays: int) -> Callable[..., None]:
    """The module's function, which takes a count and then arrays. It runs without the GIL."""
    with _compiling:
        binding.initialize_native_target()
        binding.initialize_native_asmprinter()
        machine = binding.Target.from_default_triple().create_target_machine(
            binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=1, jit=True
        )
        parsed = binding.parse_assembly(module)
        parsed.verify()
        engine = binding.create_mcjit_compiler(parsed, machine)
        engine.finalize_object()
    function = ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.py_object] * arrays)(engine.get_function_address(NAME))
    function.engine = engine  # type: ignore[attr-defined]  # which owns the machine code
    return function
