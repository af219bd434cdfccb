"""Numba, with a disk cache that several processes can share. Only code that compiles imports this.

Numba's own cache takes no lock, and misses edits to a helper in another file. This one is locked,
lives in a folder that only its owner can write, and is keyed on all the source involved.
"""

import hashlib
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

import numba
from filelock import BaseFileLock, FileLock
from numba.core.caching import FunctionCache
from numba.core.runtime import rtsys

from sparcel.graph.errors import SparcelError
from sparcel.graph.folders import cache_folder

_LONGEST_WAIT_SECONDS, _RETRY_SECONDS = 60, 0.002
_setting_folder = threading.Lock()


class _LockedCache(FunctionCache):
    """A damaged entry, a full disk or a stuck neighbour costs a compilation, never a failure."""

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Processes that start together take turns, so one compiles a kernel and the others load it."""
        lock = _lock_of(self.cache_path)
        with ExitStack() as held:
            try:
                held.enter_context(lock.acquire(poll_interval=_RETRY_SECONDS))
            except (OSError, NotImplementedError):
                lock.timeout = 0  # the next kernel does not wait again
                self.disable()
            yield

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        try:
            # Numba would first load its whole compiler, and SciPy. Compiled code needs only the allocator.
            rtsys.initialize(target_context)
            return self._load_overload(sig, target_context)
        except Exception:
            with suppress(OSError):
                self.flush()
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(Exception):
            super().save_overload(sig, data)


@cache
def _lock_of(folder: str) -> BaseFileLock:
    """It is re-entrant, as a kernel compiles its helpers."""
    return FileLock(Path(folder, "lock"), timeout=_LONGEST_WAIT_SECONDS)


@cache
def _package_digest(package: str) -> str:
    """Of the package's files that compile, since a kernel may inline a helper from any of them."""
    sources = [path.read_bytes() for path in sorted(Path(sys.modules[package].__path__[0]).glob("*.py"))]
    compiled = [source for source in sources if any(word in source for word in (b"numba", b"llvmlite", b"@jit"))]
    return hashlib.sha256(b"".join([Path(__file__).read_bytes(), *compiled])).hexdigest()[:16]


def jit(function: Callable[..., Any]) -> Any:
    """Compile on first use: without the GIL, bounds checks or fast math, and with NumPy's division."""
    config: Any = numba.config
    if config.DISABLE_JIT:
        raise SparcelError("NUMBA_DISABLE_JIT is set, but Sparcel's kernels run only when compiled; unset it")
    options: dict[str, Any] = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    dispatcher: Any = numba.njit(**options)(function)
    if folder := cache_folder():
        with _setting_folder, suppress(OSError, RuntimeError):
            before, config.CACHE_DIR = (
                config.CACHE_DIR,
                str(folder / _package_digest(function.__globals__["__package__"])),
            )
            try:
                dispatcher._cache = _LockedCache(function)
                dispatcher.compile = dispatcher._cache.turn()(dispatcher.compile)
            finally:
                config.CACHE_DIR = before
    return dispatcher


def jit_for(*arguments: Any) -> Callable[[Callable[..., Any]], Any]:
    """Compile now, and only for these argument types, to which other arrays are converted."""

    def compile_now(function: Callable[..., Any]) -> Any:
        dispatcher = jit(function)
        dispatcher.compile(arguments)
        dispatcher.disable_compile()
        return dispatcher

    return compile_now
