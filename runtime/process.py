"""Settings for a process that is one device and nothing else."""

import ctypes
import gc
from contextlib import suppress

from threadpoolctl import threadpool_limits

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # glibc's numbers for them


def dedicate(threads: int) -> None:
    threadpool_limits(threads)
    # Freed buffers stay with the process, so the next step gets the same ones back, warm and with no page faults.
    with suppress(AttributeError, OSError):
        libc = ctypes.CDLL(None)
        libc.mallopt(_MMAP_THRESHOLD, 32 << 20)
        libc.mallopt(_TRIM_THRESHOLD, 256 << 20)
    gc.freeze()  # the libraries' objects are not worth scanning again
