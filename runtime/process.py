"""Settings for a process that is one device and nothing else."""

import ctypes
import gc
from contextlib import suppress
from typing import Any, cast

import numpy as np
from threadpoolctl import threadpool_limits

from sparcel.graph.simplify import simplify
from sparcel.graph.tracing import trace
from sparcel.runtime.compiler import Peers
from sparcel.runtime.lookups import merged
from sparcel.runtime.program import Program
from sparcel.runtime.subnormals import allow_flushing, flushing

_TRIM_THRESHOLD, _MMAP_THRESHOLD, _MOST_MAPS = -1, -3, -4  # glibc's numbers for them


def dedicate(threads: int) -> None:
    allow_flushing()
    flushing(threadpool_limits)(threads)  # under Ray, BLAS starts its threads only now, and they inherit the mode
    keep_freed_memory(everything=False)
    _warm_up()
    gc.freeze()  # the libraries' objects are not worth scanning again


def keep_freed_memory(everything: bool) -> None:
    """So that the next step gets the same buffers, with no page faults. The gaps among large ones raise the peak."""
    with suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, -1 if everything else 256 << 20)
        libc.mallopt(_MOST_MAPS, 0 if everything else 1 << 16)
        if not everything:
            libc.malloc_trim(0)


def _warm_up() -> None:
    """Load what nearly every step needs, so that the libraries' memory is the idle device's and not the plan's."""
    table, ids = np.ones((512, 512), np.float32), np.zeros(512, np.int64)
    Program(simplify(trace(_common_ops, table, ids)), cast(Peers, None))(table, ids)
    np.matmul(table, table)  # BLAS's buffers, in case the program did without them
    merged([ids, table], 1)


def _common_ops(table: Any, ids: Any) -> Any:
    x = np.sqrt(np.maximum(table[ids] @ table, 0) / 2 + table).sum(-1)
    x = np.where(ids > 0, np.logaddexp(x, 0), np.exp(-x)) + np.cumsum(np.maximum(ids, 1)) / table.max(0)
    return np.log(np.concatenate([x, np.tanh(x)])).mean()
