"""A forked process inherits a job's sockets, locks and exit handlers, which stay its parent's while that lives."""

import fcntl
import os
import time
from functools import cache

from sparcel.graph.errors import SparcelError
from sparcel.runtime.shared_memory import anonymous_file

_LEAVING_SECONDS = 1  # the parent of a daemon exits just after the fork


@cache
def _badge(pid: int) -> int:
    """A file whose lock is not inherited, and is free once its holder has died."""
    fcntl.lockf(descriptor := anonymous_file(0), fcntl.LOCK_EX)
    return descriptor


class Owner:
    """The process that made something, or else the first of its children to ask after its death."""

    def __init__(self) -> None:
        self._pid, self._badge = os.getpid(), _badge(os.getpid())

    def is_here(self) -> bool:
        if self._pid != os.getpid():
            try:
                fcntl.lockf(self._badge, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except OSError:
                return False
            self._pid = os.getpid()
        return True

    def check(self) -> None:
        if not self.is_here():
            time.sleep(_LEAVING_SECONDS)
            if not self.is_here():
                raise SparcelError(
                    "this job belongs to the process that made it, and this one was forked from that. Make the job in "
                    "the worker, or give the workers arrays, as from sp.read_checkpoint"
                )
