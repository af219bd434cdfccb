"""The search's loops are plain Python. Numba compiles them only for work that repays loading it.

Both ways give the same bits. The loops allocate nothing, so they need no reference counts,
which makes them quicker to compile and to run.
"""

from collections.abc import Callable
from functools import cache
from typing import Any, TypeVar

import numpy as np

MOST_INTERPRETED_STEPS = 50_000

Loop = TypeVar("Loop", bound=Callable[..., Any])
_loops: list[Callable[..., Any]] = []


def jitable(loop: Loop) -> Loop:
    """Mark a function that `run` may be given, or that such a function calls."""
    _loops.append(loop)
    return loop


def run(steps: float, loop: Callable[..., Any], *arguments: Any) -> Any:
    """Call `loop`, as part of a job that visits about `steps` tasks and edges."""
    if steps > MOST_INTERPRETED_STEPS:
        return _compiled(loop)(*arguments)
    return loop(*map(_viewed, arguments))


def _viewed(value: Any) -> Any:
    """Python indexes a memoryview faster than an array, and gets plain numbers from it."""
    if isinstance(value, tuple):
        return type(value)(*map(_viewed, value))
    return value.data if isinstance(value, np.ndarray) else value


@cache
def _compiled(loop: Callable[..., Any]) -> Any:
    from numba.extending import register_jitable

    from sparcel.graph.jit import jit

    while _loops:
        register_jitable(_nrt=False, error_model="numpy", forceinline=True)(_loops.pop())
    return jit(loop)
