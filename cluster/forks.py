"""A forked process inherits a job's sockets, locks and exit handlers, which stay its parent's."""

import os
from collections.abc import Callable

FORKED = (
    "this job belongs to the process that made it, and this one was forked from that. Make the job in the worker, "
    "or give the workers arrays, as from sp.read_checkpoint"
)


def unless_forked(close: Callable[[], object]) -> Callable[[], object]:
    owner = os.getpid()
    return lambda: os.getpid() == owner and close()
