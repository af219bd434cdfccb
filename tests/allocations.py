"""The memory that Python and NumPy allocate during some work."""

import tracemalloc
from contextlib import contextmanager
from types import SimpleNamespace


@contextmanager
def allocations():
    """Afterwards it has the bytes at the `peak`, and those still `held`."""
    found = SimpleNamespace()
    tracemalloc.start()
    try:
        yield found
        found.held, found.peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
