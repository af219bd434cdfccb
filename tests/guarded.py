"""Arrays beside pages that cannot be reached, so that a kernel which strays ends its process."""

import ctypes
import mmap

import numpy as np


def beside_no_memory(shape, order="C", dtype=np.float32, *, end):
    """Ones, at the start or at the end of the pages that can be reached."""
    size = np.prod(shape) * np.dtype(dtype).itemsize
    pages = np.frombuffer(mmap.mmap(-1, (size // mmap.PAGESIZE + 3) * mmap.PAGESIZE), dtype)
    first, *_, last = pages.reshape(-1, mmap.PAGESIZE // pages.itemsize)
    inside = pages[len(first) : -len(last)]
    inside[:] = 1
    for page in (first, last):
        assert not ctypes.CDLL(None).mprotect(ctypes.c_void_p(page.ctypes.data), mmap.PAGESIZE, 0)
    return (inside[len(inside) - np.prod(shape) :] if end else inside[: np.prod(shape)]).reshape(shape, order=order)
