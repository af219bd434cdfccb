"""A forked process inherits a job's sockets, locks and exit handlers, which stay its parent's while that lives."""

import fcntl
import os
import time
from functools import cache

from sparcel.graph.errors import SparcelError
from sparcel.runtime.shared_memory import anonymous_file

LEAVING_SECONDS = 10  # the parent of a daemon exits just after the fork, and may first stop its Ray
_POLL_SECONDS = 0.05


class Owner:
    """Of all that one process made: that process, or else the first of its children to use any after its death."""

    def __init__(self) -> None:
        self._pid, self._badge = os.getpid(), anonymous_file(0)
        fcntl.lockf(self._badge, fcntl.LOCK_EX)  # it is not inherited, and is free once its holder has died

    def is_here(self) -> bool:
        return self._pid == os.getpid()

    def check(self) -> None:
        waited = 0.0
        while not self.is_here():
            try:
                fcntl.lockf(self._badge, fcntl.LOCK_EX | fcntl.LOCK_NB)
                self._pid = os.getpid()
            except OSError:
                if (waited := waited + _POLL_SECONDS) > LEAVING_SECONDS:
                    raise SparcelError(
                        "this job belongs to the process that made it, and this one was forked from that. Make the "
                        "job in the worker, or give the workers arrays, as from sp.read_checkpoint"
                    ) from None
                time.sleep(_POLL_SECONDS)


@cache
def _owner(pid: int) -> Owner:
    return Owner()


def this_process() -> Owner:
    return _owner(os.getpid())
