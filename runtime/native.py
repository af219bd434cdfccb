"""LLVM functions as Python ones. This takes milliseconds, so nothing needs keeping on disk."""

import ctypes
import threading
from collections.abc import Callable
from functools import cache
from itertools import count

import numpy as np
from llvmlite import binding

NAME = "loop"
DATA_OFFSET = object.__basicsize__  # where NumPy's ABI keeps an array's address
_compiling, _numbers = threading.Lock(), count()


def address_of(array: np.ndarray) -> int:
    """Several times quicker than `array.ctypes.data`."""
    return ctypes.c_int64.from_address(id(array) + DATA_OFFSET).value


@cache
def _machine() -> binding.TargetMachine:
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    return binding.Target.from_default_triple().create_target_machine(
        binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten(), opt=1, jit=True
    )


@cache
def _engine() -> binding.ExecutionEngine:
    """One for all functions, since an engine takes far more memory than their code."""
    return binding.create_mcjit_compiler(binding.parse_assembly(""), _machine())


def _keep_in_registers(function: binding.ValueRef) -> None:
    """Or a row's sum would go through the stack at each term. LLVM's other passes cost more time than they save."""
    passes = binding.create_new_function_pass_manager()
    passes.add_sroa_pass()
    passes.run(function, binding.create_pass_builder(_machine(), binding.create_pipeline_tuning_options()))


def compiled(module: str, arrays: int) -> Callable[..., None]:
    """The module's function, which takes a count and then arrays. It runs without the GIL."""
    with _compiling:
        parsed, name = binding.parse_assembly(module), f"{NAME}_{next(_numbers)}"
        parsed.verify()
        _keep_in_registers(parsed.get_function(NAME))
        parsed.get_function(NAME).name = name
        _engine().add_module(parsed)
        _engine().finalize_object()
        address = _engine().get_function_address(name)
    return ctypes.CFUNCTYPE(None, ctypes.c_int64, *[ctypes.py_object] * arrays)(address)
